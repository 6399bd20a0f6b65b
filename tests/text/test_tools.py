"""Every style of tool call: as publishers' templates write it, as it is read, and as a grammar forces it."""

import json
import random
import re
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from minillm.runtime.grammar import Constraint, Guide
from minillm.runtime.settings import Settings
from minillm.text.chat.arguments import read_arguments
from minillm.text.chat.dialects import CALL_STYLES, call_style
from minillm.text.chat.replies import Reply
from minillm.text.chat.structure import Structure
from minillm.text.chat.template import ChatTemplate
from minillm.text.chat.tools import Toolbox, ToolChoice, write_calls
from tests.talk import user
from tests.text.vocabularies import fields, make_tokenizer

# As in Qwen's own vocabulary, and Granite's and Llama 3's, one token starts a Unicode escape.
TOKENIZER = make_tokenizer(
    "qwen2",
    tokens=[*fields("qwen2")["tokenizer.ggml.tokens"], r"\u"],
    token_type=np.append(fields("qwen2")["tokenizer.ggml.token_type"], np.int32(1)),
)


class Place(pydantic.BaseModel, extra="forbid"):
    city: str = pydantic.Field(max_length=12)
    near: list["Place"] = pydantic.Field([], max_length=1)


class Trip(pydantic.BaseModel, extra="forbid"):
    zip: str = pydantic.Field(pattern=r"^\d{5}$")
    days: int = pydantic.Field(ge=1, le=9)
    place: Place
    metric: bool = False
    mode: Literal["7", "rail"] = "rail"
    note: str | None = pydantic.Field(None, max_length=20)
    stops: list[Literal[1, 2]] = pydantic.Field([], max_length=2)


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


TOOLS = [tool("plan", Trip.model_json_schema()), tool("plan.ping", {"type": "object", "properties": {}})]
ARGUMENTS = {"zip": "10115", "days": 3, "place": {"city": "a:{b},\n'é\\\"", "near": [{"city": ")]"}]}}
ARGUMENTS |= {"metric": True, "mode": "7", "note": None, "stops": [1, 2]}
CALLS = [{"name": "plan", "arguments": ARGUMENTS}, {"name": "plan.ping", "arguments": {}}]


def read(toolbox, template, text, size=1, cut=False):
    reply = Reply(toolbox, template, "")
    deltas = [reply.push(text[at : at + size], False) for at in range(0, len(text), size)] + [reply.push("", True, cut)]
    calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in deltas[-1].calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


def template_with(style):
    return " ".join(style.marks) + "<|channel|>final<|message|>" * bool(style.before)


@pytest.fixture(scope="module")
def guide():
    return Guide(TOKENIZER)


def walk(guide, seed, **settings):
    """A random text that the grammar allows."""
    constraint, rng, tokens = Constraint(guide, Settings(**settings)), np.random.default_rng(seed), []
    while not constraint.ended(60):
        assert len(tokens) < 3000, TOKENIZER.decode(tokens)
        token = int(constraint.mask(rng.random(len(TOKENIZER))).argmax())
        if token in TOKENIZER.end_ids:
            break
        tokens.append(token)
        constraint.take(token)
    return TOKENIZER.decode(tokens, special=True)


@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "Hermes"),
        ("Qwen-Qwen2.5-7B-Instruct", "Hermes"),
        ("Qwen-Qwen3-0.6B", "Hermes"),
        ("Qwen3-Coder", "Qwen's XML"),
        ("Qwen3.5-4B", "Qwen's XML"),
        ("HuggingFaceTB-SmolLM3-3B", "SmolLM3"),
        ("meta-llama-Llama-3.2-3B-Instruct", "Llama 3"),
        ("ibm-granite-granite-3.3-2B-Instruct", "Granite 3"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral"),
        ("google-gemma-4-31B-it", "Gemma 4"),
        ("LFM2-8B-A1B", "LFM2"),
        ("LFM2.5-Instruct", "LFM2"),
        ("openai-gpt-oss-120b", "Harmony"),
        ("google-gemma-2-2b-it", None),
        ("microsoft-Phi-3.5-mini-instruct", None),
    ],
)
def test_a_call_as_the_publishers_template_writes_it_is_read_back(shared, name, style):
    source = (shared / "chat-templates" / f"{name}.jinja").read_text("utf-8")
    assert call_style(source) == CALL_STYLES.get(style)
    if not style:
        return
    arguments = {key: value for key, value in ARGUMENTS.items() if value is not None}  # Gemma's would write None
    offered = [tool("plan", {"type": "object", "properties": {"zip": {"type": "string", "description": "z"}}})]
    call = {"id": "call00000", "type": "function", "function": {"name": "plan", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "call00000", "content": "the result"}
    messages = [*user("the question"), {"role": "assistant", "tool_calls": [call]}, result]
    prompt = ChatTemplate(source, TOKENIZER).render(messages, tools=offered)
    offer, _, rest = prompt.partition("the question")
    assert "plan" in offer and "the result" in rest
    toolbox = Toolbox(CALL_STYLES[style], TOOLS, ToolChoice())
    written = rest[rest.index(toolbox.style.trigger or "{") :]
    assert read(toolbox, source, written)[2] == [call["function"]]


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("style", CALL_STYLES.values(), ids=CALL_STYLES)
def test_each_style_reads_what_it_writes(style, size):
    calls, lead = CALLS[: 1 + bool(style.separator)], "Let me see. " * bool(style.trigger and not style.before)
    toolbox, text = Toolbox(style, TOOLS, ToolChoice()), lead + style.before + write_calls(style, calls, str)
    assert read(toolbox, template_with(style), text, size) == ("", lead, calls)
    for cut in range(0, text.index("stops"), 5):  # a call that the model leaves off is content, and nothing is lost
        _, content, found = read(toolbox, template_with(style), text[:cut], size)
        assert not found and (style.before or content == text[:cut])


@pytest.mark.parametrize(
    ("style", "text", "reasoning", "content"),
    [
        ("LFM2", "<|tool_call_start|>[plan(zip='1', metric=true, stops=(1,))]<|tool_call_end|>Wait.", "", "Wait."),
        ("Mistral", '[THINK]hm[/THINK][TOOL_CALLS]plan[ARGS]{"zip": "1", "metric": true, "stops": [1]}', "hm", ""),
        ("Gemma 4", '<|tool_call>call:plan{zip: <|"|>1<|"|>, metric:true,stops:[1]}<tool_call|>', "", ""),
        (
            "Harmony",
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant to=functions.plan<|channel|>commentary json<|message|>"
            '{"zip":"1","metric":true,"stops":[1]}',
            "hm",
            "Wait.",
        ),
    ],
)
def test_calls_as_models_vary_them(style, text, reasoning, content):
    call = {"name": "plan", "arguments": {"zip": "1", "metric": True, "stops": [1]}}
    toolbox, template = Toolbox(CALL_STYLES[style], TOOLS, ToolChoice()), template_with(CALL_STYLES[style]) + "[/THINK]"
    assert read(toolbox, template, text) == (reasoning, content, [call])


@pytest.mark.parametrize("style", CALL_STYLES.values(), ids=CALL_STYLES)
def test_a_required_call_is_in_the_familys_own_format_and_fits_its_schema(guide, style):
    toolbox, names = Toolbox(style, TOOLS, ToolChoice(required=True)), set()
    for seed in range(12):
        text = walk(guide, seed, structure=Structure(None, toolbox))
        assert text.startswith(style.before + style.trigger + style.opening + style.head.partition("NAME")[0])
        _, content, calls = read(toolbox, template_with(style), text, 1000)
        assert calls and not content, text
        for call in calls:
            names.add(call["name"])
            assert (
                Trip.model_validate(call["arguments"], strict=True) if call["name"] == "plan" else not call["arguments"]
            )
    assert names == {"plan", "plan.ping"}


@pytest.mark.parametrize("style", CALL_STYLES.values(), ids=CALL_STYLES)
def test_with_a_schema_the_answer_is_a_call_or_an_instance(guide, style):
    toolbox, schema = Toolbox(style, TOOLS[1:], ToolChoice()), {"enum": [[1], {"a": 2}]}
    texts = (walk(guide, seed, structure=Structure(schema, toolbox)) for seed in range(16))
    answers = [read(toolbox, template_with(style), text) for text in texts]
    assert all(calls or json.loads(content) in schema["enum"] for _, content, calls in answers)
    assert {bool(calls) for _, _, calls in answers} == {False, True}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ({"$ref": "#/$defs/Zip"}, "10115"),
        ({"enum": ["10115", "x"]}, "10115"),
        ({"const": "10115"}, "10115"),
        ({"oneOf": [{"allOf": [{"$ref": "#/$defs/Zip"}]}, {"type": "null"}]}, "10115"),
        ({"type": ["string", "null"]}, "10115"),
        ({"enum": [10115, "x"]}, 10115),
        ({"type": "integer"}, 10115),
    ],
)
def test_the_schema_says_whether_an_xml_argument_is_a_string(kind, value):
    schema = {"properties": {"zip": kind}, "$defs": {"Zip": {"type": "string"}}}
    toolbox = Toolbox(CALL_STYLES["Qwen's XML"], [tool("f", schema)], ToolChoice())
    (call,), _ = toolbox.parse("<tool_call><function=f><parameter=zip>10115</parameter></function></tool_call>")
    assert json.loads(call.arguments) == {"zip": value}


@pytest.mark.parametrize(
    "parameters", [None, {}, {"type": "object"}, {"type": "object", "properties": {}, "required": []}]
)
def test_a_tool_with_no_parameters_gets_none(guide, parameters):
    toolbox = Toolbox(CALL_STYLES["Hermes"], [tool("f", parameters)], ToolChoice(required=True, only="f"))
    assert {
        json.loads(walk(guide, seed, structure=Structure(None, toolbox))[11:-12])["arguments"] == {}
        for seed in range(5)
    } == {True}
    assert toolbox.parse('{"name": "f", "arguments": {"": {}}}')[0] == [("f", "{}")]


@pytest.mark.parametrize("style", CALL_STYLES.values(), ids=CALL_STYLES)
def test_any_text_is_read_without_an_error(style):
    toolbox, text, rng = (
        Toolbox(style, TOOLS, ToolChoice()),
        style.before + write_calls(style, CALLS, str),
        random.Random(0),
    )
    for _ in range(200):
        cuts = sorted(rng.sample(range(len(text)), 2))
        damaged = text[: cuts[0]] + rng.choice(["", "(" * 500, "\0", "NaN", "\\ud800"]) + text[cuts[1] :]
        for call in read(toolbox, template_with(style), damaged, 50)[2]:
            jsonschema.validate(call, {"properties": {"arguments": {"type": "object"}}})


@pytest.mark.filterwarnings("error")
def test_an_unknown_escape_keeps_its_backslash_without_a_warning():
    assert read_arguments("python", r"pattern='\d\\d\t\'')", 0, {})[0] == {"pattern": "\\d\\d\t'"}


FILE = {"path": {"type": "string"}, "text": {"type": "string"}, "size": {"type": "integer"}, "tags": {"type": "array"}}
FILE |= {
    "either": {"type": ["string", "array"]},
    "code": {"anyOf": [{"type": "integer"}, {"type": "string", "pattern": "x"}]},
}
FILE_TOOLS = [tool("f", {"type": "object", "properties": FILE})]


def xml(inside):
    return "Qwen's XML", f"<tool_call>\n<function=f>\n{inside}\n</function>\n</tool_call>"


def hermes(inside):
    return "Hermes", f'<tool_call>\n{{"name": "f", {inside}}}\n</tool_call>'


def python(inside):
    return "LFM2", f"<|tool_call_start|>[f({inside})]<|tool_call_end|>"


def gemma(inside):
    return "Gemma 4", f"<|tool_call>call:f{{{inside}}}<tool_call|>"


DOUBTFUL = [
    xml("<parameter=path>\na.txt\n<parameter=text>\nbuy pears\n</parameter>"),
    xml("<parameter=path>\na.txt\n</path>\n<parameter=text>\nbuy pears\n</parameter>"),
    xml("<parameter=path>\na\n</function>\n</tool_call>\n<tool_call>\n<function=f>\n<parameter=path>\nb\n</parameter>"),
    xml("<parameter=path>\na\n</parameter>\n</function>\n<parameter=text>\nb\n</parameter>"),
    xml("<parameter=path>\na\n</parameter>\n<parameter=path>\nb\n</parameter>"),
    xml('<parameter="path">\na\n</parameter>'),
    xml("<parameter=size>\nten\n</parameter>"),
    xml('<parameter=tags>\n["a", \n</parameter>'),
    hermes('"args": {"path": "a"}'),
    hermes('"path": "a"'),
    hermes('"arguments": {"path": "a"}, "text": "b"'),
    hermes('"arguments": {"path": "a"}}, "text": "b"'),
    hermes('"arguments": {"text": "say "}} twice"}'),
    hermes('"arguments": {"path": "a", "path": "b"}'),
    hermes(r'"arguments": {"text": "\ud83c"}'),
    ("Llama 3", '{"name": "f", "description": "d", "parameters": {"type": "object"}}'),
    ("Mistral", '[TOOL_CALLS]f[ARGS]{"path": "a"}, "text": "b"'),
    python("text='it''s'"),
    python('text="say ""hi"""'),
    python("path='a', path='b'"),
    python("path='a'), text='b'"),
    gemma('path:<|"|>a<|"|>},size:2'),
    gemma("size:1,size:2"),
    gemma("'size':1"),
]


@pytest.mark.parametrize(("style", "text"), DOUBTFUL)
def test_a_call_whose_arguments_are_in_doubt_is_content(style, text):
    toolbox = Toolbox(CALL_STYLES[style], FILE_TOOLS, ToolChoice())
    assert read(toolbox, template_with(toolbox.style), text) == ("", text, [])


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (xml("<parameter=tags>\n['a', None]\n</parameter>"), {"tags": ["a", None]}),
        (xml('<parameter=either>\n["a"]\n</parameter>'), {"either": ["a"]}),
        (xml("<parameter=code>\n7\n</parameter>"), {"code": 7}),
        (xml('<parameter=text>\n "a" <b>\n\n</parameter>'), {"text": ' "a" <b>\n'}),
        (xml('<parameter=text>\n{"a": 1}\n</parameter>'), {"text": '{"a": 1}'}),
        (hermes('"id": "1", "arguments": {"path": "a"}}'), {"path": "a"}),
        (python(r"text=r'\d\n'"), {"text": r"\d\n"}),
        (python('text="""a "" b) "c" """'), {"text": 'a "" b) "c" '}),
        (python(r"text='\ud83c\udf50', size=-1"), {"text": "🍐", "size": -1}),
        (gemma('"path":"a: b}"'), {"path": "a: b}"}),
    ],
)
def test_arguments_are_read_as_they_were_meant(call, arguments):
    (found,), _ = Toolbox(CALL_STYLES[call[0]], FILE_TOOLS, ToolChoice()).parse(call[1])
    assert json.loads(found.arguments) == arguments


@pytest.mark.parametrize("parameters", [None, {"type": "object"}, FILE])
def test_arguments_are_kept_where_a_schema_does_not_list_them(parameters):
    toolbox = Toolbox(CALL_STYLES["Hermes"], [tool("f", parameters)], ToolChoice())
    assert toolbox.parse(hermes('"arguments": {"path": "a"}')[1])[0] == [("f", '{"path": "a"}')]


@pytest.mark.parametrize("style", CALL_STYLES.values(), ids=CALL_STYLES)
def test_a_call_that_lacks_any_one_mark_is_read_rightly_or_not_at_all(style):
    call = {"name": "f", "arguments": {"path": "a", "size": 3, "tags": ["b"], "text": "c"}}
    toolbox, text = Toolbox(style, FILE_TOOLS, ToolChoice()), style.before + write_calls(style, [call], str)
    for mark in re.finditer(r'<[^<>]+>|[][{}()",:=]', text):
        damaged = text[: mark.start()] + text[mark.end() :]
        assert read(toolbox, template_with(style), damaged, 50)[2] in ([], [call]), damaged


@pytest.mark.parametrize(
    ("mark", "between", "call"),
    [("```json", "\n", "function<｜tool▁sep｜>f\n```json\n{}\n```"), ("", "", "f<｜tool▁sep｜>{}")],
    ids=["V3", "V3.1"],
)
def test_deepseek_is_offered_tools_and_shown_its_calls_though_its_template_does_neither(mark, between, call):
    source = (
        "{% for m in messages %}[{{ m.role }}]{% if m.tool_calls %}<｜tool▁calls▁begin｜>" + mark + "{{ '' + "
        "m.tool_calls[0].function.arguments }}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    calls = [{"name": "f", "arguments": {"text": text}} for text in ("```", "b")]
    each = (f"<｜tool▁call▁begin｜>{call.format(json.dumps(one['arguments']))}<｜tool▁call▁end｜>" for one in calls)
    written = f"<｜tool▁calls▁begin｜>{between.join(each)}<｜tool▁calls▁end｜>"
    assert read(Toolbox(call_style(source), FILE_TOOLS, ToolChoice()), source, written) == ("", "", calls)
    messages = [*user("q"), {"role": "assistant", "tool_calls": [{"function": one} for one in calls]}]
    offer, _, rest = ChatTemplate(source, TOKENIZER).render(messages, tools=FILE_TOOLS).partition("[user]q")
    assert json.dumps(FILE_TOOLS[0]) in offer and rest == f"[assistant]{written}"
