"""A model's projector is found, downloaded, listed and removed with it."""

import json
from contextlib import nullcontext

import pytest

from minillm.arch.vision import is_projector
from minillm.files.gguf import read_gguf
from minillm.hub.projectors import find_projector
from minillm.hub.sources import resolve
from tests.commands.conftest import command  # noqa: F401
from tests.commands.test_ollama_models import create  # noqa: F401
from tests.files.test_hub import hub  # noqa: F401
from tests.files.vision_checkpoints import RECORDED, write_vision_model
from tests.models import tiny_model


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a-Q4_0 mmproj-model-f16", 1),
        ("a-Q4_0 a-Q8_0 mmproj-F32 mmproj-Q8_0 mmproj-BF16", 3),
        ("a-Q4_0 mmproj-a-Q8_0 mmproj-a-Q4_0", 2),
        ("eye-2.5B.Q4_K_M eye-5.2B.Q4_K_M eye-5.2B.mmproj-f16 eye-2.5B.mmproj-f16", 3),
        ("eye-think-F16 eye-F16 mmproj-eye-Q8_0 mmproj-eye-think-BF16", 3),
        ("llama-Q4_0 eye-Q4_0 mmproj-eye-F16", None),
        ("llama-Q4_0 eye-Q4_0 mmproj-F16", None),
        ("a-Q4_0 ._mmproj-a-F16", None),
    ],
)
def test_in_a_folder_it_is_the_one_whose_name_fits(tmp_path, files, expected):
    paths = [tmp_path / f"{name}.gguf" for name in files.split()]
    for path in paths:
        path.touch()
    assert find_projector(paths[0]) == (expected and paths[expected])


def test_among_several_models_the_name_inside_it_tells(tmp_path):
    eye, ear, projector = (
        tiny_model(tmp_path, **{"general.name": title}).rename(tmp_path / f"{name}.gguf")
        for name, title in (("eye", "Eye 2B"), ("ear", "Ear 2B"), ("mmproj-F16", "eye-2b"))
    )
    assert (find_projector(eye), find_projector(ear)) == (projector, None)


def test_it_comes_with_a_download_and_goes_with_the_last_quant(hub, command, tmp_path):  # noqa: F811
    hub.offer("m-Q4_K_M.gguf", "Q8_0/m-imat-Q8_0.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf")
    [projector] = {find_projector(resolve(name)) for name in ("user/repo", "user/repo:Q8_0")}
    assert projector.name == "mmproj-F16.gguf" and "mmproj-F32.gguf" not in hub.fetched
    entry = json.loads(command("list", "-o", "json").out)[0]
    assert (entry["projector"], entry["size"]) == (str(projector), len("m-Q4_K_M.gguf") + len("mmproj-F16.gguf"))
    command("rm", "-y", "user/repo:Q4_K_M")
    assert projector.exists()
    command("rm", "-y", "user/repo:Q8_0")
    assert not list((tmp_path / "hub").glob("models--*"))


def test_ollama_has_it_as_a_layer(create, tmp_path):  # noqa: F811
    create("seeing", model=tiny_model(tmp_path), projector=b"eyes")
    create("blind", model=tiny_model(tmp_path))
    assert find_projector(resolve("seeing")).read_bytes() == b"eyes" and find_projector(resolve("blind")) is None


@pytest.fixture
def checkpoint(tmp_path):
    return write_vision_model(tmp_path / "source", json.loads(RECORDED.read_text())["idefics3"])


def test_it_is_converted_with_a_model_and_outlives_the_download(hub, command, checkpoint, tmp_path):  # noqa: F811
    hub.offer_folder(checkpoint)
    projector = find_projector(model := resolve("user/repo"))
    written = projector.stat().st_mtime_ns
    assert is_projector(read_gguf(projector)) and find_projector(resolve("user/repo")).stat().st_mtime_ns == written
    command("rm", "-y", "--download", "user/repo")
    [entry] = json.loads(command("list", "-o", "json").out)
    assert entry["size"] == model.stat().st_size + projector.stat().st_size
    assert find_projector(resolve("user/repo")) == projector
    command("rm", "-y", "user/repo")
    assert not list(model.parent.glob("*-Q8_0.*"))


def test_convert_writes_it_too_and_a_tower_that_cannot_run_leaves_the_text(command, checkpoint, tmp_path):  # noqa: F811
    assert "mmproj-eye.gguf" in command("convert", checkpoint, "-o", model := tmp_path / "eye.gguf").err
    assert is_projector(read_gguf(find_projector(model)))
    settings = checkpoint / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_resize": False}))
    assert "sees no images" in command("convert", checkpoint, "-o", tmp_path / "ear.gguf").err
    with pytest.warns(UserWarning, match="the model sees no images: .*do_resize"):
        assert find_projector(resolve(checkpoint)) is None


@pytest.mark.parametrize("has_processor", [True, False])
def test_an_older_projector_is_not_used_with_a_new_model(command, checkpoint, tmp_path, has_processor):  # noqa: F811
    command("convert", checkpoint, "-o", model := tmp_path / "eye.gguf")
    older, settings = find_projector(model).read_bytes(), checkpoint / "preprocessor_config.json"
    assert find_projector(resolve(checkpoint))
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_resize": False}))
    assert "mmproj-eye.gguf.old" in command("convert", checkpoint, "-o", model).err
    assert find_projector(model) is None and (tmp_path / "mmproj-eye.gguf.old").read_bytes() == older
    if not has_processor:
        for file in checkpoint.glob("*processor_config.json"):
            file.unlink()
    with pytest.warns(UserWarning, match="sees no images") if has_processor else nullcontext():
        assert find_projector(resolve(checkpoint)) is None
