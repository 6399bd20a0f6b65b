"""The tools of one request: reading calls from an answer, and the grammar that makes a model write them."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.text.argument_rules import ANY_TEXT, ArgumentRules, literal
from minillm.text.arguments import read_arguments, read_json, write_arguments
from minillm.text.dialects import QWEN_XML, CallStyle, tags_in
from minillm.text.schemas import Schema, json_rule, parsed_schema

# A model can write anything, and what is not a call is content.
_MALFORMED = (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError)
_OPEN_ENDED = {"patternProperties", "propertyNames", "$ref", "anyOf", "oneOf", "allOf"}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolChoice(NamedTuple):
    strict: Collection[str] = ()  # the tools whose arguments must fit their schemas
    required: bool = False
    only: str | None = None  # the one tool that may be called
    several: bool = True


class Toolbox:
    def __init__(self, style: CallStyle, tools: Sequence[Any], choice: ToolChoice) -> None:
        """`tools` are as chat templates take them."""
        self.style, (strict, self._required, only, several) = style, choice
        functions = (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping))
        self._schemas = {
            function["name"]: _closed(function.get("parameters"))
            for function in functions
            if isinstance(function, Mapping) and isinstance(function.get("name"), str)
            if only in (None, function["name"])
        }
        if not self._schemas and self._required:
            raise InputError(f"tool_choice names {only!r}, which is not among the tools")
        self._several = several and style.separator is not None and not only
        self.constrains = self._required or not self._schemas.keys().isdisjoint(strict)
        marks = [*filter(None, [style.trigger]), *tags_in(style.tail, style.closing), ";", *",[]" * bool(style.opening)]
        self._between = re.compile(rf"(?:{'|'.join(map(re.escape, marks))}|\s)*")

    def grammar(self, schema: Mapping[str, Any] | str | None, content_opening: str = "") -> str:
        """Lark for calls whose arguments fit or, unless one is required, for an answer that fits `schema`."""
        style, rules = self.style, list[str]()
        try:
            calls = [
                f"{literal(style.head.replace('NAME', name))} "
                + ArgumentRules(style.notation, parsed_schema(parameters), rules).arguments()
                for name, parameters in self._schemas.items()
            ]
        except (TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"a tool's parameters are not valid JSON Schema: {error}") from None
        more = f"({literal(style.separator or '')} call)*" * self._several
        rules += [f"call: ({' | '.join(calls)}) {literal(style.tail)}"]
        rules += [f"calls: {literal(style.opening)} call {more} {literal(style.closing)}"]
        start = f"{literal(style.before + style.trigger)} calls"
        if self._required:
            pass
        elif schema is not None:
            start += f" | {literal(content_opening)} answer\nanswer: {json_rule(schema)}"
        elif style.trigger:
            start = f"TEXT | lead calls\nTEXT: {ANY_TEXT}\nlead[lazy]: TEXT {literal(style.trigger)}"
        else:
            start += r" | /[^{\s](.|\n)*/"
        return "\n".join([f"start: {start}", *rules])

    def parse(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls that a text begins with, and the text from where they end."""
        calls, done = [], 0
        while found := self._next_call(text, self._skip(text, done)):
            call, done = found
            calls.append(call)
        return calls if self._several else calls[:1], text[self._skip(text, done) :] if calls else text

    def _skip(self, text: str, start: int) -> int:
        return found.end() if (found := self._between.match(text, start)) else start

    def _next_call(self, text: str, start: int) -> tuple[ToolCall, int] | None:
        with suppress(*_MALFORMED):
            name, arguments, end = self._read(text, start)
            if isinstance(arguments, dict):
                takes_none = self._schemas[name] == _closed(None)
                written = json.dumps({} if takes_none else arguments, ensure_ascii=False, allow_nan=False)
                return ToolCall(name, written.encode(errors="replace").decode()), end
        return None

    def _read(self, text: str, start: int) -> tuple[str, Any, int]:
        if text.startswith("{", start):  # its keys may come in any order
            call, end = read_json(text, start)
            arguments = call.get("arguments", call.get("parameters", {}))
            return call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments, end
        style = QWEN_XML if self.style.trigger == QWEN_XML.trigger else self.style  # Qwen's models know both
        names = "|".join(map(re.escape, sorted(self._schemas, key=len, reverse=True)))
        pattern = (style.heads or re.escape(style.head.strip())).replace("NAME", f"({names})")
        if not (head := re.compile(pattern).match(text, start)):
            raise ValueError("no tool is named")
        arguments, end = read_arguments(style.notation, text, head.end(), self._schemas[head[1]])
        if not (tail := re.compile(rf"\s*{re.escape(_first_mark(style.tail))}").match(text, end)):
            raise ValueError("the call does not end")
        return head[1], arguments, tail.end()


def _first_mark(tail: str) -> str:
    return tail[: tail.index(">") + 1] if tail.startswith("<") else tail[:1]


def _closed(parameters: Any) -> Schema:
    """A function takes no arguments but those that its schema lists."""
    schema: Schema = {"type": "object", "properties": {}} | (
        dict(parameters) if isinstance(parameters, Mapping) else {}
    )
    if schema.keys() & _OPEN_ENDED or schema.get("additionalProperties"):
        return schema if schema["properties"] else {key: schema[key] for key in schema if key != "properties"}
    if not (schema["properties"] or schema.get("required")):
        schema = {"type": "object", "properties": {}}
    with suppress(TypeError):
        schema["properties"] = schema["properties"] | {
            name: {} for name in schema.get("required") or () if name not in schema["properties"]
        }
    return schema | {"additionalProperties": False}


def write_calls(style: CallStyle, calls: Sequence[Mapping[str, Any]], own: Callable[[str], str]) -> str:
    """As the model would have. `own` marks the style's own text, as against the calls'."""
    written = []
    for function in (call.get("function", call) for call in calls):
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        head = function["name"].join(map(own, style.head.split("NAME")))
        written.append(head + write_arguments(style.notation, arguments, own) + own(style.tail))
    return own(style.trigger + style.opening) + own(style.separator or "").join(written) + own(style.closing)
