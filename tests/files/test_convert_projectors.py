"""Every type of projector, against the ids and logits that tools/check_projectors.py recorded from transformers."""

import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from minillm.arch.vision import TYPES
from minillm.backends import open_backend
from minillm.convert.projector import convert_projector, has_projector
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from tests.arch.cases import worst_error
from tests.files.vision_checkpoints import CONTENT, RECORDED, converted_pair, sample, write_vision_model
from tests.projectors import Seeing
from tests.sweeps import sweep

CASES = json.loads(RECORDED.read_text())
TOLERANCE = 0.01  # the KV caches are f16


def seeing(folder, name, backend=None):
    return Seeing(backend or open_backend("reference"), *converted_pair(write_vision_model(folder, CASES[name])))


def error(name, logits):
    return worst_error(sample(logits), np.reshape(CASES[name]["logits"], sample(logits).shape))


def test_every_type_is_recorded():
    assert set(TYPES) == {case["type"] for case in CASES.values()}


@pytest.mark.parametrize(
    ("backend", "name"),
    sweep(
        [(backend, name) for backend in ("reference", "cpu", "vulkan") for name in CASES],
        lambda backend, name: backend != "vulkan" or name == "qwen3vl",
    ),
)
def test_ids_and_logits_are_those_of_transformers(tmp_path, request, backend, name):
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend(backend, threads=1)
    model = seeing(tmp_path, name, opened)
    prompt = model.prompt(*CONTENT)
    assert prompt.tokens == CASES[name]["ids"]
    assert error(name, model.logits(prompt)) < TOLERANCE
    model.close()


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("gemma3", lambda chunk: replace(chunk, causal=True)),
        ("gemma4", lambda chunk: replace(chunk, causal=False)),
        ("gemma4-large", lambda chunk: replace(chunk, causal=True)),
        ("gemma4", lambda chunk: replace(chunk, inputs={k: x for k, x in chunk.inputs.items() if k != "token"})),
        ("qwen35", lambda chunk: replace(chunk, grid=None)),
        ("qwen3vl", lambda chunk: replace(chunk, grid=chunk.grid[::-1])),
        ("qwen3vl", lambda chunk: replace(chunk, inputs={k: x for k, x in chunk.inputs.items() if "1" not in k})),
    ],
)
def test_a_wrong_mask_position_or_input_would_show(tmp_path, name, wrong):
    model = seeing(tmp_path, name)
    prompt = model.prompt(*CONTENT)
    assert error(name, model.logits(prompt._replace(chunks=tuple(map(wrong, prompt.chunks))))) > TOLERANCE


def test_experts_convert_the_same_either_way_round(tmp_path):
    published = converted_pair(write_vision_model(tmp_path, CASES["qwen3vlmoe"]))[0].read_bytes()
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: x.swapaxes(1, 2).copy() if ".experts." in name else x for name, x in tensors.items()}, path)
    assert converted_pair(tmp_path)[0].read_bytes() == published


@pytest.mark.parametrize(("asked", "stored"), [("Q4_K_M", "Q8_0"), ("F16", "F16")])
def test_a_projector_keeps_at_least_eight_bits(tmp_path, asked, stored):
    convert_projector(write_vision_model(tmp_path, CASES["idefics3"]), tmp_path / "m.gguf", asked, "tiny")
    types = {name: tensor.type.name for name, tensor in read_gguf(tmp_path / "m.gguf").tensors.items()}
    names = ("v.blk.0.ffn_up.weight", "v.blk.0.ffn_down.weight", "v.position_embd.weight", "v.blk.0.ln1.weight")
    assert [types[name] for name in names] == [stored, "F16", "F32", "F32"]  # rows of 48 are not whole blocks


def test_only_a_model_with_a_known_tower_has_a_projector():
    config = CASES["gemma3"]["config"]
    assert has_projector(config)
    assert not any(map(has_projector, [config["text_config"], config | {"model_type": "mistral3"}, {}]))


@pytest.mark.parametrize(
    ("place", "setting", "message"),
    [
        ("vision_config", {"hidden_act": "relu"}, "sets hidden_act to 'relu'"),
        ("vision_config", {"num_hidden_layers": 3}, "'v.blk.2.ln1.weight' is missing"),
        ("vision_config", {"hidden_size": 64}, r"is not \(16, 64\)|is not \(64, 64\)"),
        ("vision_config", {"patch_size": "big"}, "should be an integer"),
        ("processor", {"do_pan_and_scan": True}, "sets do_pan_and_scan to True"),
        ("processor", {"image_std": [1, 2]}, "malformed"),
    ],
)
def test_a_tower_that_would_not_run_as_trained_is_refused(tmp_path, place, setting, message):
    case = deepcopy(CASES["gemma3"])
    (case if place == "processor" else case["config"])[place] |= setting
    with pytest.raises(ModelError, match=message):
        convert_projector(write_vision_model(tmp_path, case), tmp_path / "m.gguf", "F16", "tiny")
    assert not list(tmp_path.glob("*.gguf*"))


@pytest.mark.parametrize(
    ("name", "message"), [("model.connector.extra.weight", "that idefics3 lacks"), ("post_layernorm.bias", "NaN")]
)
def test_a_stray_or_damaged_tensor_is_refused(tmp_path, name, message):
    tensors = load_file(path := write_vision_model(tmp_path, CASES["idefics3"]) / "model.safetensors")
    name = next((each for each in tensors if each.endswith(name)), name)
    save_file(tensors | {name: np.full(32, np.nan, np.float16)}, path)
    with pytest.raises(ModelError, match=message):
        convert_projector(tmp_path, tmp_path / "m.gguf", "F16", "tiny")
    assert not list(tmp_path.glob("*.gguf*"))
