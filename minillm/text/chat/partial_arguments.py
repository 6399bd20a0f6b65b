"""Reads the arguments of a call that is still being written, by closing a copy of what is open."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex

from minillm.text.chat.arguments import JSON, MALFORMED, TAGGED, argument_options, read_arguments
from minillm.text.chat.dialects import GEMMA_QUOTE, Notation
from minillm.text.grammar.schema_options import Schema

_CLOSERS = {"{": "}", "[": "]"}
_ESCAPED = r"(?P<quote>QUOTES)(?:[^\\]|\\.)*?(?:(?P=quote)|(?P<unclosed>\\?\Z))|[][{}(),]"
_GEMMA_STRING = rf"(?P<quote>{regex.escape(GEMMA_QUOTE)}).*?(?:(?P=quote)|(?P<unclosed>\Z))"
# Each notation's strings and brackets, and what closes the bracket that its head has opened.
_SYNTAX = {
    "json": (_ESCAPED.replace("QUOTES", '"'), ""),
    "python": (_ESCAPED.replace("QUOTES", "\"{3}|'{3}|[\"']"), ")"),
    "gemma": (_GEMMA_STRING + "|" + _ESCAPED.replace("QUOTES", '"'), "}"),
}
# The ends of a text that the next characters may turn into an escape, a closing quote or the call's last tags.
_UNSETTLED = regex.compile(r"""(?r)(?:\\.{0,2}|<[|"]{0,3}|["']{1,2})\Z""", regex.DOTALL)
_LAST_TAGS_CHARACTERS = 40


def arguments_so_far(notation: Notation, text: str, schema: Schema) -> Any:
    """Each value is final, but for the last, which may grow. Text that cannot begin arguments raises `MALFORMED`."""
    if notation in TAGGED:
        return _tagged_so_far(notation, text, schema)
    for closed in _closings(notation, text):
        with suppress(*MALFORMED):
            return read_arguments(notation, closed, 0, schema)[0]
    raise ValueError("these are no arguments")


def _closings(notation: Notation, text: str) -> Iterator[str]:
    """The text with its brackets closed: within the string that it ends in, and after its last whole value."""
    pattern, closers = _SYNTAX[notation]
    end, closers_there = 0, closers
    for found in regex.finditer(pattern, text, regex.DOTALL):
        if found["unclosed"] is not None:
            yield (
                text[: found.end("quote")]
                + _UNSETTLED.sub("", text[found.end("quote") :], 1)
                + found["quote"]
                + closers
            )
        elif found[0] == "(":  # only its end tells a tuple from a value in parentheses
            yield text
            break
        elif found[0] in _CLOSERS:
            closers = _CLOSERS[found[0]] + closers
            end, closers_there = found.end(), closers
        elif found[0] == ",":
            end, closers_there = found.start(), closers
        elif not found["quote"] and not (closers := closers[1:]):
            yield text[: found.end()]
            return
    yield text[:end] + closers_there


def _tagged_so_far(notation: Notation, text: str, schema: Schema) -> Any:
    """A bare value is read before its end only where the schema says what it is."""
    tags, (arguments, end) = TAGGED[notation], read_arguments(notation, text, 0, schema)
    if not (opened := tags.opening.match(text, end)) or (name := opened[1].strip()) in arguments:
        return arguments
    raw, kinds = text[opened.end() :], {option.get("type") for option in argument_options(name, schema)}
    if (tag := raw.find("<", -_LAST_TAGS_CHARACTERS)) >= 0:
        raw = raw[:tag]
    if kinds == {"string"} or (kinds == {"string", "null"} and len(raw.strip()) > len("null")):
        return arguments | {name: raw.removesuffix(tags.padding)}
    if kinds <= {"array", "object", "null"}:
        for closed in _closings("json", raw):
            with suppress(*MALFORMED):
                return arguments | {name: JSON.decode(closed)}
    return arguments
