"""Every operation but the products, against the reference backend."""

from typing import get_args

import numpy as np
import pytest

from minillm import program as ops
from minillm.quant.weights import Weights
from tests.backends.vulkan.compare import error_against_reference, run, source

# In units of the results' root mean square. Vulkan allows exp an error of 3 + 2|x| ulp, and sums add their own.
ERROR = 400 * 2.0**-24


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def floats(rng, *shape):
    return rng.uniform(0.3, 2, shape).astype(np.float32)


def halves(rng, width):
    """The cache holds these exactly, so that a tie cannot round differently on the two sides."""
    return ops.Embed(Weights.from_floats(rng.standard_normal((61, width)).astype(np.float16)))


def rotation(pairs, neox):
    return ops.Rotation(tuple(0.8 ** np.arange(pairs)), neox, magnitude=1.1, growth=0.2, growth_period=3)


ROW_OPERATIONS = {
    "affine": lambda x, y, rng: ops.Affine(x, 0.3, floats(rng, 150)),
    "add": lambda x, y, rng: ops.Add(x, y),
    "softcap": lambda x, y, rng: ops.Softcap(ops.Affine(x, 100.0), 3.0),
    "clamp": lambda x, y, rng: ops.Add(ops.Clamp(x, -0.5, 1), ops.Clamp(y, -np.inf, 0)),
    "slices": lambda x, y, rng: ops.Add(ops.Slice(x, 4, 50), ops.Slice(y, 3, 49)),
    "row norm": lambda x, y, rng: ops.Add(y, ops.Norm(x, floats(rng, 150), 0.1)),
    "odd head norm": lambda x, y, rng: ops.Norm(x, floats(rng, 15), 1e-6),
    "rope": lambda x, y, rng: ops.Rope(x, 50, rotation(25, neox=False)),
    "partial neox rope": lambda x, y, rng: ops.Rope(x, 30, rotation(7, neox=True)),
    "bias, norm and rope": lambda x, y, rng: ops.Rope(
        ops.Norm(ops.Affine(x, 2.0, floats(rng, 150)), floats(rng, 30), 0.1), 30, rotation(15, neox=True)
    ),
    "rope after a wider norm": lambda x, y, rng: ops.Rope(ops.Norm(x, floats(rng, 150), 0.1), 30, rotation(3, False)),
    "short conv": lambda x, y, rng: ops.ShortConv(x, floats(rng, 4, 150), "silu"),
} | {name: lambda x, y, rng, name=name: ops.Gate(x, y, name) for name in get_args(ops.Activation)}


@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_row_operations(vulkan, rng, name):
    output = ROW_OPERATIONS[name](source(rng, 150), source(rng, 150), rng)
    assert error_against_reference(vulkan, output, [2, 1, 20, 1]) <= ERROR


@pytest.mark.parametrize(
    ("heads", "cache_heads", "size", "window", "cap", "steps"),
    [
        (8, 1, 64, 0, 0.0, [140, 1]),
        (6, 2, 20, 9, 2.0, [37, 1]),
        (2, 2, 512, 0, 0.0, [9, 1]),
        (1, 1, 8, 0, 0.0, [500, 500, 100, 1]),  # the cache grows, and the past is cut into parts
        (1, 1, 8, 600, 0.0, [500, 500, 100, 1]),
    ],
)
@pytest.mark.parametrize("sinks", [False, True])
def test_attention(vulkan, rng, heads, cache_heads, size, window, cap, steps, sinks):
    cache = ops.KVCache(halves(rng, cache_heads * size), halves(rng, cache_heads * size), size)
    output = ops.Attention(
        source(rng, heads * size), cache, size**-0.5, window, cap, 4 * floats(rng, heads) if sinks else None
    )
    assert error_against_reference(vulkan, output, steps) <= ERROR


def test_nan_survives_a_clamp(vulkan):
    x = ops.Embed(Weights.from_floats(np.array([[np.nan, -np.inf, np.inf, 0.5]])))
    np.testing.assert_array_equal(run(vulkan.bind(ops.Program(ops.Clamp(x, -1, 2)), 1), [1]), [[np.nan, -1, 2, 0.5]])


def test_layers_share_a_cache(vulkan, rng):
    cache = ops.KVCache(halves(rng, 8), halves(rng, 8), 8)
    output = ops.Attention(ops.Attention(source(rng, 8), cache, 0.5), cache, 0.5, window=3)
    assert error_against_reference(vulkan, output, [6, 1]) <= ERROR


def test_the_cache_rounds_to_nearest_and_saturates(vulkan):
    values = np.array([[1e5, -1e9, 1 + 3 * 2.0**-12, 1 + 2.0**-11, 1 + 3 * 2.0**-11, 0.1, -0.3, np.nan]])
    x, zeros = (ops.Embed(Weights.from_floats(table)) for table in (values, np.zeros((1, 8))))
    program = ops.Program(ops.Attention(zeros, ops.KVCache(zeros, x, 8), 1.0))
    np.testing.assert_array_equal(run(vulkan.bind(program, 1), [1]), values.clip(-65504, 65504).astype(np.float16))


@pytest.mark.parametrize(("key_size", "value_size"), [(6, 40), (128, 8)])
def test_delta_net(vulkan, rng, key_size, value_size):
    queries, keys = (source(rng, 2 * key_size, scale=0.7 * key_size**-0.5) for _ in range(2))
    gates = (source(rng, 4, scale=4), source(rng, 4))
    output = ops.DeltaNet(queries, keys, source(rng, 4 * value_size), gates[0], -floats(rng, 4), 2, 1, gates[1])
    assert error_against_reference(vulkan, output, [19, 1, 2]) <= ERROR
