"""How each family writes tool calls and reasoning, as data. A chat template's own text tells which it uses."""

import re
from typing import Literal, NamedTuple, TypeVar

Notation = Literal["json", "xml", "glm", "python", "gemma"]
GEMMA_QUOTE = '<|"|>'
GLM_MARKS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")


class CallStyle(NamedTuple):
    """Calls are `before + trigger + opening + separator.join(head + arguments + tail) + closing`."""

    marks: tuple[str, ...]  # that the template holds
    trigger: str  # ends the content. Where there is none, an answer that opens with a brace may be a call.
    head: str  # NAME stands for the tool's
    tail: str = ""
    separator: str | None = None  # None where a turn has one call at most
    notation: Notation = "json"
    opening: str = ""
    closing: str = ""
    before: str = ""
    heads: str = ""  # a pattern, where models vary the head
    listing: str = ""  # the system message that offers TOOLS, for a template that has no place for them
    as_content: bool = False  # its templates lose past calls or fail on them, so those are written into the content


class ReasoningStyle(NamedTuple):
    marks: tuple[str, ...]
    opening: str
    closing: str
    content_opening: str = ""
    content_closing: str = ""
    headers: bool = False  # each part has a header that names its channel
    resumption: str = ""  # stands between the reasoning and the next header


_OBJECT = '{"name": "NAME", "arguments": '
HERMES = CallStyle(("<tool_call>",), "<tool_call>", "\n" + _OBJECT, "}\n</tool_call>", "\n<tool_call>")
QWEN_XML = HERMES._replace(
    marks=("<tool_call>", "<function="), head="\n<function=NAME>\n", tail="</function>\n</tool_call>", notation="xml"
)
_JSON_LIST = CallStyle((), "", _OBJECT, "}", ", ", opening="[", closing="]")
_SMOLLM3_LISTING = (  # the one that it was trained with
    "### Tools\n\nYou may call one or more functions to assist with the user query.\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n\n<tools>\nTOOLS\n</tools>\n\n"
    "For each function call, return a json object with function name and arguments within <tool_call></tool_call> "
    'XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
)


def _deepseek(head: str, tail: str, separator: str, *marks: str) -> CallStyle:
    trigger, closing = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    head, tail = f"<｜tool▁call▁begin｜>{head}", f"{tail}<｜tool▁call▁end｜>"
    listing = (
        "## Tools\nYou have access to the following tools:\n\nTOOLS\n\n"
        "Call them in exactly this format, with a tool's name for NAME and a JSON object for ARGUMENTS:\n"
        f"{trigger}{head}ARGUMENTS{tail}{closing}"
    )
    return CallStyle(
        (trigger, *marks), trigger, head, tail, separator, closing=closing, listing=listing, as_content=True
    )


CALL_STYLES = {  # the first that fits
    "Qwen's XML": QWEN_XML,
    "Nemotron": _JSON_LIST._replace(marks=("<TOOLCALL>",), trigger="<TOOLCALL>", closing="]</TOOLCALL>"),
    "GLM": CallStyle(
        ("<tool_call>", "<arg_key>"),
        "<tool_call>",
        "NAME",
        "</tool_call>",
        "<tool_call>",
        "glm",
        heads=r"NAME(?=\s*<(?:arg_key|/tool_call)>)",
    ),
    "Hermes": HERMES,
    "SmolLM3": HERMES._replace(marks=("named SmolLM", "Reasoning Mode"), listing=_SMOLLM3_LISTING),
    "Llama 3": CallStyle(("<|start_header_id|>", "tool_calls"), "", '{"name": "NAME", "parameters": ', "}"),
    "Granite 3": _JSON_LIST._replace(marks=("<|start_of_role|>", "tools"), trigger="<|tool_call|>"),
    "Mistral": CallStyle(("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", "NAME[ARGS]", separator="[TOOL_CALLS]"),
    "Mistral 7B": _JSON_LIST._replace(marks=("[TOOL_CALLS]",), trigger="[TOOL_CALLS]"),
    "Gemma 4": CallStyle(("<|tool_call>",), "<|tool_call>", "call:NAME{", "}<tool_call|>", "<|tool_call>", "gemma"),
    "LFM2": CallStyle(
        ("List of tools: ",), "<|tool_call_start|>", "NAME(", ")", ", ", "python", "[", "]<|tool_call_end|>"
    ),
    "DeepSeek V3": _deepseek("function<｜tool▁sep｜>NAME\n```json\n", "\n```", "\n", "```json"),
    "DeepSeek V3.1": _deepseek("NAME<｜tool▁sep｜>", "", ""),
    "Harmony": CallStyle(
        ("<|channel|>commentary",),
        " to=functions.",
        "NAME <|constrain|>json<|message|>",
        before="<|channel|>commentary",
        heads=r"NAME(?![\w.-]).{0,80}?<\|message\|>",
    ),
}
_FINAL, _TURN = "<|channel|>final<|message|>", "<|start|>assistant"
REASONING_STYLES = (
    ReasoningStyle((_FINAL,), "<|channel|>analysis<|message|>", "<|end|>", _FINAL, "<|end|>", True, _TURN),
    ReasoningStyle(("</think>", "<response>"), "<think>", "</think>", "<response>", "</response>"),
    ReasoningStyle(("</think>",), "<think>", "</think>"),
    ReasoningStyle(("<channel|>",), "<|channel>thought", "<channel|>"),
    ReasoningStyle(("[/THINK]",), "[THINK]", "[/THINK]"),
)
NO_REASONING = ReasoningStyle((), "", "")

_TAG = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]{4,}\]")


def tags_in(*texts: object) -> list[str]:
    return [tag for text in texts if isinstance(text, str) for tag in _TAG.findall(text)]


# Files make some of these control tokens, which have no text, but an answer cannot be understood without them.
# Harmony's `<|end|>` ends Phi-3's turn, and the vocabulary tells the two apart.
TAGS = {GEMMA_QUOTE, *(tag for style in (*CALL_STYLES.values(), *REASONING_STYLES) for tag in tags_in(*style))}
TAGS |= set(GLM_MARKS)
TAGS -= {"<|end|>"}

_Style = TypeVar("_Style", CallStyle, ReasoningStyle)


def _fits(style: _Style, template: str) -> bool:
    return all(mark in template for mark in style.marks)


def call_style(template: str) -> CallStyle | None:
    return next((style for style in CALL_STYLES.values() if _fits(style, template)), None)


def reasoning_style(template: str) -> ReasoningStyle:
    return next((style for style in REASONING_STYLES if _fits(style, template)), NO_REASONING)
