"""The tools of one request: reading calls from an answer, and the grammar that makes a model write them."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.text.chat.argument_rules import ANY_TEXT, ArgumentRules, literal
from minillm.text.chat.arguments import JSON, MALFORMED, read_arguments, write_arguments
from minillm.text.chat.dialects import QWEN_XML, CallStyle, tags_in
from minillm.text.grammar.schema_options import Schema
from minillm.text.grammar.schemas import parsed_schema, reading_schema, schema_rule

_OPEN_ENDED = {"patternProperties", "propertyNames", "$ref", "anyOf", "oneOf", "allOf"}
_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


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
            function["name"]: dict(parameters) if isinstance(parameters := function.get("parameters"), Mapping) else {}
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
        calls = []
        with reading_schema():
            for name, parameters in self._schemas.items():
                root = _closed(parsed_schema(parameters) if parameters.keys() - {"title", "description"} else {})
                arguments = ArgumentRules(style.notation, root, rules).arguments()
                calls.append(f"{literal(style.head.replace('NAME', name))} {arguments}")
        more = f"({literal(style.separator or '')} call)*" * self._several
        rules += [f"call: ({' | '.join(calls)}) {literal(style.tail)}"]
        rules += [f"calls: {literal(style.opening)} call {more} {literal(style.closing)}"]
        start = f"{literal(style.before + style.trigger)} calls"
        if self._required:
            pass
        elif schema is not None:
            start += f" | {literal(content_opening)} answer\nanswer: {schema_rule(schema)}"
        elif style.trigger:
            start = f"TEXT | lead calls\nTEXT: {ANY_TEXT}\nlead[lazy]: TEXT {literal(style.trigger)}"
        else:
            start += r" | /[^{\s](.|\n)*/"
        return "\n".join([f"start: {start}", *rules])

    def parse(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls that a text begins with, and the text from where they end."""
        calls, ends = [], [0]
        while found := self._next_call(text, self._skip(text, ends[-1])):
            calls.append(found[0])
            ends.append(found[1])
        if calls and self._continues_a_call(text[ends[-1] :]):
            del calls[-1], ends[-1]
        return calls if self._several else calls[:1], text[self._skip(text, ends[-1]) :] if calls else text

    def _continues_a_call(self, rest: str) -> bool:
        """A stray bracket, quote or tag ends a call early, and leaves some of its arguments behind it."""
        rest = rest.partition(self.style.trigger)[0] if self.style.trigger else rest
        opening, closing = "()" if self.style.notation == "python" else "{}"
        unopened = rest.count(closing) > rest.count(opening) and re.search(r"\w", re.sub("<[^<>]*>", "", rest))
        return bool(unopened or "</parameter>" in rest or re.match(r'[\s,}\]]*"[^"]*"\s*:', rest))

    def _skip(self, text: str, start: int) -> int:
        return found.end() if (found := self._between.match(text, start)) else start

    def _next_call(self, text: str, start: int) -> tuple[ToolCall, int] | None:
        with suppress(*MALFORMED):
            name, arguments, end = self._read(text, start)
            if isinstance(arguments, dict):
                schema = self._schemas[name]
                takes_others = any(map(schema.get, (*_OPEN_ENDED, "required", "additionalProperties")))
                # Small models fill the empty arguments of a tool that takes none, most often under an empty name.
                if schema.get("properties") == {} and not takes_others:
                    arguments = {}
                written = json.dumps({} if arguments == {"": {}} else arguments, ensure_ascii=False, allow_nan=False)
                # Python's escapes leave the halves of a surrogate pair apart. Half a character is an error.
                return ToolCall(name, written.encode("utf-16", "surrogatepass").decode("utf-16")), end
        return None

    def _read(self, text: str, start: int) -> tuple[str, Any, int]:
        if text.startswith("{", start):  # its keys may come in any order
            call, end = JSON.raw_decode(text, start)
            keys = call.keys() - {"name", "id", "type"}
            arguments = call[min(keys)] if keys else {}
            listed = {} if arguments else self._schemas[call["name"]].get("properties", {})
            if keys not in (set(), {"arguments"}, {"parameters"}) or call.keys() & {"id", "type"} & listed.keys():
                raise ValueError("some arguments are out of place")
            return call["name"], JSON.decode(arguments) if isinstance(arguments, str) else arguments, end
        style = QWEN_XML if self.style.trigger == QWEN_XML.trigger else self.style  # Qwen's models know both
        names = "|".join(map(re.escape, sorted(self._schemas, key=len, reverse=True)))
        pattern = (style.heads or re.escape(style.head.strip())).replace("NAME", f"({names})")
        if not (head := re.compile(pattern).match(text, start)):
            raise ValueError("no tool is named")
        arguments, end = read_arguments(style.notation, text, head.end(), _closed(self._schemas[head[1]]))
        if not (tail := re.compile(rf"\s*{re.escape(_first_mark(style.tail))}").match(text, end)):
            raise ValueError("the call does not end")
        return head[1], arguments, tail.end()


def _first_mark(tail: str) -> str:
    return tail[: tail.index(">") + 1] if tail.startswith("<") else tail[:1]


def _closed(parameters: Schema) -> Schema:
    """A function takes no arguments but those that its schema lists, even if that is none."""
    return ({"type": "object"} if parameters.keys() & _OPEN_ENDED else _NO_PARAMETERS) | parameters


def write_calls(style: CallStyle, calls: Sequence[Mapping[str, Any]], own: Callable[[str], str]) -> str:
    """As the model would have. `own` marks the style's own text, as against the calls'."""
    written = []
    for function in (call.get("function", call) for call in calls):
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        head = function["name"].join(map(own, style.head.split("NAME")))
        written.append(head + write_arguments(style.notation, arguments, own) + own(style.tail))
    return own(style.trigger + style.opening) + own(style.separator or "").join(written) + own(style.closing)
