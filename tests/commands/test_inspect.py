import json
import struct

import gguf
import numpy as np
import pytest

from minillm.files.gguf import read_gguf
from tests.files.samples import STRING, checkpoint, gguf_bytes, key, string, tensor
from tests.models import tiny_model


def inspect_json(command, *arguments):
    return json.loads(command("inspect", *arguments, "-o", "json").out, parse_constant=pytest.fail)


def test_totals_equal_the_gguf_packages(tmp_path, command):
    path = tiny_model(tmp_path, type_name="Q4_0")
    facts, tensors = inspect_json(command, path, "-c", 100), gguf.GGUFReader(path).tensors
    size, parameters = sum(int(t.n_bytes) for t in tensors), sum(int(t.n_elements) for t in tensors)
    assert (facts["bytes"], facts["parameters"], facts["bits_per_weight"]) == (size, parameters, 8 * size / parameters)
    assert {name: of["tensor_count"] for name, of in facts["types"].items()} == {"F32": 5, "Q4_0": 16}
    assert facts["memory"]["total"] == size + 100 * 2 * 2 * 32 * 2  # tokens, layers, keys and values, width, bytes
    assert (facts["runnable"], facts["problems"], facts["notes"]) == (True, [], [])
    assert facts["metadata"]["tokenizer.ggml.tokens"]["length"] == 512
    text = command("inspect", path, "--tensors").out
    assert f"({8 * size / parameters:.2f} BPW)" in text and "blk.1.ffn_down.weight" in text and "runs it = yes" in text


def test_recurrent_layers_need_no_kv_cache(tmp_path, command):
    memory = inspect_json(command, tiny_model(tmp_path, "lfm2"), "-c", 10)["memory"]
    assert (memory["kv_cache"], memory["recurrent_state"]) == (10 * 2 * 32 * 2, 3 * 2 * 64 * 4)


def test_experts_and_active_parameters(tmp_path, command):
    path = tiny_model(tmp_path, "qwen3moe")
    facts = inspect_json(command, path)
    assert facts["experts"] == {"count": 6, "used": 2, "active_parameters": facts["parameters"] - 2 * 4 * 3 * 64 * 96}
    assert "2 of 6 a token" in command("inspect", path).out
    assert inspect_json(command, tiny_model(tmp_path))["experts"] is None


def test_every_obstacle_is_listed(tmp_path, command):
    after = {"general.architecture": "mamba", "tokenizer.ggml.model": "rwkv"}
    facts = inspect_json(command, tiny_model(tmp_path, after=after))
    assert not facts["runnable"] and "'mamba'" in facts["problems"][0] and "'rwkv'" in facts["problems"][1]


SHORT, ORIGINAL = np.ones((500, 64)), "rope.scaling.original_context_length"


@pytest.mark.parametrize(
    ("changes", "runs"),
    [
        ({}, True),
        ({"tensors": {"extra": np.ones(4)}}, False),
        ({"tensors": {"token_embd.weight": SHORT, "output.weight": SHORT}}, False),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, False),
        ({"tokenizer.ggml.suppress_tokens": "all"}, False),
        ({"tokenizer.chat_template": 7}, False),
        ({"tokenizer.ggml.model": "rwkv"}, False),
        # `run` would choose the short factors, and `inspect` the long.
        ({"tensors": {"rope_factors_long.weight": np.zeros(8)}, "context": 10**5, ORIGINAL: 20_000}, False),
        ({"tensors": {"rope_factors_short.weight": np.zeros(8)}, "context": 10**5, ORIGINAL: 20_000}, False),
    ],
)
def test_a_file_is_runnable_exactly_when_run_accepts_it(tmp_path, command, changes, runs):
    path = tiny_model(tmp_path, **changes)
    facts = inspect_json(command, path)
    errors = command("run", path, "-p", "hi", "-n", 1, "--backend", "cpu", status=0 if runs else 1).err
    assert facts["runnable"] == runs and (runs or errors == f"error: {facts['problems'][0]}\n")


def test_what_does_not_stop_a_run_is_a_note(tmp_path, command):
    path = tiny_model(tmp_path, **{"general.sampling.mirostat": 2, "tokenizer.chat_template": "{% if"})
    facts = inspect_json(command, path)
    assert facts["runnable"] and "mirostat" in facts["notes"][0] and "template" in facts["notes"][1]


def test_any_gguf_is_described_and_its_text_stays_text(tmp_path, command):
    keys = [key("general.name", STRING, string("\x1b[2J\nfake = line")), key("\x1b]0;x", 6, struct.pack("<f", np.nan))]
    path = tmp_path / "odd.gguf"
    path.write_bytes(gguf_bytes(keys, [tensor("\x9b1m", kind=31)]))
    text = command("inspect", path, "--tensors").out
    assert not {"\x1b", "\x9b"} & set(text) and "\nfake" not in text and "retired type 31" in text
    assert inspect_json(command, path)["bytes"] is None
    (path := tmp_path / "empty.gguf").write_bytes(gguf_bytes())
    assert "runs it = no" in command("inspect", path).out


def test_convert(tmp_path, command):
    folder, output = checkpoint(tmp_path / "source"), tmp_path / "new" / "m.gguf"
    assert command("convert", folder, "-o", output, "--type", "Q4_1").out == ""
    assert read_gguf(output).tensors["token_embd.weight"].type.name == "Q4_1"
    assert inspect_json(command, output)["runnable"]
    assert "runs as it is" in command("convert", output, "-o", tmp_path / "x.gguf", status=1).err
    assert "not a regular file" in command("convert", folder, "-o", tmp_path, status=1).err
    assert "not a GGUF file" in command("convert", folder, "-o", folder / "model.safetensors", status=1).err
