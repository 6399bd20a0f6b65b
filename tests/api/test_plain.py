"""Strings as questions, OpenAI's forms of tool_choice, and batches."""

import gc
import subprocess
import sys

import pytest

import minillm
from minillm.runtime.chooser import Chooser
from tests.talk import LETTERS, record_steps, runtime_of, user

OPTIONS = {"max_tokens": 6, "seed": 1, "logit_bias": LETTERS}
FIRST, SECOND = ({"type": "function", "function": {"name": name}} for name in ("first", "second"))


def second():
    """The same tool as SECOND."""


def test_a_string_is_a_message_and_str_is_the_whole_answer(model):
    whole, answer = "".join(model.chat(user("Hi"), **OPTIONS)), model.chat("Hi", **OPTIONS)
    assert next(answer) != whole and "Generation" in repr(answer) and answer.finish_reason is None
    assert str(answer) == f"{answer}" == whole and answer.finish_reason == "length"
    assert answer.parsed is None
    assert [*map(str, model.chat_batch(["Hi", user("Hi")], **OPTIONS))] == [whole, whole]


def test_choose_gives_the_labels_in_their_order(model):
    choice = Chooser(runtime_of(model), ["b", "a"]).request(user("Hi"))
    next(runtime_of(model).completed([choice], 1))
    assert list(model.choose("Hi", ("b", "a")).items()) == list(choice.probabilities.items())
    assert model.choose("Hi", ["only"]) == {"only": 1}


@pytest.mark.parametrize(
    "choice",
    [
        "second",
        second,
        SECOND,
        {"type": "function", "name": "second"},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [SECOND]}},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "second"}]},
    ],
)
def test_each_form_of_tool_choice_forces_the_call(model, choice):
    answers = model.chat_batch(["a", "b", "c"], tools=[FIRST, SECOND], tool_choice=choice, max_tokens=400, seed=1)
    answers.append(model.chat("d", tools=[FIRST, second], tool_choice=choice, max_tokens=400, seed=2))
    assert [{call["function"]["name"] for call in each.message()["tool_calls"]} for each in answers] == [{"second"}] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"tool_choice": 3}, "tool_choice must be"),
        ({"tool_choice": SECOND}, "'second', which is not among"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [SECOND]}}, "'second', which is not among"),
        ({"tools": second}, "must be a list"),
        ({"tools": ["second"]}, "must be a function, or a dictionary"),
    ],
)
def test_bad_tools_are_refused(model, options, message):
    with pytest.raises(minillm.InputError, match=message):
        model.chat("Hi", **{"tools": [FIRST]} | options)


def test_an_error_in_a_batch_names_its_item_before_any_work(model):
    steps = record_steps(model)
    with pytest.raises(minillm.ContextError, match=r"^conversations\[2\]: the prompt has"):
        model.chat_batch(["a", "b", "q 9 " * 3000])
    with pytest.raises(minillm.InputError, match=r"^conversations\[1\]: message 1 has no role"):
        model.chat_batch(["a", [{}]])
    with pytest.raises(minillm.InputError, match=r"^prompts\[1\]: the prompt is empty"):
        model.generate_batch(["a", []])
    with pytest.raises(minillm.InputError, match="not one string"):
        model.chat_batch("Hi")
    with pytest.raises(minillm.InputError, match="parallel must be a whole number"):
        model.chat_batch(["a"], parallel=None)
    with pytest.raises(minillm.InputError, match="chat_template_kwargs must be a dictionary"):
        model.chat_batch(["a"], chat_template_kwargs='{"a": 1}')
    assert not steps
    with pytest.raises(minillm.InputError, match=r"^prompts\[0\]: logit_bias forbids"):
        model.generate_batch(["a"], logit_bias=dict.fromkeys(range(512), float("-inf")))


def test_plain_use_imports_nothing_that_only_types_functions_or_tasks_need(path):
    script = "import sys, minillm; str(minillm.load(sys.argv[1], backend='cpu').chat('Hi', max_tokens=1))"
    modules = subprocess.check_output([sys.executable, "-c", script + "; print(*sys.modules)", path], text=True)
    assert "jinja2" in modules.split() and not {"pydantic", "docstring_parser", "minillm.api.tasks"} & {
        *modules.split()
    }


def test_loading_leaves_the_garbage_collector_as_it_was(path):
    before = gc.get_threshold()
    minillm.load(path, backend="cpu", threads=1).close()
    with pytest.raises(minillm.ModelError):
        minillm.load(path.with_name("absent.gguf"))
    assert gc.get_threshold() == before
