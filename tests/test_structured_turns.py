"""Whole turns under a schema: the choice between a call and an answer, reasoning before either, and a miss."""

import json

import numpy as np
import pytest

import minillm
from minillm.commands import main
from minillm.runtime.chat import prepare_chat
from minillm.runtime.request import Request
from minillm.text.chat.tools import ToolChoice
from tests.models import tiny_model
from tests.talk import runtime_of, user

CHOOSE = Request.choose
TURNS = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
TEMPLATES = {
    "opened": TURNS + "{# <tool_call> </think> #}{{ '<think>\n' if enable_thinking }}",
    "unopened": TURNS + "{# <tool_call> </think> enable_thinking #}",
    "always": TURNS + "{# <tool_call> </think> #}<think>\n",
    "llama": TURNS + "{# <|start_header_id|> tool_calls #}",
    "harmony": TURNS + "{# think <|channel|>commentary <|channel|>final<|message|> #}",
}
TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
SCHEMA = {"type": "object", "properties": {"tags": TAGS}, "required": ["tags"]}
TOOLS = [{"type": "function", "function": {"name": "tag", "parameters": SCHEMA}}]
GOOD, REPEATED = '{"tags": ["a", "b"]}', '{"tags": ["a", "a"]}'
CALLED = [{"id": "call00000", "type": "function", "function": {"name": "tag", "arguments": json.loads(GOOD)}}]
THOUGHT = "Not JSON {, nor a <tool_call> yet.\n"
ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"


def call(arguments=GOOD):
    return f'<tool_call>\n{{"name": "tag", "arguments": {arguments}}}\n</tool_call>'


def wanting(*texts):
    """A stand-in for `Request.choose`, whose logits favour each text over the next, and are masked as any are."""

    def steered(request, _logits):
        tokenizer = request.tokenizer
        pieces = [tokenizer.piece(token) for token in range(len(tokenizer))]
        logits, written = np.zeros(len(pieces), np.float32), b"".join(pieces[token] for token in request.tokens)
        for rank, text in enumerate(text.encode() for text in reversed(texts)):
            if text.startswith(written):
                rest = text.removeprefix(written)
                fitting = [at for at, piece in enumerate(pieces) if piece and rest.startswith(piece)]
                logits[fitting if rest else [*tokenizer.end_ids]] = 50 * (rank + 1)
        return CHOOSE(request, logits)

    return steered


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=1024)


@pytest.fixture(scope="module")
def models(path):
    return {name: minillm.load(path, backend="cpu", threads=1, chat_template=each) for name, each in TEMPLATES.items()}


@pytest.fixture
def ask(models, monkeypatch):
    def asking(template, *texts, **options):
        monkeypatch.setattr(Request, "choose", wanting(*texts))
        return models[template].chat(user("hi"), **{"max_tokens": 300, "seed": 1} | options)

    return asking


@pytest.mark.parametrize(
    ("template", "called"), [("opened", call()), ("llama", f'{{"name": "tag", "parameters": {GOOD}}}')]
)
def test_a_model_that_wants_prose_answers_though_it_ranks_a_call_above_json(ask, template, called):
    either = {"tools": TOOLS, "tool_choice": "auto", "json_schema": SCHEMA}
    assert ask(template, "They are a and b.", called, GOOD, **either).message()["content"] == GOOD
    assert ask(template, called, "They are a and b.", GOOD, **either).message()["tool_calls"] == CALLED
    assert ask(template, "\n", called, GOOD, **either).message()["tool_calls"] == CALLED  # which is no prose


@pytest.mark.parametrize(
    ("template", "thinking", "opening", "called"),
    [
        ("opened", f"{THOUGHT}</think>\n\n", "", call()),
        ("unopened", f"<think>\n{THOUGHT}</think>", "", call()),
        (
            "harmony",
            ANALYSIS,
            "<|channel|>final<|message|>",
            f"<|channel|>commentary to=functions.tag <|constrain|>json<|message|>{GOOD}",
        ),
    ],
)
def test_the_model_thinks_freely_and_what_follows_is_constrained(ask, template, thinking, opening, called):
    wishes = [thinking + each for each in ("They are a and b.", called, opening + GOOD)]
    thought = {"role": "assistant", "reasoning_content": THOUGHT}
    for tools in ({}, {"tools": TOOLS, "tool_choice": "auto"}):
        answer = ask(template, *wishes, reasoning=True, json_schema=SCHEMA, **tools)
        assert answer.message() == thought | {"content": GOOD} and answer.parsed == json.loads(GOOD)
    forced = ask(template, *wishes, reasoning=True, tools=TOOLS, tool_choice="required")
    assert forced.message() == thought | {"content": "", "tool_calls": CALLED}


def test_a_turn_cannot_end_in_its_reasoning(ask):
    answer = ask("opened", "hm", f"hm</think>{GOOD}", reasoning=True, json_schema=SCHEMA)
    assert answer.parsed == json.loads(GOOD)


@pytest.mark.parametrize("template", ["opened", "unopened", "always", "harmony"])
def test_unless_reasoning_is_asked_for_the_text_is_json_alone(ask, template):
    assert str(ask(template, "<think>hm</think>", GOOD, json_schema=SCHEMA)) == GOOD


def test_a_model_that_always_reasons_does_so_before_it_chooses(ask):
    answer = ask("always", f"hm</think>{call()}", GOOD, tools=TOOLS, tool_choice="auto", json_schema=SCHEMA)
    assert answer.message()["tool_calls"] == CALLED


def test_a_grammar_still_leaves_no_place_to_reason(ask):
    with pytest.raises(minillm.InputError, match="turn reasoning off"):
        ask("opened", reasoning=True, grammar='root ::= "a"')


def test_a_miss_is_a_failure(ask, models):
    answer = ask("opened", REPEATED, json_schema=SCHEMA)
    for each in (answer, models["opened"].generate("hi", json_schema=SCHEMA)):
        with pytest.raises(minillm.AnswerError, match=r"the answer .* 'tags' breaks uniqueItems"):
            str(each)
        assert (each.text, each.finish_reason) == (REPEATED, "cancelled")
    with pytest.raises(minillm.AnswerError, match=r"the call of 'tag' .* 'tags' breaks uniqueItems"):
        ask("opened", f"{call()}\n{call(REPEATED)}", tools=TOOLS, tool_choice="required").message()


def test_a_forced_call_that_has_two_readings_is_a_failure(ask):
    tools = [{"name": "tag", "parameters": {"type": "object", "additionalProperties": {"type": "integer"}}}]
    with pytest.raises(minillm.AnswerError, match="two ways"):
        ask("opened", call('{"a": 1, "a": 2}'), tools=tools, tool_choice="required").message()


def test_a_cut_call_is_not_in_the_message(ask):
    answer = ask("opened", f"Wait.{call()}", tools=TOOLS, max_tokens=30)
    assert answer.message() == {"role": "assistant", "content": "Wait."} and answer.finish_reason == "length"


def test_run_prints_the_json_alone_and_fails_on_a_miss(path, tmp_path, monkeypatch, capsys):
    def run(text):
        monkeypatch.setattr(Request, "choose", wanting(f"{THOUGHT}</think>\n\n{text}"))
        options = ["--chat-template-file", str(template), "--json-schema", json.dumps(SCHEMA), "--reasoning", "on"]
        with pytest.raises(SystemExit) as ended:
            main(["run", str(path), "--backend", "cpu", "-p", "hi", *options])
        return ended.value.code or 0, *capsys.readouterr()

    (template := tmp_path / "template.jinja").write_text(TEMPLATES["opened"])
    status, out, err = run(GOOD)
    assert (status, out) == (0, GOOD + "\n") and THOUGHT in err
    status, _, err = run(REPEATED)
    assert status == 1 and "uniqueItems" in err


@pytest.mark.parametrize(("template", "opening"), [("opened", ""), ("unopened", "<think>")])
def test_beside_a_strict_tool_a_thought_may_name_the_tag_and_the_answer_may_be_prose(
    models, monkeypatch, template, opening
):
    runtime = runtime_of(models[template])
    turn = prepare_chat(runtime, user("hi"), runtime.defaults, tools=TOOLS, choice=ToolChoice(["tag"]), reasoning=True)
    for said, content, calls in (("Hello.", "Hello.", []), (call(), "", [("tag", GOOD)])):
        monkeypatch.setattr(Request, "choose", wanting(f"{opening}{THOUGHT}</think>\n\n{said}"))
        text = "".join(runtime.stream(runtime.request([*turn.prompt], turn.settings)))
        assert turn.reply().push(text, final=True) == (THOUGHT, content, calls)


@pytest.mark.parametrize("choice", [None, "auto"])
def test_a_structured_answer_that_resembles_a_call_is_content(ask, choice):
    schema = {"const": {"name": "tag"} if choice else {"name": "tag", "parameters": {}}}
    assert ask("llama", "Prose.", tools=TOOLS, tool_choice=choice, json_schema=schema).parsed == schema["const"]
