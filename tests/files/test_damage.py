"""A damaged file gives a clean error or a valid load, all the way from its header to a step on the kernels."""

import os
import struct
import tracemalloc
import warnings

import numpy as np
import pytest

from minillm import Tokenizer
from minillm.arch import build_program, read_spec
from minillm.backends import bind
from minillm.backends.spans import Span
from minillm.commands.summary_text import metadata_lines, overview_lines
from minillm.errors import MinillmError, ModelError
from minillm.files.gguf import read_gguf
from minillm.measure.summary import summarise
from tests.files.samples import string
from tests.models import TINY, tiny_model
from tests.sweeps import sweep

MUTANTS = int(os.environ.get("MINILLM_MUTANTS", 60))  # of each architecture
EDGES = [0, 1, 2, 3, 7, 8, 9, 16, 31, 32, 33, 64, 128, 256, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
FLOAT_EDGES = [-1.0, 1e-45, 1e-30, 3e38, np.inf, np.nan]
MEMORY_LIMIT = 64 << 20  # of a file of about 1 MiB


def mutate(data, file, rng):
    """Most of a header is vocabulary, so aim most changes at the numbers that follow a name."""
    changed = bytearray(data)
    header_size = min(tensor.offset for tensor in file.tensors.values())
    for _ in range(rng.choice([1, 1, 2])):
        kind = rng.random()
        if kind < 0.2:
            at = rng.integers(header_size if kind < 0.15 else len(data))
            changed[at : at + rng.choice([0, 1, 8])] = rng.bytes(rng.choice([0, 1, 8]))
            continue
        names = list(file.metadata if kind < 0.85 else file.tensors)
        name = string(names[rng.integers(len(names))])
        at = data.index(name) + len(name) + (4 if rng.random() < 0.7 else 4 * rng.integers(8))
        edge = EDGES[rng.integers(len(EDGES))]
        patch = struct.pack("<Q" if edge >> 32 else "<I", edge)
        patch = struct.pack("<f", rng.choice(FLOAT_EDGES)) if rng.random() < 0.2 else patch
        changed[at : at + len(patch)] = patch
    return changed


def load(path):
    """Everything before the kernels, with its memory measured."""
    tracemalloc.start()
    try:
        file = read_gguf(path)
        facts = summarise(file)
        assert overview_lines(facts) + metadata_lines(facts)
        tokenizer = Tokenizer(file.metadata)
        tokenizer.decode(tokenizer.encode("Hello, wörld<|im_end|>\n", bos=True, special=True))
        spec = read_spec(file)
        return spec, build_program(spec, file)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEMORY_LIMIT


@pytest.mark.parametrize("architecture", sweep(TINY, ["llama", "phi3", "gemma4", "qwen35moe", "lfm2", "gpt-oss"]))
def test_mutated_files(tmp_path, architecture):
    original = tiny_model(tmp_path, architecture, "Q8_0")
    data, file = original.read_bytes(), read_gguf(original)
    rng = np.random.default_rng(list(architecture.encode()))
    ran = 0
    for index in range(MUTANTS):
        path = tmp_path / f"{index}.gguf"
        path.write_bytes(mutate(data, file, rng))
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                spec, program = load(path)
                _, engine = bind(program, spec.context, "cpu", threads=1)
                logits = engine.step([Span(engine.new_state(), 0, [1, 2, 3] * 4, 1)])
        except MinillmError:
            continue
        engine.close()
        assert logits.shape == (1, spec.vocabulary)
        ran += 1
    assert 0 < ran < MUTANTS


def test_truncated_files(tmp_path):
    original = tiny_model(tmp_path, type_name="Q4_0")
    data, tensors = original.read_bytes(), read_gguf(original).tensors.values()
    start, end = min(tensor.offset for tensor in tensors), max(tensor.offset + tensor.nbytes for tensor in tensors)
    rng = np.random.default_rng(0)
    for size in {*range(4, 200), *rng.integers(4, start, 200), *rng.integers(start, end, 20), start, end - 1}:
        path = tmp_path / f"{size}.gguf"
        path.write_bytes(data[:size])
        with pytest.raises(ModelError, match=f"cut short: it has {size:,} bytes"):
            read_gguf(path)
