"""Threads: how many there are, and that their number and timing never show in a result."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

import minillm
from minillm import program as ops
from minillm.backends.cpu import quotas
from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.cpu.native.stages import ASLEEP, MEMBER_BYTES
from minillm.backends.cpu.state import PAGE
from minillm.backends.reference import ReferenceBackend
from minillm.backends.spans import Span
from minillm.errors import InputError
from minillm.quant.random import random_weights
from tests.models import tiny_model
from tests.talk import runtime_of


def run(backend, program, length, batch):
    engine = backend.bind(program, length)
    state, tokens = engine.new_state(), [index * 7 % 50 for index in range(length)]
    pieces = [(at, tokens[at : at + batch]) for at in range(0, length, batch)]
    return np.concatenate([engine.step([Span(state, at, piece, len(piece))]) for at, piece in pieces])


def source(width, seed):
    return ops.Embed(random_weights("F32", 50, width, np.random.default_rng(seed)))


@pytest.mark.parametrize("window", [0, 5, PAGE + 40])
def test_attention_over_many_pages_is_right_and_has_the_same_bits(window):
    cache = ops.KVCache(source(48, 1), source(48, 2), 24)
    program, length = ops.Program(ops.Attention(source(240, 3), cache, 40, window)), 3 * PAGE + 9
    whole = run(CpuBackend(1), program, length, 500)
    # Each of a page's weights is rounded by up to half a step, and multiplies a value of up to 0.25 and random sign.
    rounding = PAGE**0.5 * CpuBackend.attention_rounding * 0.25
    np.testing.assert_allclose(whole, run(ReferenceBackend(), program, length, 500), atol=rounding)
    for threads, batch in [(2, 1), (3, 13), (9, 31), (2, PAGE)]:
        assert np.array_equal(run(CpuBackend(threads), program, length, batch), whole)


def test_a_short_wide_matrix_is_split_along_k_with_the_same_bits():
    program = ops.Program(ops.Matmul(source(2304, 1), random_weights("Q4_K", 16, 2304, np.random.default_rng(0))))
    engine = CpuBackend(2).bind_trial(program, 9)
    result = engine.step([Span(engine.new_state(), 0, [index * 7 % 50 for index in range(9)], 9)])
    first, second, third, fourth = engine.partials()
    assert np.array_equal(first + second + third + fourth, result)
    assert np.array_equal(run(CpuBackend(5), program, 9, 1), result)


def test_two_attentions_that_could_share_a_stage_do_not_mix():
    cache = ops.KVCache(source(32, 1), source(32, 2), 32)
    first, second = (ops.Attention(source(32, seed), cache, 20) for seed in (3, 4))
    program = ops.Program(ops.Add(first, second))
    results = CpuBackend(2).bind(program, 900).plan.results
    assert results[first].written != results[second].written  # in one stage they would mix, but only in a race
    assert np.array_equal(run(CpuBackend(2), program, 900, 1), run(CpuBackend(1), program, 900, 300))


def asleep(backend):
    return vars(backend.team)["_members"].view(np.int64)[ASLEEP // 8 :: MEMBER_BYTES // 8][1:].all()


def test_closing_a_model_ends_its_threads_and_unmaps_its_file(tmp_path):
    before, path = set(threading.enumerate()), tiny_model(tmp_path)
    with minillm.load(path, backend="cpu", threads=3) as model:
        session = model.session()
        session.eval([1, 2])
        workers, mapping = (
            set(threading.enumerate()) - before,
            weakref.ref(runtime_of(model).file.gguf.tensors["token_embd.weight"].mapping),
        )
    gc.collect()
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
    assert mapping() is None


def test_idle_workers_sleep_and_end_with_their_backend():
    before = set(threading.enumerate())
    backend = CpuBackend(3)
    run(backend, ops.Program(source(64, 0)), 100, 50)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 2
    deadline = time.monotonic() + 60
    while not asleep(backend):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    vars(backend.team)["_working"][0] = 1  # so that no worker that wakes sleeps again
    vars(backend.team)["_enter"](0, 0, 0)
    assert not asleep(backend)
    del backend
    gc.collect()
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 100000"}, [0, 4]),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, [3]),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sorted(quotas.cpu_quotas(tmp_path, tmp_path / "membership")) == expected


def test_less_than_a_core_still_gets_a_thread(monkeypatch):
    monkeypatch.setattr(quotas, "cpu_quotas", lambda: [0])
    assert CpuBackend().threads == 1


def test_absurd_thread_counts_are_refused():
    with pytest.raises(InputError, match="threads must be from 1 to"):
        CpuBackend(10**6)


def test_work_that_no_cache_needs_skips_the_rows_before_the_first_output():
    x = source(32, 1)
    mixed = ops.Attention(ops.Affine(x, 2), ops.KVCache(x, x, 16), 1)
    program = ops.Program(ops.Matmul(mixed, random_weights("Q8_0", 40, 32, np.random.default_rng(0))))
    engine, tokens = CpuBackend(2).bind_trial(program, 30), [index * 7 % 50 for index in range(30)]
    spans = [Span(engine.new_state(), 0, tokens, outputs) for outputs in (0, 3, 1)]
    assert np.array_equal(engine.step(spans), run(CpuBackend(2), program, 30, 30)[[27, 28, 29, 29]])
    written = np.isfinite(engine.plan.results[mixed].floats(1)[:90, 0])
    assert written.tolist() == [False] * 57 + [True] * 33
