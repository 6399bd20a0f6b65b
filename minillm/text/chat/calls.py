"""Reads tool calls from a model's text: whole, with the slips that have one reading, and while they are written."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import regex

from minillm.text.chat.arguments import JSON, MALFORMED, MEMBERS, TAGGED, could_close_earlier, read_arguments
from minillm.text.chat.dialects import HERMES, QWEN_XML, CallStyle, tags_in
from minillm.text.chat.partial_arguments import arguments_so_far
from minillm.text.grammar.schema_options import Schema

_OPEN_ENDED = {"patternProperties", "propertyNames", "$ref", "anyOf", "oneOf", "allOf"}
_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
_OBJECT_HEAD = r'\{\s*"name"\s*:\s*"NAME"\s*,\s*"(?:arguments|parameters)"\s*:'
_CLOSER = re.compile(r"<[^<>]+>|[])}]")
_PROSE = re.compile(r"\w[\w']*[.,:!?]?\s")
# A bare value may have been closed with the wrong tag, and a blank line may be where its tag was to stand.
_DOUBTFUL_END = re.compile(r"(?:</[^<>]*>?\s*|\n\n)\Z")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallReader:
    def __init__(self, style: CallStyle, schemas: Mapping[str, Schema], several: bool) -> None:
        self.style, self.schemas, self.several = style, schemas, several
        self._closing_tags = tags_in(style.tail, style.closing)
        marks = [*filter(None, [style.trigger]), *self._closing_tags, ";", *",[]" * bool(style.opening)]
        self._between = re.compile(rf"(?:{'|'.join(map(re.escape, marks))}|\s)*")
        self._names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True))) or "(?!)"
        self._styles = (HERMES, QWEN_XML) if style.tail in (HERMES.tail, QWEN_XML.tail) else (style,)  # Qwen knows both

    def _head_of(self, style: CallStyle) -> str:
        pattern = _OBJECT_HEAD if style.head.lstrip().startswith("{") else style.heads or re.escape(style.head.strip())
        return pattern.replace("NAME", f"(?P<name>{self._names})")

    @cached_property
    def _heads(self) -> list[tuple[CallStyle, "regex.Pattern[str]"]]:
        return [(style, regex.compile(self._head_of(style))) for style in self._styles]

    def _head_at(self, text: str, start: int, partial: bool = False) -> "tuple[CallStyle, regex.Match[str]] | None":
        found = ((style, head.match(text, start, partial=partial)) for style, head in self._heads)
        return next(((style, head) for style, head in found if head), None)

    @cached_property
    def openings(self) -> "regex.Pattern[str]":
        """Where a call may begin, with its trigger or without. The group `sure` is what only a call begins with."""
        style = self.style
        bare = [self._head_of(each) for each in self._styles if each.head.strip() != "NAME"]
        sure = [re.escape(style.trigger)] * bool(style.trigger)
        if QWEN_XML in self._styles:
            sure.append(rf"{bare.pop()}\s*(?:<parameter=|</function>)")
        others = [rf"{re.escape(style.opening)}\s*{head}" if style.opening else head for head in bare]
        return regex.compile("|".join([f"(?P<sure>{'|'.join(sure) or '(?!)'})", *others]))

    def starts_call(self, text: str, partial: bool = False) -> bool:
        """Whether it begins by naming a tool or, with `partial`, may yet do so."""
        return bool(self._head_at(text, self._skip(text, 0), partial))

    def parse(self, text: str, cut: bool = False) -> tuple[list[ToolCall], str]:
        """The calls that a text begins with, and the text from where they end.

        A text that a limit has `cut` loses its unfinished call. In any other, the last call may lack a closer.
        """
        calls, ends = self._whole_calls(text)
        if not cut and (mended := self._mended(text[self._skip(text, ends[-1]) :])):
            calls.append(mended)
            ends.append(len(text))
        if calls and self._continues_a_call(text[ends[-1] :]):
            del calls[-1], ends[-1]
        rest = text[self._skip(text, ends[-1]) :] if calls else text
        return calls if self.several else calls[:1], self._without_unfinished(rest, bool(calls)) if cut else rest

    def is_meant(self, text: str, cut: bool) -> bool:
        """Whether a text with no trigger is a call, and not prose that shows one: it is closed, or it ends the turn."""
        calls, rest = self.parse(text, cut)
        return not rest or (bool(calls) and any(tag in text.removesuffix(rest) for tag in self._closing_tags))

    def begun(self, text: str) -> list[ToolCall]:
        """The calls in a text that goes on. The last has the start of its arguments, and never their closing brace.

        What follows may still show that one to be malformed. The others are certain.
        """
        calls, ends = self._whole_calls(text)
        if (self.several or not calls) and (unfinished := self._unfinished(text, self._skip(text, ends[-1]))):
            return [*calls, unfinished]
        calls = calls if self.several else calls[:1]
        return [*calls[:-1], *(last._replace(arguments=last.arguments[:-1]) for last in calls[-1:])]

    def _whole_calls(self, text: str) -> tuple[list[ToolCall], list[int]]:
        calls, ends = [], [0]
        while found := self._next_call(text, self._skip(text, ends[-1])):
            calls.append(found[0])
            ends.append(found[1])
        return calls, ends

    def _unfinished(self, text: str, start: int) -> ToolCall | None:
        if found := self._head_at(text, start):
            (style, head), name = found, found[1]["name"]
            with suppress(*MALFORMED):
                arguments = arguments_so_far(style.notation, text[head.end() :], closed(self.schemas[name]))
                return ToolCall(name, self._call(name, arguments).arguments.rstrip("]}").removesuffix('"'))
        return None

    def _without_unfinished(self, rest: str, follows_call: bool) -> str:
        trigger, start = self.style.trigger, self._skip(rest, 0)
        found = self._head_at(rest, start, partial=True)
        if found and (not rest[found[1].end() :].strip() or self._unfinished(rest, start)):
            return ""
        if (follows_call or (trigger and trigger in rest[:start])) and not _PROSE.match(rest, start):
            return ""
        before, again, after = rest.rpartition(trigger) if trigger else ("", "", "")
        return before if again and not _PROSE.match(after.lstrip()) else rest

    def _continues_a_call(self, rest: str) -> bool:
        """A stray bracket, quote or tag ends a call early, and leaves some of its arguments behind it."""
        if self.starts_call(rest):
            return False
        rest = rest.partition(self.style.trigger)[0] if self.style.trigger else rest
        opening, closing = "()" if self.style.notation == "python" else "{}"
        unopened = rest.count(closing) > rest.count(opening) and re.search(r"\w", re.sub("<[^<>]*>", "", rest))
        tagged = any(tags.closing in rest for tags in TAGGED.values())
        return bool(unopened or tagged or re.match(r'[\s,}\]]*"[^"]*"\s*:', rest))

    def _mended(self, text: str) -> ToolCall | None:
        """The call that is the whole text but for one of the closers at its end, if that can go in only one place."""
        if found := self._head_at(text, 0):
            for whole in _with_a_closer(found[0], text):
                if (read := self._next_call(whole, 0)) and self._skip(whole, read[1]) == len(whole):
                    name, arguments = call = read[0]
                    nested = found[0].notation in ("json", "gemma")  # where one brace closes values and calls alike
                    return None if nested and could_close_earlier(json.loads(arguments), self.schemas[name]) else call
        return None

    def _skip(self, text: str, start: int) -> int:
        return found.end() if (found := self._between.match(text, start)) else start

    def _next_call(self, text: str, start: int) -> tuple[ToolCall, int] | None:
        with suppress(*MALFORMED):
            name, arguments, end = self._read(text, start)
            return self._call(name, arguments), end
        return None

    def _call(self, name: str, arguments: Any) -> ToolCall:
        if not isinstance(arguments, dict):
            raise TypeError("the arguments have no names")
        schema = self.schemas[name]
        takes_others = any(map(schema.get, (*_OPEN_ENDED, "required", "additionalProperties")))
        # Small models fill the empty arguments of a tool that takes none, most often under an empty name.
        if schema.get("properties") == {} and not takes_others:
            arguments = {}
        written = json.dumps({} if arguments == {"": {}} else arguments, ensure_ascii=False, allow_nan=False)
        # Python's escapes leave the halves of a surrogate pair apart. Half a character is an error.
        return ToolCall(name, written.encode("utf-16", "surrogatepass").decode("utf-16"))

    def _read(self, text: str, start: int) -> tuple[str, Any, int]:
        if text.startswith("{", start):  # its keys may come in any order
            call, end = JSON.raw_decode(text, start)
            keys = call.keys() - {"name", "id", "type"}
            arguments = call[min(keys)] if keys else {}
            listed = {} if arguments else self.schemas[call["name"]].get("properties", {})
            if keys not in (set(), {"arguments"}, {"parameters"}) or call.keys() & {"id", "type"} & listed.keys():
                raise ValueError("some arguments are out of place")
            return call["name"], JSON.decode(arguments) if isinstance(arguments, str) else arguments, end
        if not (found := self._head_at(text, start)):
            raise ValueError("no tool is named")
        style, head = found
        arguments, end = read_arguments(style.notation, text, head.end(), closed(self.schemas[head["name"]]))
        if not (tail := re.compile(rf"\s*{re.escape(_first_mark(style.tail))}").match(text, end)):
            raise ValueError("the call does not end")
        return head["name"], arguments, tail.end()


def _with_a_closer(style: CallStyle, text: str) -> Iterator[str]:
    """The text with each closer in turn, from the last, for as long as it ends in those that follow that one."""
    is_json, stem = style.notation == "json", text
    for closer in reversed(
        _CLOSER.findall(("" if is_json else MEMBERS[style.notation][1]) + style.tail + style.closing)
    ):
        ends_value = style.notation in TAGGED and closer == TAGGED[style.notation].closing
        # JSON's arguments must have closed, since nothing else shows that they are all there. Nor does anything
        # but its one last tag in GLM's style.
        doubtful = closer == style.tail + style.closing or (ends_value and _DOUBTFUL_END.search(stem[-100:]))
        if stem.rstrip().endswith("}") if is_json else not doubtful:
            yield stem + closer + text[len(stem) :]
        if stem.rstrip().endswith(closer):
            stem = stem.rstrip().removesuffix(closer)
        elif not (is_json and closer.startswith("<")):
            return


def _first_mark(tail: str) -> str:
    return found[0] if (found := re.search(r"<[^<>]+>|```|\S", tail)) else ""


def closed(parameters: Schema) -> Schema:
    """A function takes no arguments but those that its schema lists, even if that is none."""
    return ({"type": "object"} if parameters.keys() & _OPEN_ENDED else _NO_PARAMETERS) | parameters
