"""Calls as models slip in them, as limits cut them, and as they stream."""

import json
import random
import re

import pytest

from minillm.errors import AnswerError
from minillm.text.chat.dialects import CALL_STYLES
from minillm.text.chat.replies import Reply
from minillm.text.chat.tools import Toolbox, ToolChoice, write_calls
from tests.text.test_tools import CALLS, DOUBTFUL, FILE_TOOLS, TOOLS, read, template_with, tool

EACH_STYLE = pytest.mark.parametrize("style", CALL_STYLES.values(), ids=CALL_STYLES)
CALL = {"name": "f", "arguments": {"path": "a", "size": 3}}
OBJECT = json.dumps(CALL)
FUNCTION = "<function=f>\n<parameter=path>\na\n</parameter>\n<parameter=size>\n3\n</parameter>\n</function>"
CODE = 'def f(a, b):\n\t"""Ünï 🍐 \\n \\033 <b>{[\'x\']}</b>"""\n    return a < b\n' * 3


def written(style, calls):
    return style.before + write_calls(style, calls, str)


def sort(style, text, size=1, tools=FILE_TOOLS):
    toolbox = Toolbox(CALL_STYLES[style], tools, ToolChoice())
    return read(toolbox, template_with(toolbox.style) + "</think>", text, size)


def stream(toolbox, text, size=1, cut=False, checked_later=False, pieces=None):
    """The pieces, each with the number of characters that had been written."""
    reply, pieces = Reply(toolbox, template_with(toolbox.style), ""), [] if pieces is None else pieces
    for at in (*range(0, len(text), size), len(text)):
        reply.push(text[at : at + size], at == len(text), cut)
        pieces += [(at, piece) for piece in reply.call_pieces(checked_later)]
    return pieces


def joined(pieces):
    calls = {}
    for _, piece in pieces:
        assert piece.first == (piece.number not in calls)
        calls[piece.number] = piece.name, calls.get(piece.number, ("", ""))[1] + piece.text
    return [*calls.values()]


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("style", "call"),
    [
        ("Qwen's XML", f"{FUNCTION}\n</tool_call>"),
        ("Qwen's XML", FUNCTION),
        ("Hermes", f"{OBJECT}\n</tool_call>"),
        ("Hermes", OBJECT),
        ("Llama 3", OBJECT.replace("arguments", "parameters")),
        ("Granite 3", f"[{OBJECT}]"),
        ("Mistral", 'f[ARGS]{"path": "a", "size": 3}'),
        ("Gemma 4", 'call:f{path:<|"|>a<|"|>,size:3}<tool_call|>'),
        ("LFM2", "[f(path='a', size=3)]<|tool_call_end|>"),
    ],
)
def test_a_call_after_a_sentence_needs_no_trigger(style, call, size):
    assert sort(style, f"I will look.\n{call}", size) == ("", "I will look.\n", [CALL])


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("gap", ["", "\n"])  # GLM-4.7 and GLM-4.6
def test_glms_calls_name_their_tool_in_bare_text(gap, size):
    pairs = "".join(
        f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in CALL["arguments"].items()
    )
    text, tools = f"<tool_call>f{gap}{pairs}</tool_call><tool_call>fg{gap}</tool_call>", [*FILE_TOOLS, tool("fg", {})]
    assert sort("GLM", text, size, tools) == ("", "", [CALL, {"name": "fg", "arguments": {}}])


@pytest.mark.parametrize(
    "text",
    [
        f"You could send\n```json\n{OBJECT}\n```",
        f"A call such as {OBJECT} reads the file.",
        "It begins with <function=f> and goes on.",
        f"Look: {OBJECT.replace('f', 'g')}",
    ],
)
def test_prose_that_shows_a_call_is_content_and_hides_no_later_call(text):
    assert sort("Hermes", text) == ("", text, [])
    assert sort("Hermes", f"{text} So: <tool_call>{OBJECT}</tool_call>") == ("", f"{text} So: ", [CALL])


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("ending", ["", "\n</think>", "\n</think>\n\n"])
@pytest.mark.parametrize("call", [OBJECT, FUNCTION])
def test_calls_that_end_the_reasoning_and_the_turn_are_calls(call, ending, size):
    thought, call = "I need the <tool_call> tag.\n", f"<tool_call>\n{call}\n</tool_call>"
    assert sort("Hermes", f"<think>{thought}{call}\n{call}{ending}", size) == (thought, "", [CALL, CALL])


@pytest.mark.parametrize(("after", "content"), [("", "It is 4."), (" No.", "")])
def test_a_call_that_the_model_thinks_better_of_stays_a_thought(after, content):
    thought = f"Maybe <tool_call>{OBJECT}</tool_call>{after}"
    assert sort("Hermes", f"<think>{thought}</think>{content}") == (thought, content, [])


@EACH_STYLE
def test_a_call_may_lack_any_one_of_its_last_closers(style):
    text, toolbox = written(style, [CALL]), Toolbox(style, FILE_TOOLS, ToolChoice())
    start = text.rindex("3") + 1 + (style.notation == "json")  # JSON's arguments must close
    stop = text.rindex("<") if style.notation == "glm" else len(text)  # and GLM's have only the last tag to close them
    for closer in re.finditer(r"<[^<>]+>\n?|[])}]", text[start:stop]):
        slipped = text[: start + closer.start()] + text[start + closer.end() :]
        assert read(toolbox, template_with(style), slipped) == ("", "", [CALL]), slipped
        assert joined(stream(toolbox, slipped)) == [("f", json.dumps(CALL["arguments"]))], slipped


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"path": "a"'),
        ("Hermes", '<tool_call>{"name": "f"'),
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"text": {"a": 1, "size": 3}}</tool_call>'),
        ("Qwen's XML", "<tool_call><function=f><parameter=path>a</parameter>"),
        ("Qwen's XML", "<tool_call><function=f><parameter=path>a</path></function></tool_call>"),
        ("Qwen's XML", "<tool_call><function=f><parameter=text>\na\n\n</function></tool_call>"),
        ("Gemma 4", "<|tool_call>call:f{text:{a:1,size:3}<tool_call|>"),
        ("LFM2", "<|tool_call_start|>[f(size=3"),
    ],
)
def test_a_closer_is_not_supplied_where_that_would_be_a_guess(style, text):
    assert sort(style, text) == ("", text, [])


def test_the_schema_can_show_where_a_missing_brace_belongs():
    call = {"name": "plan", "arguments": {"days": 3, "place": {"city": "Oslo", "near": []}}}
    assert sort("Hermes", f"<tool_call>{json.dumps(call)[:-1]}</tool_call>", tools=TOOLS)[2] == [call]


@EACH_STYLE
def test_a_cut_call_leaks_nothing_and_never_becomes_whole(style):
    calls, lead = CALLS[: 1 + bool(style.separator)], "Let me see. " * bool(style.trigger and not style.before)
    toolbox, text = Toolbox(style, TOOLS, ToolChoice()), lead + written(style, calls)
    for end in range(len(lead) + 2, len(text), 7):
        _, content, found = read(toolbox, template_with(style), text[:end], 50, cut=True)
        assert content == lead and found == calls[: len(found)], text[:end]
        pieces = stream(toolbox, text[:end], 50, cut=True)
        assert sum(piece.last for _, piece in pieces) == len(found)
        for _, arguments in joined(pieces)[len(found) :]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize("text", ["The <tool_call> tag opens a", '{"city": "Os', "if a <", 'Send {"name": "f"} to'])
@pytest.mark.parametrize("style", ["Hermes", "Llama 3"])
def test_cut_prose_is_kept(style, text):
    toolbox = Toolbox(CALL_STYLES[style], FILE_TOOLS, ToolChoice())
    assert read(toolbox, template_with(toolbox.style), text, cut=True) == ("", text, [])


@pytest.mark.parametrize("size", [1, 4])
@EACH_STYLE
def test_arguments_stream_close_behind_the_text_and_add_up_to_the_whole(style, size):
    file = {"name": "f", "arguments": {"path": "a.py", "tags": [{"b": [1, None]}, CODE[:40]], "text": CODE, "size": 12}}
    calls = [file, *CALLS][: 3 if style.separator else 1]
    toolbox, text = Toolbox(style, TOOLS + FILE_TOOLS, ToolChoice()), written(style, calls)
    pieces = stream(toolbox, text, size)
    assert joined(pieces) == [(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in calls]
    assert [piece.number for _, piece in pieces if piece.last] == [*range(len(calls))]
    assert max(len(piece.text) for _, piece in pieces if not piece.number) < 60
    assert pieces[-1][0] == len(text)  # until then, more text could put the last call in doubt


@pytest.mark.parametrize(("style", "text"), DOUBTFUL)
def test_a_streamed_call_that_proves_doubtful_fails_before_its_arguments_close(style, text):
    toolbox, pieces = Toolbox(CALL_STYLES[style], FILE_TOOLS, ToolChoice()), []
    try:
        assert not stream(toolbox, text, pieces=pieces)
    except AnswerError:
        assert not any(piece.last for _, piece in pieces)
        with pytest.raises(json.JSONDecodeError):
            json.loads(joined(pieces)[0][1])


def test_no_call_closes_before_a_check_that_it_could_fail():
    style, tags = CALL_STYLES["Hermes"], {"tags": {"type": "array", "uniqueItems": True}}
    text = written(style, [{"name": "f", "arguments": {"tags": ["a", "a"]}}] * 2)
    for tools, early in (([tool("f", {"properties": tags})], 0), (FILE_TOOLS, 1)):
        pieces = stream(Toolbox(style, tools, ToolChoice(required=True)), text, checked_later=True)
        assert sum(piece.last and at < len(text) for at, piece in pieces) == early and len(joined(pieces)) == 2


def test_only_one_call_streams_where_only_one_is_wanted():
    style = CALL_STYLES["Hermes"]
    pieces = stream(Toolbox(style, FILE_TOOLS, ToolChoice(several=False)), written(style, [CALL, CALL]))
    assert joined(pieces) == [("f", json.dumps(CALL["arguments"]))]


@EACH_STYLE
def test_whatever_the_damage_a_stream_closes_the_calls_of_the_whole_text_or_fails(style):
    calls = [{"name": "f", "arguments": {"tags": [{"b": "]"}], "text": CODE[:30], "size": 3}}, CALL]
    toolbox, rng = Toolbox(style, FILE_TOOLS, ToolChoice()), random.Random(0)
    text = written(style, calls[: 1 + bool(style.separator)])
    for _ in range(60):
        at, pieces = rng.randrange(len(text)), []
        damaged = text[:at] + rng.choice(["", *"\"'{}[](),\\<"]) + text[at + rng.randrange(3) :]
        whole = [(each["name"], each["arguments"]) for each in read(toolbox, template_with(style), damaged, 1000)[2]]
        try:
            stream(toolbox, damaged, 5, pieces=pieces)
        except AnswerError:
            assert len(joined(pieces)) > len(whole), damaged
        closed = [(name, json.loads(each)) for name, each in joined(pieces)[: sum(piece.last for _, piece in pieces)]]
        assert closed == whole[: len(closed)] and len(joined(pieces)) >= len(whole), damaged
