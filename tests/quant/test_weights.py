"""The general route, for types without kernels of their own."""

import gguf
import numpy as np
import pytest

from minillm import program as ops
from minillm.backends import open_backend
from minillm.backends.base import Span
from minillm.errors import ModelError
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights

GENERAL = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "MXFP4"]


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


@pytest.mark.parametrize("type_name", GENERAL)
def test_embedding_and_matmul_are_within_half_a_step_of_the_gguf_packages_values(type_name):
    weights, exact = random_blocks(type_name)
    peaks = np.abs(exact).reshape(len(exact), -1, 32).max(axis=2).repeat(32, axis=1)
    # Half a step of 1/127, or none for MXFP4, and the f16 rounding of the scale.
    tolerance = peaks * ((type_name != "MXFP4") * 0.5 / 127 + 2**-11 + 1e-6)

    def run(op, count):
        engine = open_backend("cpu", threads=2).bind(ops.Program(op), count)
        return engine.step([Span(engine.new_state(), 0, range(count), count)])

    assert (np.abs(run(ops.Embed(weights), 50) - exact[:50]) <= tolerance[:50]).all()
    identity = ops.Embed(Weights.from_floats(np.eye(weights.columns)))
    assert (np.abs(run(ops.Matmul(identity, weights), weights.columns).T - exact) <= tolerance).all()


def test_a_type_that_nothing_can_read_is_refused_by_name():
    with pytest.raises(ModelError, match="'w' has type I8"):
        Weights("w", TYPES["I8"], 40, np.zeros((1, 40), np.uint8)).in_fast_type()
