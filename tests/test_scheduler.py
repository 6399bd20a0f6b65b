import random
from dataclasses import replace

import numpy as np
import pytest

import minillm
from tests.models import tiny_model
from tests.talk import LETTERS, record_steps, runtime_of, user

OPTIONS = {"max_tokens": 8, "seed": 3, "logit_bias": LETTERS, "logprobs": 0}

# As Qwen's templates do, this opens the reasoning in the prompt and leaves it out of earlier answers.
REWRITING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
)


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35", "lfm2"])
def path(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), request.param)


def finish(generation):
    list(generation)
    return generation


def afresh(model, prompt):
    """The log-probabilities, which show any bit of the logits that moved, with nothing to reuse."""
    runtime_of(model).scheduler.slots.clear()
    return finish(model.generate(prompt, **OPTIONS, speculate=False)).logprobs


def test_a_continued_sequence_computes_only_what_is_new(path):
    with minillm.load(path, backend="cpu") as model:
        prompt = list(range(300, 330))
        prompt += [*finish(model.generate(prompt, **OPTIONS)).tokens, 400, 401]
        second = finish(model.generate(prompt, **OPTIONS))
        assert second.cached_tokens == len(prompt) - 3
        retry = finish(model.generate(prompt, **OPTIONS))
        assert retry.cached_tokens == len(prompt) - 1
        assert second.logprobs == retry.logprobs == afresh(model, prompt)


def test_earlier_turns_are_not_recomputed_when_the_template_rewrites_the_answer(path):
    with minillm.load(path, backend="cpu", chat_template=REWRITING) as model:
        messages, steps, known = [], record_steps(model), 0
        for turn in range(5):
            messages += user(f"question {turn}")
            steps.clear()
            generation = finish(model.chat(messages, **OPTIONS))
            assert steps[0][0].start == generation.cached_tokens >= known
            prompt = runtime_of(model).template.encode(messages)
            known = max(at + 1 for at, token in enumerate(prompt) if token in model.tokenizer.end_ids)
            messages.append({"role": "assistant", "content": "answer"})
        assert generation.logprobs == afresh(model, prompt)


def test_any_mix_of_shared_prefixes_gives_the_fresh_result(path):
    rng, prompts, running, results = random.Random(0), [[1, 300]], [], []
    with minillm.load(path, backend="cpu") as model:
        scheduler = runtime_of(model).scheduler
        scheduler.slots.capacity, scheduler.batch = 3, 9
        for _ in range(200):
            if len(running) < 3 and rng.random() < 0.4:
                stem = rng.choice(prompts[-6:])
                prompt = stem[: rng.choice([len(stem), rng.randint(1, len(stem))])][:60]
                prompt += rng.choices([260, 300, 301], k=rng.randint(0, 12))  # 260 ends a message
                running.append(model.generate(prompt, **OPTIONS))
                results.append((prompt, running[-1]))
            scheduler.step(list(map(runtime_of, running)))
            if running and rng.random() < 0.05:
                rng.choice(running).close()
            prompts += [list(runtime_of(generation).history) for generation in running]
            running = [generation for generation in running if not generation.finish_reason]
            assert len(scheduler.slots.sequences) <= 3
        assert sum(generation.cached_tokens > 2 for _, generation in results) > 10
        for prompt, generation in results:
            assert generation.logprobs == afresh(model, prompt)[: len(generation.logprobs)]


def test_conversations_with_one_system_prompt_keep_their_own_caches(path):
    with minillm.load(path, backend="cpu") as model:
        runtime_of(model).scheduler.slots.capacity = 2
        chats = [[{"role": "system", "content": "be kind " * 20}, *user(name)] for name in ("ada", "bob")]
        firsts = [finish(model.chat(chat, **OPTIONS)) for chat in chats]
        assert firsts[1].cached_tokens > 60
        for chat, first in zip(chats, firsts, strict=True):
            later = finish(model.chat([*chat, {"role": "assistant", "content": "?"}, *user("and")], **OPTIONS))
            assert later.cached_tokens >= first.prompt_tokens - 1


def test_a_generation_closed_during_a_step_spares_the_others(tmp_path, monkeypatch):
    with minillm.load(tiny_model(tmp_path), backend="cpu") as model:
        first, second = (model.generate([1, 300, 301], **OPTIONS) for _ in range(2))
        next(first)
        monkeypatch.setattr("minillm.runtime.slots._snapshot_marks", lambda _: first.close() or [2])
        runtime_of(model).scheduler.step([runtime_of(first), runtime_of(second)])
        assert finish(second).logprobs == afresh(model, [1, 300, 301])


def test_a_dropped_generation_frees_its_session(tmp_path):
    with minillm.load(tiny_model(tmp_path), backend="cpu") as model:
        runtime_of(model).scheduler.slots.capacity = 1
        for letter in "abcde":
            next(model.generate(letter * 30, logit_bias=LETTERS))
        assert len(runtime_of(model).scheduler.slots.sequences) == 1


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_a_prompt_is_scored_a_few_rows_at_a_time_whatever_is_cached(path, monkeypatch, max_tokens):
    monkeypatch.setattr("minillm.runtime.scheduler._MOST_LOGITS", 512 * 7)
    prompt = random.Random(0).choices(range(260, 400), k=30)
    with minillm.load(path, backend="cpu", context=30 + max_tokens + 1) as model:
        runtime, options = runtime_of(model), OPTIONS | {"max_tokens": max_tokens, "logprobs": 2}
        logits = model.session().eval(prompt, all_logits=True).astype(np.float64)
        plain, steps = finish(model.generate(prompt, **options)), record_steps(model)
        settings = replace(runtime.defaults.updated(options), prompt_logprobs=True)
        *requests, lone = (runtime.request(prompt[:length], settings) for length in (30, 30, 1))
        list(runtime.completed([*requests, lone], 3))
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for request in requests:
        assert (request.logprobs, request.finish_reason) == (plain.logprobs, "length")
        assert [score.token for score in request.prompt_logprobs] == prompt[1:]
        for score, row in zip(request.prompt_logprobs, expected, strict=False):
            assert score.logprob == pytest.approx(row[score.token], abs=1e-5)
            assert list(score.top) == np.argsort(-row)[:2].tolist()
    assert lone.prompt_logprobs == []
    assert max(sum(span.outputs for span in spans) for spans in steps) <= 7 + 2


@pytest.mark.parametrize("marker", ["<|im_start|>", "<|im_end|>"])
def test_a_stop_string_that_spells_a_control_token_stops(tmp_path, marker):
    with minillm.load(tiny_model(tmp_path), backend="cpu") as model:
        token = model.tokenizer.encode(marker, special=True)[-1]
        assert token in model.tokenizer.control_ids
        generation = finish(model.generate("a", stop=["never", marker], logit_bias={token: 100}, max_tokens=5))
        assert (generation.text, generation.tokens, generation.finish_reason) == ("", [token], "stop")
        assert runtime_of(generation).stop_string == marker
