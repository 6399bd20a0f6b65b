"""What holds an answer to a schema or to its tools: a grammar while it is written, and a check once it has ended."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from minillm.errors import AnswerError, InputError
from minillm.text.chat.argument_rules import ANY_TEXT, literal
from minillm.text.chat.dialects import NO_REASONING, ReasoningStyle
from minillm.text.chat.replies import Delta, Reply
from minillm.text.chat.tools import Toolbox
from minillm.text.grammar.schema_options import Schema
from minillm.text.grammar.schemas import each_field, parsed_schema, reading_schema, schema_rule

_BLAME_SECONDS = 1.0


class Value(NamedTuple):
    what: str
    schema: Schema
    text: str  # JSON


class Structure:
    def __init__(
        self,
        schema: Mapping[str, Any] | str | None,
        toolbox: Toolbox | None = None,
        reply: Callable[[], Reply] | None = None,
        reasoning: ReasoningStyle = NO_REASONING,
        thinks: bool = False,
        opened: bool = False,
    ) -> None:
        """If the model `thinks`, it may reason freely first. The prompt may have `opened` its reasoning."""
        with reading_schema():
            self._schema = None if schema is None else parsed_schema(schema)
        self._toolbox, self._reply, self._reasoning = toolbox, reply, reasoning
        self.thinks, self._opened = thinks, opened

    def grammars(self) -> list[str]:
        """Lark for the answer. Where it is either a call or JSON, a second is for the JSON alone.

        Offered only those two, a model that wants prose would take the call for ever.
        """
        toolbox, style, schema = self._toolbox, self._reasoning, self._schema
        opening = style.content_opening * style.headers
        starts = [toolbox.start(schema, opening, style.opening * self.thinks)] if toolbox else []
        if schema is not None and not (toolbox and toolbox.required):
            starts.append(f"{literal(opening)} answer\nanswer: {schema_rule(schema)}")
        if not self.thinks:
            return [f"start: {start}" for start in starts]
        thought = f"thought[lazy]: {'' if self._opened else literal(style.opening)} {ANY_TEXT} {literal(style.closing)}"
        is_free = toolbox and not toolbox.required and schema is None
        pause = literal(style.resumption) or ("" if is_free else r"/\s{1,4}/?")
        return [f"start: (thought {pause}){'?' * (not self._opened)} rest\n{thought}\nrest: {each}" for each in starts]

    def _parts(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Each field and each tool, with what writes a grammar for it alone, to find the one that is at fault."""
        if self._schema is not None:
            for name, alone in each_field(self._schema):
                yield f"the field {name!r:.100}", partial(_alone, alone)
        if self._toolbox:
            yield from self._toolbox.parts()

    def values(self, text: str) -> list[Value]:
        """What a finished text holds that must fit a schema."""
        reply, toolbox = self._reply and self._reply(), self._toolbox
        _, content, calls = reply.push(text, final=True) if reply else Delta("", text, [])
        if toolbox and ((toolbox.required and not calls) or (reply and reply.left_a_call)):
            raise AnswerError("the model wrote a tool call that can be read in two ways, or not at all; try again")
        if toolbox and calls:
            return [Value(f"the call of {name!r}", toolbox.held_to(name), arguments) for name, arguments in calls]
        return [Value("the answer", self._schema, content)] if self._schema else []

    def blame(self, error: InputError, attempt: Callable[[str], object]) -> InputError:
        """The error with the tool and field that cause it by themselves. `attempt` compiles a grammar."""
        deadline = time.monotonic() + _BLAME_SECONDS
        for place, grammar in takewhile(lambda _: time.monotonic() < deadline, self._parts()):
            try:
                attempt(grammar())
            except InputError as own:
                if _cause(own) == _cause(error):
                    return InputError(f"in {place}, {own}")
        return error


def _alone(schema: Schema) -> str:
    return f"start: {schema_rule(schema)}"


def _cause(error: InputError) -> str:
    """Without what says where in a grammar it arose."""
    return re.sub(r"\d+", "", str(error))[:60]
