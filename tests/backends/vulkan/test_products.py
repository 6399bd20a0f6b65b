"""Dequantisation and matrix products, against the gguf package's values multiplied in float64."""

import numpy as np
import pytest

from minillm import program as ops
from minillm.quant.formats import FAST_TYPES
from minillm.quant.random import random_weights
from minillm.quant.weights import Weights
from tests.backends.vulkan.compare import error_against_reference, named, run, source
from tests.sweeps import covering, sweep

# In units of the results' root mean square. The rounding errors of k terms add up like the terms themselves, so the
# worst of many results is a few times one term's: 2**-24 in f32, or 2**-10 + 2**-11 where both operands become f16.
F32_ERROR = 100 * 2.0**-24
F16_ERROR = 3 * (2.0**-10 + 2.0**-11)
SHARES = sweep(range(5), [0])  # of the variants, which only an open device can list


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def bound(candidate):
    return F32_ERROR if "vector" in candidate.traits else F16_ERROR


@pytest.mark.parametrize(("type_name", "name"), covering(FAST_TYPES, ["vector", "S"]))
def test_every_format_in_every_kind_of_kernel(vulkan, rng, type_name, name):
    weights = random_weights(type_name, 37, 768, rng)
    assert error_against_reference(vulkan, ops.Embed(weights), [37]) <= 4 * 2.0**-24
    product, candidate = ops.Matmul(source(rng, 768), weights), named(vulkan, type_name, name)
    assert error_against_reference(vulkan, product, [5], force=candidate) <= bound(candidate), candidate


@pytest.mark.parametrize("share", SHARES)
def test_every_variant_on_ragged_tiles(vulkan, rng, share):
    product = ops.Matmul(source(rng, 448), random_weights("Q4_0", 135, 448, rng))
    for candidate in vulkan.variants("Q4_0")[share :: len(SHARES)]:
        assert error_against_reference(vulkan, product, [133], force=candidate) <= bound(candidate), candidate


def test_the_promised_variants_exist(vulkan):
    variants = vulkan.variants("F16")
    for size in "SML":
        offered = {("aligned" in c.traits, c.split_k) for c in variants if size in c.traits}
        assert offered == {(False, 1), (False, 4), (True, 1), (True, 4)}
    traits = {trait for candidate in variants for trait in candidate.traits}
    assert {"mm", "ml", "lm", "ll"} <= traits
    assert ("coopmat" in traits) == (vulkan.info.matrix_shape is not None)


@pytest.mark.parametrize("k", [1, 7, 127, 558])
@pytest.mark.parametrize("name", ["S", "S_split4"])
def test_floats_of_any_width(vulkan, rng, k, name):
    product = ops.Matmul(source(rng, k), random_weights("F16", 9, k, rng))
    assert error_against_reference(vulkan, product, [3], force=named(vulkan, "F16", name)) <= F16_ERROR


@pytest.mark.parametrize("name", ["vector", "S", "S_split4"])
@pytest.mark.parametrize("width", [22, 64])
def test_fused_norm_gate_and_residual(vulkan, rng, name, width):
    x = source(rng, 64)
    normed = ops.Norm(x, rng.uniform(0.3, 2, 64).astype(np.float32), 0.1)
    gate, up, first, second = (ops.Matmul(normed, random_weights("Q4_0", width, 64, rng)) for _ in range(4))
    added = ops.Add(ops.Gate(gate, up, "gelu"), ops.Matmul(x, random_weights("Q4_0", width, 64, rng)))
    output = ops.Add(added, ops.Add(ops.Softcap(first, 2.0), ops.Affine(second, 0.5)))
    candidate = named(vulkan, "Q4_0", name)
    assert error_against_reference(vulkan, output, [35], force=candidate) <= 2 * bound(candidate)


@pytest.mark.parametrize("scale", [1e-20, 3000, 1e5, 1e20])
def test_activations_beyond_f16(vulkan, rng, scale):
    product = ops.Matmul(source(rng, 64, scale=scale), random_weights("Q4_0", 8, 64, rng))
    assert error_against_reference(vulkan, product, [4], force=named(vulkan, "Q4_0", "S")) <= F16_ERROR


@pytest.mark.parametrize("name", ["vector", "S"])
def test_zeros_stay_zero_and_faults_stay_visible(vulkan, rng, name):
    table = np.zeros((3, 64), np.float32)
    table[1, 5], table[2, 5] = np.nan, np.inf
    program = ops.Program(ops.Matmul(ops.Embed(Weights.from_floats(table)), random_weights("Q4_0", 8, 64, rng)))
    result = run(vulkan.bind_trial(program, 3, force=named(vulkan, "Q4_0", name)), [3])
    assert (result[0] == 0).all()
    assert not np.isfinite(result[1:]).any()


@pytest.mark.parametrize("type_name", [name for name in FAST_TYPES if name.startswith(("IQ", "TQ")) or "FP4" in name])
def test_small_types_take_at_most_four_and_a_half_bits_a_weight(package, type_name):
    assert 8 * package.layout.layout_of(type_name).bytes(64, 4096) / (64 * 4096) <= 4.5


@pytest.mark.parametrize(("type_name", "bits"), [("Q1_0", 1.125), ("Q2_0", 2.25)])
def test_one_and_two_bit_types_keep_their_size(package, type_name, bits):
    assert 8 * package.layout.layout_of(type_name).bytes(64, 4096) / (64 * 4096) == bits


def test_split_k_partials_are_the_slices_sums(vulkan, rng):
    x, weights = source(rng, 128, rows=1), random_weights("F16", 10, 128, rng)
    program = ops.Program(ops.Matmul(x, weights))
    engine = vulkan.bind_trial(program, 2, force=named(vulkan, "F16", "S_split4"))
    run(engine, [2])
    terms = (weights.to_floats() * x.table.to_floats()).reshape(10, 4, 32)
    assert engine.partials() == pytest.approx(np.stack([terms.sum(axis=2).T] * 2, axis=1), abs=F16_ERROR)
