"""A label's likelihood is what a session's logits say, however its tokens were shared out among steps."""

import numpy as np
import pytest

import minillm
from minillm.runtime import choice, prompt_store, scheduler
from minillm.runtime.chooser import Chooser
from tests.models import tiny_model
from tests.talk import record_steps, runtime_of, user

# Some share their first tokens, and one is the start of another.
LABELS = ["spam", "spammer", "spa day", "not spam", "not ham", "é", "<|im_end|>"]
INSTRUCTION = "Say which of these labels fits the text best. " * 2
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen35"])
def model(request, tmp_path_factory):
    with minillm.load(tiny_model(tmp_path_factory.mktemp("model"), request.param), backend="cpu", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def likelihood(model, ids, first):
    """Of the ids from `first` on."""
    logits = model.session().eval(ids[:-1], all_logits=True).astype(np.float64)
    logs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logs[np.arange(first - 1, len(ids) - 1), ids[first:]].sum()


def expected(model, messages, label):
    template = runtime_of(model).template
    whole = template.encode([*messages, {"role": "assistant", "content": label}], open_turn=False)
    end = max(at for at, token in enumerate(whole) if token in model.tokenizer.end_ids)
    return likelihood(model, whole[: end + 1], len(template.encode(messages)))


def chosen(model, conversations, labels=LABELS, parallel=8):
    runtime = runtime_of(model)
    choices = list(map(Chooser(runtime, labels).request, conversations))
    assert not any(each.error for each in runtime.completed(choices, parallel))
    return choices


def test_each_label_has_the_likelihood_of_its_tokens_and_the_end_of_the_turn(model):
    [found] = chosen(model, [user("Win a prize")])
    wanted = {label: expected(model, user("Win a prize"), label) for label in LABELS}
    assert found.likelihoods == pytest.approx(wanted, abs=1e-4)
    weights = np.exp(list(wanted.values()))
    assert list(found.probabilities) == LABELS
    assert list(found.probabilities.values()) == pytest.approx(weights / weights.sum(), rel=1e-3, abs=1e-30)
    assert found.best == max(wanted, key=wanted.get)


def test_the_prompt_is_computed_once_and_labels_share_steps(model):
    runtime_of(model).scheduler.slots.clear()
    steps = record_steps(model)
    [found] = chosen(model, [user(INSTRUCTION)], list("abcdefg"))
    spans = [span for step in steps for span in step]
    assert sum(len(span.tokens) for span in spans) == found.prompt_tokens + 7
    assert sum(span.outputs for span in spans) == 1 + 7
    assert len(steps[-1]) >= 6


def test_rows_share_steps_and_their_prefix_and_keep_their_bits(model, monkeypatch):
    conversations = [user(INSTRUCTION + text) for text in ("a", "bb", "ccc", "a", "dd d", "e", "f", "g", "h", "i")]
    runtime, alone = runtime_of(model), []
    for messages in conversations:
        runtime.scheduler.slots.clear()
        alone += chosen(model, [messages])
    runtime.scheduler.slots.clear()
    steps = record_steps(model)
    together = chosen(model, conversations, parallel=4)
    assert [each.likelihoods for each in together] == [each.likelihoods for each in alone]
    shared = len(model.tokenizer.encode(INSTRUCTION))
    assert all(each.cached_tokens >= shared for each in together[1:])
    assert max(map(len, steps)) >= 4

    monkeypatch.setattr(runtime.scheduler, "batch", 3)
    monkeypatch.setattr(scheduler, "_MOST_LOGITS", 2 * runtime.runner.vocabulary)
    steps.clear()
    assert [each.likelihoods for each in chosen(model, conversations[:2])] == [each.likelihoods for each in alone[:2]]
    assert max(sum(span.outputs for span in step) for step in steps) == 2


def test_a_long_prompt_is_not_copied(model, monkeypatch):
    [wanted] = chosen(model, [user(INSTRUCTION)])
    monkeypatch.setattr(choice, "_COPIED_BYTES", 0)
    steps = record_steps(model)
    assert chosen(model, [user(INSTRUCTION)])[0].likelihoods == wanted.likelihoods
    assert {*map(len, steps)} == {1}


def test_an_answer_after_a_choice_is_as_it_would_be_alone(model):
    def answer():
        generation = model.chat(user(INSTRUCTION), max_tokens=4, seed=1, logprobs=0)
        return list(generation), generation.logprobs

    runtime_of(model).scheduler.slots.clear()
    wanted = answer()
    chosen(model, [user(INSTRUCTION)])
    assert answer() == wanted


def test_another_thread_s_interrupt_loses_nothing(model, monkeypatch):
    [wanted], runtime = chosen(model, [user("Hello")]), runtime_of(model)
    monkeypatch.setattr(runtime.scheduler, "batch", 5)
    found, step, count = Chooser(runtime, LABELS).request(user("Hello")), runtime.runner.step, iter(range(1000))

    def interrupted(work, keep):
        logits = step(work, keep)
        if next(count) in (3, 7):
            raise KeyboardInterrupt
        return logits

    monkeypatch.setattr(runtime.runner, "step", interrupted)
    interrupts = 0
    while not found.finish_reason:
        try:
            runtime.scheduler.step([found])
        except KeyboardInterrupt:
            interrupts += 1
    assert interrupts == 2 and found.likelihoods == wanted.likelihoods


def test_labels_get_the_space_that_the_template_puts_before_an_answer(path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    with minillm.load(path, backend="cpu", threads=1, chat_template=template) as model:
        wanted = {label: expected(model, user("Hi"), label) for label in LABELS}
        assert chosen(model, [user("Hi")])[0].likelihoods == pytest.approx(wanted, abs=1e-4)


def test_labels_go_on_from_the_start_of_an_answer_and_may_merge_with_it(path):
    with minillm.load(path, backend="cpu", threads=1) as model:
        labels, started = ["a", "b", "9"], {"role": "assistant", "content": "It is "}
        [found] = chosen(model, [[*user("Hi"), started]], labels)
        wholes = np.array([expected(model, user("Hi"), "It is " + label) for label in labels])
        assert found.prompt_tokens < len(runtime_of(model).template.encode([*user("Hi"), started]))
        assert np.diff(list(found.likelihoods.values())) == pytest.approx(np.diff(wholes), abs=1e-4)


def test_reasoning_that_the_template_insists_on_is_closed_before_the_label(path):
    template = CHATML + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}{# </think> #}"
    with minillm.load(path, backend="cpu", threads=1, chat_template=template) as model:
        steps = record_steps(model)
        chosen(model, [user("Hi")], ["yes"])
        assert model.tokenizer.decode(steps[0][0].tokens).endswith("<think>\n\n</think>\n\nyes")


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_saved_prompt_gives_the_same_bits(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(prompt_store, "folder", lambda: tmp_path / "prompts")
    monkeypatch.delenv("MINILLM_PROMPTS_GIB", raising=False)
    path, question = tiny_model(tmp_path, architecture, context=1024), user("q 9 " * 200)
    found = []
    for saving in (False, True, True):
        with minillm.load(path, backend="cpu", threads=1, prompt_cache=saving) as model:
            found += chosen(model, [question])
    assert found[0].likelihoods == found[1].likelihoods == found[2].likelihoods and found[2].cached_tokens >= 512


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("yes", "must be a list"),
        ([], "1 to 10,000"),
        (["a", " "], "not blank"),
        (["a", 1], "string"),
        (["a", "b", "a"], "'a' is given more than once"),
        (["a", "\ud800"], "UTF-8"),
        (["a", "q 9 " * 300], "longest label"),
    ],
)
def test_bad_labels_are_refused(path, labels, message):
    with minillm.load(path, backend="cpu", threads=1) as model, pytest.raises(minillm.InputError, match=message):
        chosen(model, [user("Hi")], labels)
