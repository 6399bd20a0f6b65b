"""`pull`, `list`, `rm`, and models by part of their name."""

import hashlib
import json
import os
import shutil
import socket
import subprocess

import pytest
from filelock import FileLock

import minillm
from minillm.commands.terminal import size_text
from minillm.hub.contents import heads_beside
from minillm.hub.sources import resolve
from tests.arch.head_cases import with_head
from tests.files.samples import checkpoint
from tests.files.test_hub import hub  # noqa: F401
from tests.models import tiny_model
from tests.server.serving import serving
from tests.talk import MINILLM

LOOK_UP = socket.getaddrinfo


def files(folder):
    return {path for path in folder.rglob("*") if not path.is_dir() and ".locks" not in path.parts}


@pytest.fixture
def listed(command):
    return lambda: {entry["name"]: entry for entry in json.loads(command("list", "-o", "json").out)}


@pytest.fixture
def quants(hub, command, tmp_path):  # noqa: F811
    hub.files |= {f"m-{quant}.gguf": tiny_model(tmp_path, "llama", quant).read_bytes() for quant in ("Q4_0", "Q8_0")}
    for name in ("user/repo-Small:Q4_0", "user/repo-Small:Q8_0", "user/repo-large:Q8_0"):
        command("pull", name)
    hub.requests.clear()


@pytest.fixture
def ollama(tmp_path):
    folder = tmp_path / "ollama"
    (folder / "blobs").mkdir(parents=True)
    shutil.copy(tiny_model(tmp_path), folder / "blobs" / f"sha256-{'1' * 64}")
    for name, digest in (("tiny", f"sha256:{'1' * 64}"), ("hostile", "../../llama-F32.gguf")):
        manifest = folder / "manifests" / "registry.ollama.ai" / "library" / name / "latest"
        manifest.parent.mkdir(parents=True)
        manifest.write_text(
            json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]})
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(folder))
        yield folder


def test_a_unique_part_of_a_name_is_enough(quants, hub, command, listed):  # noqa: F811
    entries = listed()
    assert [(name, entry["quant"]) for name, entry in entries.items()] == [
        *(("user/repo-large:Q8_0", "Q8_0"), ("user/repo-Small:Q4_0", "Q4_0"), ("user/repo-Small:Q8_0", "Q8_0"))
    ]
    assert entries["user/repo-large:Q8_0"]["size"] == len(hub.files["m-Q8_0.gguf"])
    assert (resolve("small").name, resolve("small:q8_0").name) == ("m-Q4_0.gguf", "m-Q8_0.gguf")
    assert command("tokenize", "large", "-p", "a").out and "user/repo-large:Q8_0" in command("list").out
    ambiguous = command("inspect", "repo", status=1).err
    assert all(name in ambiguous for name in entries) and not hub.requests
    assert minillm.load("large", backend="cpu").__reduce__()[1][0] == "user/repo-large:m-Q8_0.gguf"


def test_the_shell_is_offered_the_names(quants):
    asked = {"_MINILLM_COMPLETE": "complete_bash", "COMP_WORDS": "minillm run repo-s", "COMP_CWORD": "2"}
    assert subprocess.check_output(MINILLM, env=os.environ | asked, text=True).split() == ["repo-small"]


def test_rm_asks_first_and_deletes_only_what_it_lists(quants, command, listed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)  # on Windows, pytest's empty stdin counts as a terminal
    before = files(tmp_path / "hub")
    assert "--yes" in command("rm", "small:q4_0", status=1).err and files(tmp_path / "hub") == before
    said = command("rm", "small:q4_0", "--yes").err
    gone = before - files(tmp_path / "hub")
    assert gone and all(str(path) in said for path in gone)
    assert [*listed()] == ["user/repo-large:Q8_0", "user/repo-Small:Q8_0"] and minillm.load("small", backend="cpu")
    command("rm", "small", "-y")
    assert [*listed()] == ["user/repo-large:Q8_0"] and not (tmp_path / "hub" / "models--user--repo-Small").exists()
    assert "your own files" in command("rm", tmp_path / "llama-Q4_0.gguf", "-y", status=1).err


@pytest.fixture
def shared_blobs(quants, tmp_path):
    """The downloads, as huggingface_hub itself moves them after a transfer by Xet."""
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    cache = tmp_path / "hub"
    for blob in cache.glob("models--*/blobs/*"):
        data = blob.read_bytes()
        facts = {"xet_hash": hashlib.sha256(data).hexdigest(), "cache_dir": cache, "expected_size": len(data)}
        if not store.publish_blob_to_shared_store(blob_path=str(blob), **facts):
            pytest.skip("this system has no symbolic links")
    return lambda: sorted(path.stat().st_size for path in store.shared_store_blob_paths(cache))


@pytest.mark.parametrize("lists", ["kept", "lost"])
def test_rm_frees_a_shared_blob_once_no_repository_uses_it(shared_blobs, hub, command, tmp_path, lists):  # noqa: F811
    q4, q8 = (len(hub.files[f"m-{quant}.gguf"]) for quant in ("Q4_0", "Q8_0"))
    for path in (tmp_path / "hub").glob("blobs/*/*.refs") if lists == "lost" else ():
        path.unlink()
    assert shared_blobs() == [q4, q8]
    said = command("rm", "small", "-y").err
    assert f"frees {size_text(q4)}" in said and f"Another {size_text(q8)} stays" in said and shared_blobs() == [q8]
    assert resolve("large").read_bytes() == hub.files["m-Q8_0.gguf"]
    assert f"frees {size_text(q8)}" in command("rm", "large", "-y").err
    assert not shared_blobs() and not [*(tmp_path / "hub").glob("models--*")]


def test_rm_keeps_a_blob_that_was_linked_to_while_it_asked(shared_blobs, command, tmp_path, monkeypatch):
    link = tmp_path / "hub" / "datasets--user--other" / "blobs" / "etag"
    link.parent.mkdir(parents=True)
    blob = resolve("small:q4_0").resolve()
    monkeypatch.setattr(os, "isatty", lambda _: True)
    monkeypatch.setattr("typer.confirm", lambda *_, **__: link.symlink_to(blob) or True)
    command("rm", "small:q4_0")
    assert link.read_bytes().startswith(b"GGUF")


def test_a_prediction_head_comes_with_its_model_and_goes_with_the_last(hub, command, listed, tmp_path):  # noqa: F811
    model, head = (path.read_bytes() for path in with_head(tmp_path, "gemma4"))
    hub.files |= {"Q4_0/m-Q4_0.gguf": model, "m-Q8_0.gguf": model + b" ", "mtp-m.gguf": head, "mtp-other.gguf": head}
    paths = [resolve(f"user/repo:{quant}") for quant in ("Q4_0", "Q8_0")]
    assert hub.fetched == hub.files.keys() - {"mtp-other.gguf"} and len(listed()) == 2
    (fetched,) = heads_beside(paths[0])
    command("rm", "user/repo:Q8_0", "-y")
    assert fetched.read_bytes() == head
    command("rm", "user/repo:Q4_0", "-y")
    assert not fetched.parent.exists()


def test_pull_removes_what_a_killed_download_left(quants, command, tmp_path):
    cache, own, other = tmp_path / "hub", "models--user--repo-large", "models--user--repo-Small"
    killed, running, resumable = (
        cache / own / "blobs" / f"{name}.incomplete" for name in ("a.0123abcd", "b.0123abcd", "c")
    )
    recent, old = (cache / other / "blobs" / f"{name}.0123abcd.incomplete" for name in "de")
    for path in (killed, running, resumable, recent, old):
        path.write_text("half")
    os.utime(old, (0, 0))
    with FileLock(cache / ".locks" / own / "b.lock"):
        command("pull", "user/repo-large:Q8_0")
    assert {*cache.rglob("*.incomplete")} == {running, resumable, recent}


def test_a_converted_model_runs_offline_without_its_download(hub, command, listed, tmp_path):  # noqa: F811
    hub.offer_folder(checkpoint(tmp_path / "source"))
    assert "rm --download" in command("pull", "user/repo").err
    (entry,) = listed().values()
    assert entry["size"] and entry["download_size"] == sum(map(len, hub.files.values()))
    hub.stop()
    command("rm", "--download", "repo", "--yes")
    assert not files(tmp_path / "hub") - {tmp_path / "hub" / "CACHEDIR.TAG"}
    assert listed()["user/repo:Q8_0"]["download_size"] == 0
    assert str(resolve("user/repo")) == str(resolve("repo")) == entry["path"]
    command("rm", "repo", "--yes")
    assert not listed() and "minillm pull" in command("list").err


def test_ollamas_models_are_found_and_only_read(ollama, command, listed):
    before = {path: path.stat().st_mtime_ns for path in files(ollama)}
    assert [*listed()] == ["tiny:latest"] and command("run", "tiny", "-p", "a", "-n", 1, "--backend", "cpu")
    assert "ollama rm tiny:latest" in command("rm", "tiny", "--yes", status=1).err
    assert {path: path.stat().st_mtime_ns for path in files(ollama)} == before


def test_with_no_model_the_server_offers_the_downloaded_ones(quants, ollama, hub, listed, monkeypatch):  # noqa: F811
    monkeypatch.setattr(socket, "getaddrinfo", LOOK_UP)  # the server is not the hub
    with serving(None) as server:
        assert [model.id for model in server.client.models.list()] == [*listed()]
        assert [server.chat(model=name).model for name in ("small", "tiny")] == ["user/repo-Small:Q4_0", "tiny:latest"]
        assert server.ask({"model": "user/repo-other", "messages": []}, "/api/chat")[0].status == 404
    assert not hub.requests


def test_a_name_that_the_hub_lacks_says_what_to_type(quants, command):
    assert "did you mean user/repo-large?" in command("run", "usr/repo-large", "-p", "a", status=1).err
    assert "minillm list" in command("run", "nothing", "-p", "a", status=1).err
