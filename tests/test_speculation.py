"""Guesses change the steps and nothing else."""

import json
import pickle

import numpy as np
import pytest

import minillm
from minillm.backends import open_backend
from minillm.runtime.sampling import Sampler
from minillm.runtime.speculation import controller, draft_model, prediction_head
from minillm.runtime.speculation.controller import LARGEST_STEP, Speculator, StepPrices
from minillm.runtime.speculation.drafter import Guess
from tests.arch.head_cases import GUESSED, READ, guessed_logits, with_head
from tests.commands.conftest import command  # noqa: F401
from tests.models import tiny_model
from tests.server.serving import serving
from tests.talk import LETTERS, engine_of, record_steps, runtime_of

FEW = dict.fromkeys(range(512), -100.0) | {263: 0, 264: 0}  # so that the text repeats, but not always
SETTINGS = [
    {"temperature": 0},
    {"repeat_penalty": 1.05},
    {"top_k": 0, "max_tokens": 77},
    {"grammar": "root ::= [a-c]{90}"},
]
PRICES = [0, *(1 + 0.2 * extra for extra in range(LARGEST_STEP))]


@pytest.fixture
def eager(monkeypatch):
    """Guesses cost nothing, so that many are made, many are wrong, and no timing matters."""
    monkeypatch.setattr(StepPrices, "__getitem__", lambda self, tokens: 1e3 + tokens)


def finish(generation):
    list(generation)
    return generation


def both_ways(model, prompt="ab", **options):
    options = {"max_tokens": 150, "seed": 5, "logprobs": 0} | options
    plain, fast = (finish(model.generate(prompt, speculate=flag, **options)) for flag in (False, True))
    assert (fast.text, fast.logprobs, fast.finish_reason) == (plain.text, plain.logprobs, plain.finish_reason)
    return runtime_of(fast)


def twin(folder, *arguments, **keys):
    (folder := folder / "draft").mkdir()
    return tiny_model(folder, *arguments, **keys)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen35", "lfm2", "nemotron_h"])
def test_lookup(tmp_path, eager, family):
    with minillm.load(tiny_model(tmp_path, family), backend="cpu") as model:
        requests = [both_ways(model, logit_bias=FEW, **each) for each in SETTINGS]
    assert all(each.accepted for each in requests) and any(each.accepted < each.guessed for each in requests)


@pytest.mark.parametrize(("family", "draft"), [("llama", "llama"), ("qwen35", "lfm2"), ("gemma2", "qwen35")])
def test_a_draft_that_is_often_wrong(tmp_path, eager, monkeypatch, family, draft):
    monkeypatch.setattr(controller, "_SURE_COPY", 2)
    with minillm.load(tiny_model(tmp_path, family), backend="cpu", draft=twin(tmp_path, draft, seed=1)) as model:
        requests = [both_ways(model, logit_bias=FEW, **each) for each in SETTINGS]
    assert 0 < sum(each.accepted for each in requests) < sum(each.guessed for each in requests)


@pytest.mark.parametrize("family", ["llama", "qwen35"])
def test_a_model_that_drafts_for_itself_is_always_right_when_greedy(tmp_path, eager, monkeypatch, family):
    monkeypatch.setattr(controller, "_SURE_COPY", 2)
    path = tiny_model(tmp_path, family)
    with pickle.loads(pickle.dumps(minillm.load(path, backend="cpu", draft=path))) as model:
        request = both_ways(model, temperature=0, logit_bias=LETTERS, repeat_penalty=1.3)
    assert request.accepted == request.guessed > 120


def test_a_draft_follows_a_text_longer_than_its_own_context(tmp_path, eager, monkeypatch):
    monkeypatch.setattr("minillm.runtime.speculation.drafter._COMMON_TOKENS", 300)
    monkeypatch.setattr(draft_model, "_OPENING", 4)
    monkeypatch.setattr(controller, "_SURE_COPY", 2)
    with minillm.load(tiny_model(tmp_path), backend="cpu", draft=twin(tmp_path, context=64)) as model:
        steps = record_steps(model)
        both_ways(model, list(range(300, 400)), logit_bias=FEW)
    assert any(len(span.tokens) > 1 and span.start > 230 for (span,) in steps)


def test_a_draft_with_another_vocabulary_is_refused_by_name(tmp_path):
    path = tiny_model(tmp_path)
    with pytest.raises(minillm.ModelError, match=r"draft .*qwen3-F32.gguf has another vocabulary"):
        minillm.load(path, draft=tiny_model(tmp_path, "qwen3", vocabulary=900))
    with pytest.raises(minillm.ModelError, match=r"draft .*bert-F32.gguf is for embedding"):
        minillm.load(path, draft=tiny_model(tmp_path, "bert"))


@pytest.mark.parametrize("name", ["qwen35", "qwen35-sibling", "gemma4"])
def test_a_prediction_head_drafts_unasked_and_changes_nothing(tmp_path, eager, monkeypatch, name):
    monkeypatch.setattr(controller, "_SURE_COPY", 2)
    monkeypatch.setattr(controller.PromptLookup, "guesses", lambda *_: iter(()))
    prompt, options = list(range(200, 500)), {"logit_bias": FEW, "max_tokens": 40, "seed": 5, "logprobs": 1}
    with minillm.load(twin(tmp_path, name.partition("-")[0]), backend="cpu") as model:
        expected = [each.logprobs for each in model.generate_batch([prompt, "ab"], **options)]
    with minillm.load(with_head(tmp_path, name)[0], backend="cpu") as model:
        with monkeypatch.context() as patch:  # its weights are not even packed
            patch.setattr(runtime_of(model).backend, "bind", None)
            finish(model.generate("ab", speculate=False, max_tokens=3))
        assert [each.logprobs for each in model.generate_batch([prompt, "ab"], **options)] == expected
        request = both_ways(model, prompt, **options)
    assert 0 < request.accepted < request.guessed


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_a_head_is_given_the_rows_and_tokens_that_llama_cpp_gives_it(tmp_path, eager, monkeypatch, name):
    """The model is made to write the recorded tokens, and some guesses on the way there are made wrong."""
    paths, text, seen = with_head(tmp_path, name), READ + GUESSED * 3, []
    expected = guessed_logits(open_backend("cpu"), *paths)

    def guess(_, row, history, ahead):
        seen.extend([row] * (len(history) - ahead == len(READ) + 1))
        return 0 if len(history) in (37, len(READ)) else text[len(history)], 1

    monkeypatch.setattr(prediction_head, "_PROMPT_SHARE", 1)
    monkeypatch.setattr(controller, "_SURE_COPY", 2)
    monkeypatch.setattr("minillm.backends.cpu.engine._BATCHES", (32,))
    monkeypatch.setattr(Sampler, "sample", lambda _, row, history: text[len(history)])
    monkeypatch.setattr(Sampler, "guess", guess)
    with minillm.load(paths[0], backend="cpu") as model:
        finish(model.generate(READ[:34], max_tokens=14))
    assert np.array_equal(seen[:4], expected)


def test_a_head_that_does_not_fit_is_passed_over_unless_it_is_named(tmp_path, eager):
    path, head = with_head(tmp_path, "gemma4")
    wider = twin(tmp_path, "gemma4", width=128)
    with pytest.raises(minillm.ModelError, match=r"head .*mtp-gemma4.gguf does not fit the model: tensor 'nextn.pre"):
        minillm.load(wider, draft=head)
    moved = head.rename(wider.with_name(head.name))
    wider.with_name("mtp-gemma4-F32.gguf").write_text("damaged")
    with minillm.load(wider, backend="cpu") as model:
        assert both_ways(model, max_tokens=5) and not runtime_of(model).scheduler.speculator.model
    with minillm.load(path, backend="cpu", draft=moved) as model:
        assert both_ways(model, max_tokens=5).guessed


@pytest.mark.parametrize("family", ["qwen35", "lfm2", "granitehybrid"])
def test_recurrent_layers_compute_nothing_again_after_a_wrong_guess(tmp_path, eager, monkeypatch, family):
    options = {"max_tokens": 80, "seed": 5, "logit_bias": FEW, "logprobs": 0}
    monkeypatch.setattr("minillm.backends.cpu.state.CpuState.restore", None)
    with minillm.load(path := tiny_model(tmp_path, family), backend="cpu") as model:
        plain = model.generate_batch([[1], [2]], speculate=False, **options)
    with minillm.load(path, backend="cpu") as model:
        steps, engine_of(model).most_guesses = record_steps(model), 5
        fast = model.generate_batch([[1], [2]], **options)
    assert [each.logprobs for each in fast] == [each.logprobs for each in plain]
    assert all(len(span.tokens) == 1 + span.guesses for spans in steps for span in spans)
    assert max(sum(span.guesses for span in spans) for spans in steps) == 5
    assert all(0 < runtime_of(each).accepted < runtime_of(each).guessed for each in fast)


def test_the_commands_take_a_draft(tmp_path, command):  # noqa: F811
    path, flags = tiny_model(tmp_path), ("--backend", "cpu", "-n", 20)
    plain, drafted = (command("run", path, "-p", "a", "-s", 1, *flags, *more).out for more in ((), ("-md", path)))
    assert plain == drafted
    table = command("bench", path, "-md", path, "-r", 1, *flags).out
    assert "prose tg20" in table and "code tg20" in table and "accepted" in table
    options = {"seed": 1, "max_tokens": 20, "logit_bias": LETTERS}
    with serving(path, "-md", path) as server:
        _, answer = server.ask({"prompt": "a"} | options, "/v1/completions")
    with minillm.load(path, backend="cpu") as model:
        assert json.loads(answer)["choices"][0]["text"] == finish(model.generate("a", **options)).text


@pytest.mark.parametrize(("owner", "copies"), [(1, True), (2, False)])
def test_lookup_finds_an_earlier_answer_of_the_same_owner_alone(tmp_path, eager, owner, copies):
    options = {"max_tokens": 40, "seed": 1, "temperature": 100, "top_k": 200, "top_p": 1, "logit_bias": LETTERS}
    with minillm.load(tiny_model(tmp_path), backend="cpu") as model:
        first, again = (model.generate([1, 300], **options) for _ in range(2))
        runtime_of(first).owner, runtime_of(again).owner = 1, owner
        assert finish(first).tokens == finish(again).tokens
    assert runtime_of(first).accepted < 3 and (runtime_of(again).accepted > 30) == copies


def test_requests_that_share_a_step_still_guess(tmp_path, eager):
    options = {"max_tokens": 60, "seed": 5, "logit_bias": FEW, "logprobs": 0}
    with minillm.load(tiny_model(tmp_path), backend="cpu") as model:
        plain = model.generate_batch(["ab", "ba"], speculate=False, **options)
        steps = record_steps(model)
        assert [each.logprobs for each in model.generate_batch(["ab", "ba"], **options)] == [x.logprobs for x in plain]
    assert any(len(spans) == 2 and min(len(span.tokens) for span in spans) > 1 for spans in steps[1:])


class Replay:
    """Stands for a request, with an answer that is known beforehand."""

    def __init__(self, prompt, answer):
        self.history, self.prompt_tokens, self.related, self._answer = list(prompt), len(prompt), [], answer

    def run(self, speculator, size=1, clock=None):
        """The time, in one-token steps, that the answer takes."""
        clock, answer, done = clock or [0], self._answer, 0
        while done < len(answer):
            draft = speculator.draft(self, None, size, len(answer) - done - 1)
            right = next((at for at, token in enumerate(draft) if token != answer[done + at]), len(draft))
            self.history += answer[done : (done := done + right + 1)]
            clock[0] += PRICES[size + len(draft)]
            speculator.learn(size, len(draft), right, PRICES[size + len(draft)])
        return clock[0]


def test_lookup_drafts_far_in_a_copy_and_gives_up_on_noise():
    rng = np.random.default_rng(0)
    passage = rng.integers(0, 1000, 400).tolist()
    assert Replay(passage, [*passage[:200], 7, *passage[201:]]).run(Speculator(PRICES)) < 400 / 3
    assert Replay([], rng.integers(0, 8, 1000).tolist()).run(Speculator(PRICES)) < 1000 * 1.02


@pytest.mark.parametrize(("right", "least"), [(0.0, 0.97), (0.3, 0.97), (0.9, 1.8)])
def test_a_draft_is_used_only_as_far_as_it_pays(monkeypatch, right, least):
    rng, clock = np.random.default_rng(0), [0.0]
    answer = rng.integers(1, 50_000, 1000).tolist()
    monkeypatch.setattr(controller.time, "perf_counter", lambda: clock[0])

    class Overconfident:
        def guesses(self, request, _):
            for token in answer[len(request.history) :]:
                clock[0] += 0.1
                yield Guess(token * (rng.random() < right), 0.9)

    assert len(answer) / Replay([], answer).run(Speculator(PRICES, Overconfident()), clock=clock) >= least
