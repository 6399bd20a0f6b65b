"""Routing, products with stacks of experts, and what is fused around them."""

from dataclasses import replace

import numpy as np
import pytest

from minillm import program as ops
from minillm.backends.harness import given
from minillm.backends.reference import ReferenceBackend
from minillm.backends.spans import Span
from minillm.errors import BackendError
from minillm.quant.formats import FAST_TYPES
from minillm.quant.random import random_weights
from tests.backends.vulkan.compare import error, error_against_reference, named, run, source
from tests.backends.vulkan.test_models import ERROR, tiny_program
from tests.backends.vulkan.test_products import SHARES, bound
from tests.sweeps import sweep

KINDS = ["vector_8x1", "vector_8x4", "S"]  # reads the route; sorted; sorted and tiled


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def floats(rng, *shape):
    return rng.uniform(0.5, 1.5, shape).astype(np.float32)


def product(rng, x, route, type_name, m, k, affine=False):
    stack = tuple(random_weights(type_name, m, k, rng) for _ in range(route.experts))
    scales, biases = (floats(rng, len(stack)), floats(rng, len(stack), m) - 1) if affine else (None, None)
    return ops.ExpertMatmul(x, route, stack, scales, biases)


def stages(engine):
    *_, step = engine.steps.values()
    return [stage for stage in step.submissions.stages if stage.kind != "transfer"]


@pytest.mark.parametrize(("experts", "used"), [(1, 1), (5, 5), (33, 3), (ops.MAX_EXPERTS, ops.MAX_EXPERTS_USED)])
@pytest.mark.parametrize("gating", ["softmax", "sigmoid"])
@pytest.mark.parametrize("biased", [False, True])
def test_routes(vulkan, rng, experts, used, gating, biased):
    logits = 2 * rng.standard_normal((5, experts))
    logits[1], logits[2], logits[3] = (
        np.rint(logits[1]),
        0.0 * logits[2],
        logits[3] - 30,
    )  # ties, zeros' signs, no shares
    route = ops.Route(given(logits), used, gating, floats(rng, experts) if biased else None, normalised=experts != 33)
    actual, expected = (run(backend.bind(ops.Program(route), 5), [5]) for backend in (vulkan, ReferenceBackend()))
    np.testing.assert_array_equal(actual[:, :used], expected[:, :used])
    np.testing.assert_allclose(actual[:, used:], expected[:, used:], rtol=2e-5)


@pytest.mark.parametrize("gating", ["softmax", "sigmoid"])
@pytest.mark.parametrize("name", KINDS)
def test_a_broken_router_stays_in_range_and_spoils_only_its_token(vulkan, rng, gating, name):
    logits = rng.standard_normal((8, 6))
    logits[1], logits[2], logits[3] = np.nan, np.inf, -np.inf
    logits[4:, 2] = np.nan, -np.nan, np.inf, -np.inf
    route = ops.Route(given(logits), 3, gating, floats(rng, 6) if gating == "sigmoid" else None)
    numbers = run(vulkan.bind(ops.Program(route), 8), [8])[:, :3]
    assert np.isin(numbers, range(6)).all() and (np.diff(numbers) > 0).all()

    program = ops.Program(ops.Combine(product(rng, source(rng, 64), route, "Q4_0", 8, 64), route))
    engine = vulkan.bind_trial(program, 8, named(vulkan, "Q4_0", name))
    result = engine.step([Span(engine.new_state(), 0, range(8), 8)])
    assert np.isfinite(result[0]).all() and np.isnan(result[1:]).all()


@pytest.mark.parametrize("type_name", sweep(FAST_TYPES, ["Q4_0", "Q4_K", "IQ2_XS", "MXFP4", "BF16"]))
def test_every_format(vulkan, rng, type_name):
    output = product(rng, source(rng, 512), ops.Route(source(rng, 3), 2), type_name, 10, 256)
    candidate = named(vulkan, type_name, "vector")
    assert error_against_reference(vulkan, output, [3], force=candidate) <= bound(candidate)


@pytest.mark.parametrize("share", SHARES)
def test_every_variant(vulkan, rng, share):
    """Expert 0 takes every token, so several tiles, and expert 3 none."""
    logits = rng.standard_normal((64, 5)) + np.array([9, 0, 0, -9, 0])
    output = product(rng, source(rng, 2 * 192), ops.Route(given(logits), 2), "Q4_0", 135, 192)
    for candidate in [each for each in vulkan.variants("Q4_0") if each.split_k == 1][share :: len(SHARES)]:
        assert error_against_reference(vulkan, output, [133], force=candidate) <= bound(candidate), candidate


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("type_name", ["F16", "F32"])
def test_any_m_and_k(vulkan, rng, type_name, name):
    route, candidate = ops.Route(source(rng, 4), 3), named(vulkan, type_name, name)
    for m, k, slots in [(1, 1, 3), (1, 70, 1), (70, 1, 3), (11, 11, 3), (6, 12, 3), (64, 64, 3), (4, 7, 1)]:
        output = product(rng, source(rng, slots * k), route, type_name, m, k, affine=True)
        assert error_against_reference(vulkan, output, [1, 40], force=candidate) <= 2 * bound(candidate), (m, k)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("k", "hidden"), [(64, 16), (21, 7)])
@pytest.mark.parametrize("raised_by", [None, 1, 2])
def test_fused_norm_gate_and_mixture(vulkan, rng, name, k, hidden, raised_by):
    """Clamps are fused only as gpt-oss has them, with the gated half raised by 1."""
    x, route = source(rng, k), ops.Route(source(rng, 4), 2)
    normed = ops.Norm(x, floats(rng, k), 0.1)
    gate, up = (product(rng, normed, route, "F16", hidden, k, affine) for affine in (False, True))
    if raised_by:
        gate, up = ops.Clamp(gate, -np.inf, 0.5), ops.Clamp(up, -0.5, 0.5)
        up = ops.Affine(up, bias=np.full(up.width, raised_by, np.float32))
    down = product(rng, ops.Gate(gate, up, "quick_gelu"), route, "F16", k, hidden, affine=True)
    output = ops.Add(x, ops.Affine(ops.Combine(down, route), 3.0, floats(rng, k)))
    candidate = named(vulkan, "F16", name)
    assert error_against_reference(vulkan, output, [1, 35], force=candidate) <= 2 * bound(candidate)


def test_a_norm_across_slots_is_not_fused(vulkan, rng):
    normed = ops.Norm(source(rng, 32), floats(rng, 32), 0.1)
    output = product(rng, normed, ops.Route(source(rng, 3), 2), "F32", 5, 16)
    assert error_against_reference(vulkan, output, [2]) <= bound(named(vulkan, "F32", "vector"))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("experts", "m"), [(40, 26), (3, 410)])
def test_a_stack_beyond_one_buffer_and_one_grid(package, rng, name, experts, m):
    """Buffers end in the middle of experts, and the larger experts exceed one."""
    vulkan = package.VulkanBackend(buffer_bytes=48 << 10, most_groups=3, most_threads=128, shared_bytes=16 << 10)
    x, route = source(rng, 64), ops.Route(source(rng, experts), 2)
    gate, up = (product(rng, x, route, "F16", m, 64, affine=True) for _ in range(2))
    candidate = named(vulkan, "F16", name)
    assert error_against_reference(vulkan, ops.Gate(gate, up, "sigmoid"), [1, 7], candidate) <= 2 * bound(candidate)


def test_a_stack_loads_in_one_submission(vulkan, rng, monkeypatch):
    route = ops.Route(source(rng, ops.MAX_EXPERTS), 2)
    output = product(rng, source(rng, 32), route, "Q4_0", 3, 32)
    submissions, submit = [], vulkan.device.submit
    monkeypatch.setattr(vulkan.device, "submit", lambda work: submissions.append(submit(work)))
    vulkan.bind_trial(ops.Program(output), 1, named(vulkan, "Q4_0", "vector"))
    assert len(submissions) == 3  # with the two tables


def test_every_expert_counts_towards_the_memory_needed(package, vulkan, rng):
    expert = random_weights("Q4_0", 1024, 1024, rng)  # 0.5625 MiB
    stack = ops.ExpertMatmul(source(rng, 1024, rows=1), ops.Route(source(rng, 160, rows=1), 1), (expert,) * 160)
    vulkan.info = replace(vulkan.info, memory_bytes=50 << 20)
    with pytest.raises(BackendError, match="needs 90 MiB of GPU memory"):
        vulkan.bind(ops.Program(stack), 1)


def test_large_stacks_take_no_more_memory_than_was_counted(package, vulkan, rng, monkeypatch):
    """Each stack is a little over half a block."""
    monkeypatch.setattr(package.matrix, "_BLOCK_BYTES", 64 << 10)
    x, route = source(rng, 64), ops.Route(source(rng, 5), 1)
    first, second = (product(rng, x, route, "F16", 64, 64) for _ in range(2))
    constants = package.matrix.Constants(vulkan.device, ops.Program(ops.Add(first, second)))
    buffers = {part.region.buffer for op in (first, second) for part in constants.stack(op)[0].parts}
    assert sum(buffer.size for buffer in buffers) == 2 * 5 * 64 * 64 * 2


@pytest.mark.parametrize(("architecture", "barriers"), [("qwen3moe", 9), ("gpt-oss", 12)])
def test_barriers_of_a_layer_for_one_token(vulkan, tmp_path, architecture, barriers):
    """gpt-oss's experts take no more. Its extra three are its attention's bias and residual, and its router's bias."""
    two, three = (vulkan.bind(tiny_program(tmp_path, architecture, layers=layers), 1) for layers in (2, 3))
    run(two, [1]), run(three, [1])
    assert len(stages(three)) - len(stages(two)) == barriers


def test_a_prompt_is_sorted_and_tiled_in_one_recording(package, vulkan, rng, monkeypatch):
    monkeypatch.setattr(package.pacing, "SECONDS", 1e6)  # or a slow driver's step would be cut by time
    output = product(rng, source(rng, 64), ops.Route(source(rng, 4), 2), "Q4_0", 64, 64)
    engine = vulkan.bind(ops.Program(output), 256)
    first = run(engine, [256])
    shaders = {command.kernel.shader.removesuffix("_coopmat") for stage in stages(engine) for command in stage.commands}
    assert shaders == {"embed", "route", "sort", "halve", "matmul_routed"}
    assert [len(step.submissions.recordings) for step in engine.steps.values()] == [1]
    np.testing.assert_array_equal(run(engine, [256]), first)


def test_spans_with_and_without_outputs(vulkan, tmp_path):
    program = tiny_program(tmp_path, "qwen3moe")

    def story(engine):
        a, b = engine.new_state(), engine.new_state()
        yield engine.step([Span(a, 0, range(12), 0)])
        yield engine.step([Span(b, 0, range(50, 59), 2), Span(a, 12, [7, 8, 9], 1)])

    actual, expected = (np.concatenate(list(story(b.bind(program, 32)))) for b in (vulkan, ReferenceBackend()))
    assert error(actual, expected) <= ERROR
