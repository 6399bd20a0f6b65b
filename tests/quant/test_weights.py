"""The smallest types: their values, their memory, and those that cannot run."""

import hashlib

import gguf
import numpy as np
import pytest

from minillm import program as ops
from minillm.arch.parameters import FileTensors
from minillm.backends import open_backend
from minillm.backends.cpu.matrices.store import WeightStore
from minillm.backends.spans import Span
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.files.writer import write_gguf
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights

SMALL = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]
# Of what `dequantize_row_*` gives for `finite_blocks`, in the llama.cpp of llama-cpp-python 0.3.38.
LLAMA_CPP_VALUES = {"Q1_0": "41f8fe7ca24cafba", "Q2_0": "7e6a1ea6374c8935"}


def random_blocks(type_name):
    """Rows of one block of random bytes, less those whose scales are absurd."""
    kind = TYPES[type_name]
    data = np.random.default_rng(0).integers(0, 256, (2000, kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])
        peaks = np.abs(values).reshape(len(data), -1, 32).max(axis=2)
    sane = (peaks.min(axis=1) > 0.02) & (peaks.max(axis=1) < 1000)
    assert sane.sum() > 50
    return Weights("w", kind, kind.block_size, data[sane]), values[sane]


def run(op, count):
    engine = open_backend("cpu", threads=2).bind(ops.Program(op), count)
    return engine.step([Span(engine.new_state(), 0, range(count), count)])


@pytest.mark.parametrize("type_name", SMALL)
def test_embedding_and_matmul_lose_nothing_against_the_gguf_packages_values(type_name):
    weights, exact = random_blocks(type_name)
    assert (run(ops.Embed(weights), 50) == exact[:50]).all()
    identity = ops.Embed(Weights.from_floats(np.eye(weights.columns)))
    np.testing.assert_allclose(run(ops.Matmul(identity, weights), weights.columns).T, exact, rtol=1e-6)


@pytest.mark.parametrize("type_name", SMALL)
def test_packing_keeps_a_tensor_near_its_size_in_the_file(type_name):
    weights = random_weights(type_name, 256, 4096, np.random.default_rng(0))
    packed = WeightStore(open_backend("cpu", threads=2).team, [weights]).packed[weights]
    # IQ3_XXS's codes take four bits. llama-quantize mixes it with types that grow less.
    assert packed.data.nbytes <= (1.38 if type_name == "IQ3_XXS" else 1.35) * weights.data.nbytes


def finite_blocks(type_name):
    data = np.frombuffer(hashlib.shake_128(b"blocks").digest(64 * 4 * 18), np.uint8).reshape(64, -1).copy()
    data[:, 1::18] &= 0xBF
    return Weights("w", TYPES[type_name], 4 * TYPES[type_name].block_size, data)


@pytest.mark.parametrize("type_name", LLAMA_CPP_VALUES)
def test_the_types_that_the_gguf_package_lacks_have_llama_cpps_values_at_their_own_size(type_name):
    weights = finite_blocks(type_name)
    exact = weights.to_floats()
    assert hashlib.sha256(exact.tobytes()).hexdigest()[:16] == LLAMA_CPP_VALUES[type_name]
    assert (run(ops.Embed(weights), 64) == exact).all()
    identity = ops.Embed(Weights.from_floats(np.eye(weights.columns)))
    np.testing.assert_allclose(run(ops.Matmul(identity, weights), weights.columns).T, exact, rtol=1e-6)
    weights = random_weights(type_name, 1024, 4096, np.random.default_rng(0))
    packed = WeightStore(open_backend("cpu", threads=2).team, [weights]).packed[weights]
    assert packed.data.nbytes <= 1.02 * weights.data.nbytes


@pytest.mark.parametrize("type_name", ["I8", "Q8_K"])
def test_other_types_are_refused_by_name(type_name, tmp_path):
    kind = TYPES[type_name]
    weights = Weights("w", kind, 256, np.zeros((4, kind.row_bytes(256)), np.uint8))
    write_gguf(tmp_path / "m.gguf", {}, {"w": (256, 4)}, {"w": type_name}, lambda _: [weights])
    with pytest.raises(ModelError, match=f"'w' has type {type_name}"):
        FileTensors(read_gguf(tmp_path / "m.gguf")).take("w", (256, 4))
