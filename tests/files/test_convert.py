import errno
import json
import shutil
import struct
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from minillm import Tokenizer
from minillm.arch import build_program, read_spec
from minillm.backends.reference import ReferenceEngine
from minillm.backends.spans import Span
from minillm.convert import model as conversion
from minillm.convert.tokenizer_keys import tokenizer_keys
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.files.metadata import Metadata
from tests.files.samples import byte_level_tokenizer, checkpoint, checkpoint_weights, string, write_json

TOKENS = list(range(5, 260, 13))


def convert(folder, type_name="F16"):
    output = folder.parent / "out" / f"{folder.name}-{type_name}.gguf"
    conversion.convert(folder, output, type_name, "tiny")
    return read_gguf(output)


def logits(file):
    engine = ReferenceEngine(build_program(read_spec(file), file), 64)
    return engine.step([Span(engine.new_state(), 0, TOKENS, len(TOKENS))])


def checkpoint_logits(weights, stretch=1):
    """Llama on the checkpoint's own names and conventions, in which RoPE pairs a head's two halves."""
    count = len(TOKENS)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def rope(x):
        turned = (x[..., :8] + 1j * x[..., 8:]) * np.exp(
            1j * np.outer(range(count), 500 ** -(np.arange(8) / 8)) / stretch
        )
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][TOKENS].astype(float)
    for layer in ("model.layers.0", "model.layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{p}_proj").reshape(count, -1, 16).swapaxes(0, 1) for p in "qkv")
        shares = np.tril(np.exp(rope(q) @ rope(k).repeat(2, 0).swapaxes(1, 2) / 4))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.repeat(2, 0)
        x = x + linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in weights else "model.embed_tokens")


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("tied", "biases", "shards", "stretch"), [(False, False, 1, 1), (True, True, 3, 4)])
def test_the_converted_model_computes_the_same(tmp_path, tied, biases, shards, stretch):
    weights = checkpoint_weights(tied, biases)
    scaling = {"type": "linear", "factor": stretch} if stretch > 1 else None
    file = convert(checkpoint(tmp_path / "m", weights, shards, rope_scaling=scaling))
    assert ("output.weight" not in file.tensors) == tied
    assert relative_error(logits(file), checkpoint_logits(weights, stretch)) < 0.005  # the KV cache is f16


@pytest.mark.parametrize(("type_name", "steps"), [("Q8_0", 254), ("Q4_0", 8), ("Q4_1", 15)])
def test_quantised_types(tmp_path, type_name, steps):
    folder = checkpoint(tmp_path / "m")
    exact, file = convert(folder), convert(folder, type_name)
    types = {"blk.0.attn_q": type_name, "output": "Q8_0", "blk.0.ffn_down": "F16", "output_norm": "F32"}
    assert {name: file.tensors[f"{name}.weight"].type.name for name in types} == types
    for name, tensor in file.tensors.items():
        expected = exact.tensors[name].weights().to_floats()
        assert abs(tensor.weights().to_floats() - expected).max() <= abs(expected).max() * (1 / steps + 2**-10)


def test_bfloat16_is_read_exactly(tmp_path):
    halves = {
        name: (w.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16) for name, w in checkpoint_weights().items()
    }
    path = checkpoint(tmp_path / "m", halves) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(string(data[8:end].replace(b'"U16"', b'"BF16"') + b" ") + data[end:])
    gain = convert(path.parent).tensors["output_norm.weight"].weights().to_floats()[0]
    assert np.array_equal(gain.view(np.uint32), halves["model.norm.weight"].astype(np.uint32) << 16)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_llama3_scaling_becomes_rope_freqs(tmp_path, key):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
    file = convert(checkpoint(tmp_path / "m", **{key: scaling | {"original_max_position_embeddings": 64}}))
    # Meta's definition, by wavelength.
    wavelengths = 2 * np.pi * 500 ** (np.arange(8) / 8)
    smooth = (64 / wavelengths - 1) / 3
    expected = np.select([wavelengths < 16, wavelengths > 64], [1, 8], 1 / ((1 - smooth) / 8 + smooth))
    assert len(set(expected)) > 2
    np.testing.assert_allclose(file.tensors["rope_freqs.weight"].weights().to_floats()[0], expected, rtol=1e-6)


def test_the_tokenizer_and_template_carry_over(tmp_path):
    folder = checkpoint(tmp_path / "m")
    write_json(folder / "generation_config.json", {"eos_token_id": [259, 260]})
    file = convert(folder)
    tokenizer = Tokenizer(file.metadata)
    assert tokenizer.encode("he he<think>", bos=True) == [256, 257, 261]
    assert (len(tokenizer), tokenizer.bos_id, tokenizer.end_ids) == (264, 258, {259, 260})
    assert tokenizer.control_ids == {258, 259, 260}
    assert file.metadata["tokenizer.chat_template"] == "{{ messages[0].content }}"

    bos = {
        "type": "Sequence",
        "processors": [{"type": "ByteLevel"}, {"single": [{"SpecialToken": {}}, {"Sequence": {}}]}],
    }
    write_json(folder / "tokenizer.json", byte_level_tokenizer() | {"post_processor": bos})
    (folder / "chat_template.jinja").write_bytes("\ufeffé\r\nnewer".encode())
    metadata = convert(folder, "Q8_0").metadata
    assert (metadata["tokenizer.ggml.add_bos_token"], metadata["tokenizer.chat_template"]) == (True, "é\nnewer")


def field(number, payload):
    return bytes([number << 3 | 2, len(payload)]) + payload


def write_sentencepiece(folder, tokens, scores, kinds):
    pieces = (
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", score) + bytes([0x18, kind]))
        for text, score, kind in zip(tokens, scores, kinds, strict=True)
    )
    (folder / "tokenizer.model").write_bytes(b"".join(pieces) + field(2, b"\x18\x02") + field(3, b"\x18\x01"))


def write_fallback_bpe(folder, tokens, scores, kinds):
    """As transformers writes a SentencePiece model: every split of every token, best score first."""
    ids = {text: index for index, text in enumerate(tokens)}
    ranked = sorted(tokens, key=lambda text: -scores[ids[text]])
    merges = [
        [text[:i], text[i:]] for text in ranked for i in range(1, len(text)) if text[:i] in ids and text[i:] in ids
    ]
    model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "vocab": ids, "merges": merges}
    added = [{"id": i, "content": tokens[i], "special": True} for i, kind in enumerate(kinds) if kind in (2, 3)]
    write_json(
        folder / "tokenizer.json", {"model": model, "added_tokens": added, "pre_tokenizer": {"type": "Metaspace"}}
    )


@pytest.mark.parametrize("write", [write_sentencepiece, write_fallback_bpe])
def test_sentencepiece_vocabularies(tmp_path, write):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "ab", "bc", "▁a", "▁", "a", "b", "c"]
    write(tmp_path, tokens, [0] * 259 + [-2, -1, -3, -4, -5, -6, -7], [2, 3, 3] + [6] * 256 + [1] * 7)
    tokenizer = Tokenizer(Metadata(as_read(tokenizer_keys(tmp_path, 270, {"eos_token_id": 2}))))
    assert [tokens[token] for token in tokenizer.encode("abc!</s>", special=True)] == ["▁a", "bc", "<0x21>", "</s>"]


def as_read(keys):
    return {key: np.array(value) if key.endswith(("scores", "token_type")) else value for key, value in keys.items()}


@pytest.mark.parametrize("write", [write_sentencepiece, write_fallback_bpe])
def test_llama_2s_vocabulary_keeps_its_ids(tmp_path, shared, write):
    path = shared / "tokenizer-vectors" / "ggml-vocab-llama-spm.gguf"
    metadata = read_gguf(path).metadata
    write(tmp_path, *(metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type")))
    tokenizer = Tokenizer(Metadata(as_read(tokenizer_keys(tmp_path, 32000, {}))))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text) for text in texts] == expected


def edit_json(name, **changes):
    return lambda folder: write_json(folder / name, json.loads((folder / name).read_text()) | changes)


def edit_weights(changes):
    weights = {name: values for name, values in (checkpoint_weights() | changes).items() if values is not None}
    return lambda folder: checkpoint(folder, weights)


def edit_bytes(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def replace_tokenizer(folder):
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")


FAULTS = {
    "is a 'bloom' model": edit_json("config.json", model_type="bloom"),
    "quantised for another": edit_json("config.json", quantization_config={"bits": 4}),
    "activation 'gelu'": edit_json("config.json", hidden_act="gelu"),
    "'dynamic' RoPE": edit_json("config.json", rope_scaling={"type": "dynamic"}),
    "'hidden_size' should be an integer": edit_json("config.json", hidden_size="64"),
    r"config.json implies \(1000000000, 64\)": edit_json("config.json", vocab_size=10**9),
    "impossible vocab_size": edit_json("config.json", vocab_size=10**12),
    "lacks the tensor 'model.layers.2": edit_json("config.json", num_hidden_layers=3),
    "block_count is 1000000; it must be": edit_json("config.json", num_hidden_layers=10**6),
    "impossible block_count": edit_json("config.json", num_hidden_layers=10**12),
    "impossible context_length": edit_json("config.json", max_position_embeddings=-1),
    "malformed": edit_json("tokenizer.json", added_tokens=[3]),
    "pre-tokenizer": edit_json("tokenizer.json", pre_tokenizer={"type": "ByteLevel", "use_regex": False}),
    "neither tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "not a SentencePiece model": replace_tokenizer,
    "not JSON: it is an HTML page": edit_bytes("config.json", lambda _: b"<html>"),
    "Git LFS pointer": edit_bytes("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1"),
    "cut short": edit_bytes("model.safetensors", lambda data: data[:-1]),
    "damaged header": edit_bytes("model.safetensors", lambda data: data.replace(b"[264,64]", b"[264,65]")),
    "model.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
    "lacks the tensor 'model.norm.weight'": edit_weights({"model.norm.weight": None}),
    "'extra' that llama lacks": edit_weights({"extra": np.ones(2, np.float32)}),
    "'I8' weights": edit_weights({"extra": np.ones(2, np.int8)}),
    "too large for F16": edit_weights({"lm_head.weight": np.full((264, 64), 1e6, np.float32)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_nothing_is_written(tmp_path, message):
    folder = checkpoint(tmp_path / "m")
    FAULTS[message](folder)
    with pytest.raises(ModelError, match=message):
        convert(folder)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_any_wrong_setting_converts_or_is_refused(tmp_path, name):
    folder = checkpoint(tmp_path / "m")
    settings, refused = json.loads((folder / name).read_text()), 0
    for key, value in product(settings, [None, 0, 2**70, 1e300, "\ud800", [], [1, "a"], {"a": None}]):
        write_json(folder / name, settings | {key: value})
        try:
            assert len(convert(folder).tensors) == 21
        except ModelError:
            refused += 1
    assert refused


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    folder, output = checkpoint(tmp_path / "m"), tmp_path / "old.gguf"
    output.write_bytes(b"old")

    def fill(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fill)
    with pytest.raises(OSError, match="No space"):
        conversion.convert(folder, output, "F16", "tiny")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match="too full"):
        conversion.convert(folder, output, "F16", "tiny")
    assert output.read_bytes() == b"old" and set(tmp_path.iterdir()) == {folder, output}
