from collections import Counter
from math import prod

import gguf
import numpy as np
import pytest

from minillm import standin as module
from minillm.arch import spec_of, tensor_shapes
from minillm.arch.mixes import QUANTS, mixed_type
from minillm.backends import bind
from minillm.errors import InputError
from minillm.files.metadata import Metadata
from minillm.quant.types import TYPES
from minillm.standin import STANDINS, dimensions, standin
from minillm.text.tokenizer import Tokenizer
from tests.arch.cases import CONTEXT, TOKENS, program_of, run


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    monkeypatch.setitem(STANDINS, "small", ("llama", 512, True, dimensions(2, 256, 288, 4, 1, CONTEXT)))
    return "small"


# As llama-quantize (b9222) reports for these shapes.
@pytest.mark.parametrize(
    ("name", "quant", "mebibytes", "counts"),
    [
        ("tinyllama", "Q4_0", 606.53, {"F32": 45, "Q4_0": 155, "Q6_K": 1}),
        ("tinyllama", "Q4_K_M", 636.18, {"F32": 45, "Q4_K": 135, "Q6_K": 21}),
        ("qwen3-0.6b", "Q4_K_M", 372.65, {"F32": 113, "Q4_K": 168, "Q6_K": 29}),
        ("gemma3-1b", "Q4_K_M", 762.49, {"F32": 157, "Q5_0": 117, "Q8_0": 14, "Q4_K": 39, "Q6_K": 13}),
    ],
)
def test_types_are_mixed_as_llama_quantize_mixes_them(name, quant, mebibytes, counts):
    architecture, vocabulary, own_head, keys = STANDINS[name]
    metadata = Metadata(module.model_metadata(architecture, 300, keys))
    spec = spec_of(metadata, vocabulary)
    shapes = tensor_shapes(spec, ["output.weight"] if own_head else [])
    types = {tensor: mixed_type(quant, spec, tensor, shapes) for tensor in shapes}
    assert Counter(types.values()) == counts
    assert round(sum(TYPES[types[key]].row_bytes(prod(shapes[key])) for key in shapes) / 2**20, 2) == mebibytes


@pytest.mark.parametrize("quant", QUANTS)
def test_every_quant_gives_well_scaled_logits(small, quant):
    path = standin(small, quant)
    if quant.replace("_K_M", "_K") in gguf.GGMLQuantizationType.__members__:
        assert len(gguf.GGUFReader(path).tensors) == 21
    logits = run(bind(program_of(path), CONTEXT, "reference")[1], 8, TOKENS[:8])
    assert np.isfinite(logits).all() and 0.5 < logits.std() < 2


def test_it_is_seeded_cached_and_has_a_tokenizer(small):
    path = standin(small, "q4_k")
    contents, written = path.read_bytes(), path.stat().st_mtime_ns
    assert standin(small, "Q4_K_M").stat().st_mtime_ns == written
    path.unlink()
    assert standin(small, "Q4_K_M").read_bytes() == contents
    tokenizer = Tokenizer.from_gguf(path)
    assert tokenizer.decode(tokenizer.encode("Any text, 你好")).strip() == "Any text, 你好"


def test_an_interrupted_write_leaves_nothing(small, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(module, "random_weights", interrupt)
    with pytest.raises(KeyboardInterrupt):
        standin(small)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("arguments", [("gpt-9", "Q4_0"), ("tinyllama", "Q9_9")])
def test_unknown_names_list_the_choices(arguments):
    with pytest.raises(InputError, match="choose from"):
        standin(*arguments)
