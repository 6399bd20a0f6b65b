"""The tools of one request, and the grammar that makes a model call them."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.text.chat.argument_rules import ANY_TEXT, ArgumentRules, literal
from minillm.text.chat.arguments import write_arguments
from minillm.text.chat.calls import CallReader, closed
from minillm.text.chat.dialects import CallStyle
from minillm.text.grammar.schema_options import Schema
from minillm.text.grammar.schemas import each_field, is_enforced, parsed_schema, reading_schema, schema_rule

_ANY_ARGUMENTS: Schema = {"type": "object"}


class ToolChoice(NamedTuple):
    strict: Collection[str] = ()  # the tools whose arguments must fit their schemas
    required: bool = False
    only: str | None = None  # the one tool that may be called
    several: bool = True


class Toolbox(CallReader):
    def __init__(self, style: CallStyle, tools: Sequence[Any], choice: ToolChoice) -> None:
        """`tools` are as chat templates take them."""
        self._strict, self.required, only, several = choice
        functions = (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping))
        schemas = {
            function["name"]: dict(parameters) if isinstance(parameters := function.get("parameters"), Mapping) else {}
            for function in functions
            if isinstance(function, Mapping) and isinstance(function.get("name"), str)
            if only in (None, function["name"])
        }
        if not schemas and self.required:
            raise InputError(f"tool_choice names {only!r}, which is not among the tools")
        super().__init__(style, schemas, several and style.separator is not None and not only)
        self.constrains = self.required or not schemas.keys().isdisjoint(self._strict)
        self._unusable: set[str] = set()

    @cached_property
    def is_enforced(self) -> bool:
        """Whether a call that its grammar allows is sure to fit its schema."""
        return all(map(is_enforced, self.schemas.values()))

    def held_to(self, name: str) -> Schema:
        """The schema of a tool's arguments under a grammar."""
        if name in self._unusable:
            return _ANY_ARGUMENTS
        parameters = self.schemas[name]
        with reading_schema():
            return closed(parsed_schema(parameters) if parameters.keys() - {"title", "description"} else {})

    def start(self, schema: Mapping[str, Any] | str | None, content_opening: str = "", thought: str = "") -> str:
        """The body of a Lark rule, and the rules that it names: for calls whose arguments fit or, unless one is
        required, for an answer that fits `schema`. With no schema the answer is any text that opens no `thought`.
        """
        style, rules = self.style, list[str]()
        calls = [f"{literal(style.head.replace('NAME', name))} {self._arguments(name, rules)}" for name in self.schemas]
        more = f"({literal(style.separator or '')} call)*" * self.several
        rules += [f"call: ({' | '.join(calls)}) {literal(style.tail)}"]
        rules += [f"calls: {literal(style.opening)} call {more} {literal(style.closing)}"]
        start = f"{literal(style.before + style.trigger)} calls"
        if self.required:
            pass
        elif schema is not None:
            start += f" | {literal(content_opening)} answer\nanswer: {schema_rule(schema)}"
        elif style.trigger:
            text = ANY_TEXT + f" & ~({literal(thought)} {ANY_TEXT})" * bool(thought)
            start = f"TEXT | lead calls\nTEXT: {text}\nlead[lazy]: TEXT {literal(style.trigger)}"
        else:
            start += r" | /[^{\s](.|\n)*/"
        return "\n".join([start, *rules])

    def _arguments(self, name: str, rules: list[str]) -> str:
        """A faulty schema is no error in a tool that is only offered beside a strict one."""
        count = len(rules)
        try:
            return self._rule(self.held_to(name), rules)
        except InputError:
            if self.required or name in self._strict:
                raise
        del rules[count:]
        self._unusable.add(name)
        return self._rule(_ANY_ARGUMENTS, rules)

    def _rule(self, schema: Schema, rules: list[str]) -> str:
        with reading_schema():
            return ArgumentRules(self.style.notation, schema, rules).arguments()

    def parts(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Each field of each tool and then that tool, with what writes a grammar for it alone."""
        for name in (name for name in self.schemas if name not in self._unusable):
            for field, alone in each_field(self.schemas[name]):
                yield f"the field {field!r:.100} of the tool {name!r}", partial(self._alone, name, alone)
            yield f"the tool {name!r}", partial(self._alone, name, None)

    def _alone(self, name: str, schema: Schema | None) -> str:
        rules = list[str]()
        return "\n".join([f"start: {self._rule(schema or self.held_to(name), rules)}", *rules])


def write_calls(style: CallStyle, calls: Sequence[Mapping[str, Any]], own: Callable[[str], str]) -> str:
    """As the model would have. `own` marks the style's own text, as against the calls'."""
    written = []
    for function in (call.get("function", call) for call in calls):
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        head = function["name"].join(map(own, style.head.split("NAME")))
        written.append(head + write_arguments(style.notation, arguments, own) + own(style.tail))
    return own(style.trigger + style.opening) + own(style.separator or "").join(written) + own(style.closing)
