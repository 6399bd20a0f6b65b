"""One worker and one pool of slots serve every caller."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minillm
from minillm.runtime.prompt import Chunk
from tests.models import tiny_model
from tests.talk import LETTERS, engine_of, record_steps, runtime_of

OPTIONS = {"max_tokens": 30, "seed": 3, "logit_bias": LETTERS, "logprobs": 0, "speculate": False}
A, B = list(range(300, 360)), list(range(400, 460))


@pytest.fixture
def model(tmp_path):
    with minillm.load(tiny_model(tmp_path), backend="cpu", threads=1) as loaded:
        yield loaded


def finish(generation):
    list(generation)
    return generation


def test_threads_share_steps_and_keep_their_texts(model, monkeypatch):
    monkeypatch.setattr("minillm.runtime.worker._RETURN_SECONDS", 30)  # so that a busy machine changes nothing
    prompts, together = [[1, 300 + index] for index in range(4)], threading.Barrier(4)
    alone = [finish(model.generate(prompt, **OPTIONS)).logprobs for prompt in prompts]
    steps, step = record_steps(model), engine_of(model).step

    def first_step_waits_for_all(spans, keep):
        while len(steps) == 0 and len(vars(runtime_of(model).worker)["_calls"]) < 3:  # the first is not listed
            threading.Event().wait(0.001)
        return step(spans, keep)

    def answer(prompt):
        together.wait()
        return finish(model.generate(prompt, **OPTIONS)).logprobs

    step, engine_of(model).step = engine_of(model).step, first_step_waits_for_all
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == alone
    assert len(steps) <= 31


def test_a_generation_computes_only_as_it_is_read_and_on_its_readers_thread(model):
    threads, step = [], engine_of(model).step
    engine_of(model).step = lambda spans, keep: threads.append(threading.current_thread()) or step(spans, keep)
    unread, idle = model.generate(A, **OPTIONS), model.generate(B, **OPTIONS)
    next(idle)
    finish(model.generate([1, 300], **OPTIONS))
    assert (len(unread.tokens), len(idle.tokens)) == (0, 1)
    assert threads == [threading.current_thread()] * 31


def test_ctrl_c_in_a_shared_step_spares_another_threads_answer(model):
    expected = finish(model.generate(B, **OPTIONS)).logprobs
    mine, theirs = model.generate(A, **OPTIONS), model.generate(B, **OPTIONS)
    next(theirs)
    step = engine_of(model).step

    def interrupted(spans, keep):
        step(spans, keep)
        raise KeyboardInterrupt

    engine_of(model).step = interrupted
    with pytest.raises(KeyboardInterrupt):
        runtime_of(model).scheduler.step([runtime_of(mine), runtime_of(theirs)])
    with pytest.raises(KeyboardInterrupt):
        next(mine)
    engine_of(model).step = step
    assert (mine.finish_reason, finish(theirs).logprobs) == ("cancelled", expected)


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_b_a_reuses_a(tmp_path, family):
    with minillm.load(tiny_model(tmp_path, family), backend="cpu") as model:
        first, _, again = (finish(model.generate(prompt, **OPTIONS)) for prompt in (A, B, A))
    assert (again.cached_tokens, again.logprobs) == (len(A) - 1, first.logprobs)


def test_idle_slots_take_no_more_than_one_full_context(tmp_path, monkeypatch):
    monkeypatch.setattr("minillm.runtime.slots._LEAST_BYTES", 0)
    with minillm.load(tiny_model(tmp_path), backend="cpu", context=200) as model:
        kept = []
        for prompt in (A, B, A[::-1], 3 * B[::-1]):
            finish(model.generate(prompt, **OPTIONS | {"max_tokens": 1}))
            kept.append(len(runtime_of(model).scheduler.slots.sequences))
    assert kept == [1, 2, 3, 1]


@pytest.mark.parametrize("causal", [True, False])
def test_prefixes_are_compared_by_content(model, causal):
    def ask(key, prompt=A):
        generation, positions = model.generate(prompt, **OPTIONS), np.full(20, key)
        runtime_of(generation).chunks = (Chunk(10, 30, key, {"position": positions}, causal),)
        return finish(generation)

    runtime_of(model).scheduler.batch, steps = 7, record_steps(model)
    first, other, same = ask(10), ask(200), ask(10)
    assert [each.cached_tokens for each in (first, other, same)] == [0, 10, len(A) - 1]
    assert first.logprobs == same.logprobs != other.logprobs
    assert ([len(span.tokens) for (span,) in steps if span.inputs][:3]) == ([7, 7, 6] if causal else [20, 20])
    assert ask(10, A[:20] + B).cached_tokens == (20 if causal else 10)
