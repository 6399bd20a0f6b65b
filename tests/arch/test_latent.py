"""Latent attention: its cache, both layouts of its files, and shapes that no published model has."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minillm import program as ops
from minillm.arch import read_spec
from minillm.backends import bind, open_backend
from minillm.backends.cpu.state import PAGE
from minillm.backends.harness import given
from minillm.backends.spans import Span
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.standin import latent
from tests.arch.cases import CONTEXT, TOKENS, case_model, program_of, run, worst_error
from tests.models import tiny_model


def logits(path, backend="reference"):
    return run(bind(program_of(path), CONTEXT, backend, threads=1)[1], 21, TOKENS[:21])


def test_the_cache_holds_one_latent_and_one_key_whatever_the_heads(tmp_path):
    program = program_of(tiny_model(tmp_path, "deepseek2", layers=1, heads=20, **latent(512, 32, 32, 64, 32)))
    state = bind(program, PAGE, "cpu", threads=1)[1].new_state()
    assert sum(op.position_bytes for op in program.ops) == 2 * (512 + 64)
    assert sum(state.layout.page_bytes) == PAGE * (2 * (512 + 64) + 2 * 4)  # and a step for each


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("size", [2, 1024])
def test_integer_sums_cannot_overflow(size, cache_type):
    """Equal queries, keys and values make every product as large as it can be."""
    x = given(np.array([[1], [-1]]) * np.ones(size))
    attention = ops.LatentAttention(x, ops.KVCache(x, x, size, cache_type, True), 15 / size, latent_queries=x)
    engine = open_backend("cpu", threads=1).bind(ops.Program(attention), 300)
    np.testing.assert_allclose(engine.step([Span(engine.new_state(), 0, [1] + [0] * 299, 299)]), 1, rtol=1e-3)


@pytest.mark.parametrize(("type_name", "tolerance"), [("F32", 1e-5), ("Q4_0", 2e-3)])
def test_an_older_file_gives_the_logits_of_a_newer_one(tmp_path_factory, type_name, tolerance):
    every_expert = {"type_name": type_name, "expert_used_count": 6}  # so that no near tie can tip
    older, halves = case_model(tmp_path_factory.mktemp("older"), "deepseek2-lite-old", **every_expert), {}
    for name, tensor in read_gguf(older).tensors.items():
        if "attn_kv_b" in name:
            keys, values = np.split(tensor.weights().to_floats().reshape(4, 64, 64), 2, axis=1)
            halves |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    newer = case_model(tmp_path_factory.mktemp("newer"), "deepseek2-lite", tensors=halves, **every_expert)
    assert len(halves) == 6 and worst_error(logits(older), logits(newer)) < tolerance


def test_a_file_that_names_no_gating_has_a_sigmoid_if_it_has_a_bias(tmp_path_factory):
    named, silent = (
        tiny_model(tmp_path_factory.mktemp("model"), "deepseek2", after={"expert_gating_func": each})
        for each in (2, None)
    )
    assert_array_equal(logits(silent), logits(named))


@pytest.mark.parametrize(
    ("backend", "heads", "sizes"),
    [
        ("cpu", 1, (1, 0, 1, 2, 1)),
        ("cpu", 7, (75, 9, 13, 34, 21)),
        ("cpu", 128, (33, 5, 3, 6, 2)),
        pytest.param("vulkan", 128, (33, 5, 3, 6, 2), marks=pytest.mark.exhaustive),
    ],
)
def test_odd_shapes_match_the_reference(tmp_path, request, backend, heads, sizes):
    path = tiny_model(tmp_path, "deepseek2", layers=2, width=131, heads=heads, expert_used_count=6, **latent(*sizes))
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend("cpu", threads=2)
    engine = opened.bind_trial(program_of(path), CONTEXT)
    assert worst_error(run(engine, 10, TOKENS[:21]), logits(path)) < 0.01
    engine.close()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention.head_count": 129}, "head_count is 129"),
        ({"attention.kv_lora_rank": 1025}, "kv_lora_rank is 1025"),
        ({"rope.dimension_count": 48}, "dimension_count is 48"),
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"expert_gating_func": 3}, "expert_gating_func is 3"),
        ({"expert_group_count": 2, "expert_group_used_count": 3}, "expert_group_used_count is 3"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        read_spec(read_gguf(tiny_model(tmp_path, "deepseek2", after=keys)))


@pytest.mark.parametrize(("groups", "used"), [(4, 2), (6, 3), (3, 1)])
def test_groups_must_be_even_and_hold_enough_experts(tmp_path, groups, used):
    keys = {"expert_group_count": groups, "expert_group_used_count": used, "expert_used_count": 3}
    with pytest.raises(ModelError, match="disagree at Route"):
        program_of(tiny_model(tmp_path, "deepseek2", after=keys))
