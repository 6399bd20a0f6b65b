"""What is particular to mixtures of experts. Their logits and bits are tested with the other families'."""

import re
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

import minillm
from minillm import program as ops
from minillm.backends import bind, open_backend
from minillm.backends.cpu import quotas
from minillm.backends.harness import Samples, given
from minillm.errors import BackendError, ModelError
from minillm.files.gguf import read_gguf
from minillm.measure import benchmark
from minillm.quant.random import random_weights
from tests.arch.cases import CONTEXT, TOKENS, case_model, program_of, run
from tests.models import tiny_model


def test_old_mixtral_files_with_a_tensor_for_each_expert(tmp_path):
    stacked = case_model(tmp_path, "llama-mixtral")
    stacks = {name: tensor for name, tensor in read_gguf(stacked).tensors.items() if "_exps" in name}
    apart = {
        name.replace("_exps", f".{index}"): values
        for name, tensor in stacks.items()
        for index, values in enumerate(np.split(tensor.weights().to_floats(), 8))
    }
    (tmp_path / "old").mkdir()
    old = case_model(tmp_path / "old", "llama-mixtral", tensors=dict.fromkeys(stacks) | apart)
    expected, actual = (run(bind(program_of(path), CONTEXT, "cpu")[1], 70) for path in (stacked, old))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("backend", ["reference", "cpu", "vulkan"])
@pytest.mark.parametrize("family", ["qwen3moe", "lfm2moe"])
def test_a_router_that_gives_nan_gives_nan_logits(tmp_path, request, backend, family):
    path = tiny_model(tmp_path, family, tensors={"blk.1.ffn_gate_inp.weight": np.full((6, 64), np.nan)})
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend(backend, threads=2)
    for batch in (1, 9):
        assert np.isnan(run(opened.bind(program_of(path), CONTEXT), batch, TOKENS[:9])).all()


def test_ties_go_to_the_lower_number():
    logits = np.array([[1, 5, 5, 0, 5, 5, 0, 0, 5, 5], [0] * 10, [-0.0, 0, -1, 0, -0.0, 9, 0, 0, 0, 9]])
    routes = run(bind(ops.Program(ops.Route(given(logits), 3)), 3, "cpu")[1], 3, [0, 1, 2])
    assert routes[:, :3].tolist() == [[1, 2, 4], [0, 1, 2], [0, 5, 9]]


def test_shapes_are_checked_before_a_kernel_sees_them():
    samples = Samples()
    route, experts = ops.Route(samples.rows(3), 2), tuple(random_weights("Q8_0", 8, 32, samples.rng) for _ in range(3))
    assert ops.ExpertMatmul(samples.rows(64), route, experts).width == 16
    for wrong in [
        lambda: ops.Route(samples.rows(3), 4),
        lambda: ops.Route(samples.rows(3), 0),
        lambda: ops.Route(samples.rows(ops.MAX_EXPERTS + 1), 1),
        lambda: ops.Route(samples.rows(3), 1, bias=samples.floats(4)),
        lambda: ops.ExpertMatmul(samples.rows(32), route, experts[:2]),
        lambda: ops.ExpertMatmul(samples.rows(96), route, experts),
        lambda: ops.ExpertMatmul(samples.rows(32), route, (*experts[:2], random_weights("Q4_0", 8, 32, samples.rng))),
        lambda: ops.ExpertMatmul(samples.rows(32), route, experts, biases=samples.floats(2, 8)),
        lambda: ops.Combine(samples.rows(15), route),
    ]:
        with pytest.raises(ModelError, match="shapes disagree"):
            wrong()


def test_a_token_is_charged_for_its_own_experts_only(tmp_path):
    def read(**keys):
        return benchmark.bytes_a_token(program_of(tiny_model(tmp_path, "qwen3moe", **keys)), benchmark.Test(0, 1, 0))

    assert read(expert_used_count=3) - read(expert_used_count=2) == 2 * 3 * 64 * 96 * 4  # layers, matrices, k, m, bytes


@pytest.mark.parametrize(("swap", "room"), [(Mock(free=10 << 20), 0.02), (RuntimeError("no counters"), 0.01)])
def test_a_model_that_does_not_fit_is_refused_with_both_sizes(tmp_path, monkeypatch, swap, room):
    path = tiny_model(tmp_path, "qwen3moe", width=512, expert_count=32)
    monkeypatch.setattr(quotas, "memory_quotas", lambda: [10 << 20])
    monkeypatch.setattr(psutil, "swap_memory", Mock(side_effect=[swap]))
    with pytest.raises(BackendError, match=re.escape(f"need 0.04 GiB of memory, and {room} GiB are available")):
        minillm.load(path, backend="cpu")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/memory.max": "1000", "a/memory.stat": "anon 300\nfile 600", "a/b/memory.max": "max"}, [700]),
        ({"memory/a/b/memory.limit_in_bytes": "900", "memory/a/b/memory.stat": "cache 5\ntotal_rss 100"}, [800]),
    ],
)
def test_a_containers_memory_limit(tmp_path, files, expected):
    for name, text in (files | {"membership": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quotas.memory_quotas(tmp_path, tmp_path / "membership") == expected
