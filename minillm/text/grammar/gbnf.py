r"""Reads GBNF, llama.cpp's notation for grammars, into a graph.

llguidance 1.9 has a reader, in `gbnf_to_lark`, but it fails on `"\u00e9"`, on `[a\-z]` and on tokens such as `<think>`,
and its `.` matches no line break.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from minillm.errors import InputError
from minillm.text.tokenizer import Tokenizer

_BLANK = re.compile(r"(?:[ \t]|#[^\r\n]*)*")
_BLANK_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*")
_CHARACTER = re.compile(r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\"\[\]-])|[^\\]')
_REPEAT = r"[*+?]|\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}"
_IDS = r"[0-9]{1,9}(?:-[0-9]{1,9})?"
_LAST_CHARACTER = 0x10FFFF


@dataclass(eq=False)
class Node:
    kind: Literal["characters", "tokens", "sequence", "choice", "repeat", "reference"]
    parts: Sequence["Node"] = ()  # a reference's one part is the rule that it names
    ranges: Sequence[tuple[int, int]] = ()  # of characters or tokens, with both ends
    negated: bool = False
    least: int = 0
    most: int | None = None


def read_gbnf(source: str, tokenizer: Tokenizer) -> Node:
    """The root rule."""
    try:
        return _Reader(source, tokenizer).root()
    except RecursionError:
        raise InputError("the grammar's parentheses are nested too deeply") from None


class _Reader:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._source, self._tokenizer, self._at = source, tokenizer, 0
        self._references: list[tuple[Node, str]] = []

    def root(self) -> Node:
        rules, root = {}, self._reference("root")
        self._take(_BLANK_LINES)
        while self._at < len(self._source):
            name = (self._take(r"([\w-]+)[ \t]*::=") or self._fail("expected a rule, such as root ::= ..."))[1]
            rules[name] = self._choice(_BLANK)
            if not self._take(r"[\r\n]|\Z"):
                self._fail("expected the end of the rule")
            self._take(_BLANK_LINES)
        for node, name in self._references:
            if name not in rules:
                raise InputError(f"the grammar has no rule named {name[:80]!r}")
            node.parts = [rules[name]]
        return root

    def _choice(self, blank: re.Pattern[str]) -> Node:
        """`blank` says whether a line's end is white space, as it is between parentheses."""
        options: list[Node] = []
        while not options or self._take(r"\|"):
            self._take(_BLANK_LINES)
            items: list[Node] = []
            while True:
                if items and (repeat := self._take(_REPEAT)):
                    items[-1] = self._repeat(items[-1], repeat)
                elif item := self._item():
                    items.append(item)
                else:
                    break
                self._take(blank)
            options.append(items[0] if len(items) == 1 else Node("sequence", items))
        return options[0] if len(options) == 1 else Node("choice", options)

    def _repeat(self, item: Node, found: re.Match[str]) -> Node:
        if found[1] is None:
            return Node("repeat", [item], least=int(found[0] == "+"), most=1 if found[0] == "?" else None)
        least = int(found[1])
        most = int(found[3]) if found[3] else None if found[2] else least
        if most is not None and most < least:
            self._fail(f"the counts in {found[0]} are out of order")
        return Node("sequence") if most == 0 else Node("repeat", [item], least=least, most=most)

    def _item(self) -> Node | None:
        found = self._take(r'["(.]|\[\^?|!?<|[\w-]+')
        match found[0] if found else "":
            case "":
                return None
            case '"':
                codes = []
                while not self._take('"'):
                    codes.append(self._character())
                return Node("sequence", [Node("characters", ranges=[(code, code)]) for code in codes])
            case "[" | "[^" as opening:
                ranges = []
                while not self._take(r"\]"):
                    first = self._character()
                    ranges.append(self._range(first, self._character() if self._take(r"-(?!\])") else first))
                return Node("characters", ranges=ranges, negated=opening == "[^") if ranges else Node("sequence")
            case ".":
                return Node("characters", ranges=[(0, _LAST_CHARACTER)])
            case "(":
                group = self._choice(_BLANK_LINES)
                return group if self._take(r"\)") else self._fail("expected )")
            case "<" | "!<" as opening:
                return Node("tokens", ranges=self._tokens(), negated=opening == "!<")
            case name:
                return self._reference(name)

    def _character(self) -> int:
        text = (self._take(_CHARACTER) or self._fail('expected a character, a known escape, or a closing " or ]'))[0]
        code = int(text[2:], 16) if len(text) > 2 else ord({r"\t": "\t", r"\r": "\r", r"\n": "\n"}.get(text, text[-1]))
        return min(code, _LAST_CHARACTER)

    def _tokens(self) -> list[tuple[int, int]]:
        if found := self._take(rf"\[({_IDS}(?:,{_IDS})*)\]>"):
            bounds = (part.split("-") for part in found[1].split(","))
            ranges = [self._range(int(ends[0]), int(ends[-1])) for ends in bounds]
            if max(ranges)[0] >= len(self._tokenizer):
                self._fail(f"token ids must be from 0 to {len(self._tokenizer) - 1}")
            return ranges
        text = "<" + (self._take(r"[^>]{0,256}>") or self._fail("expected >"))[0]
        ids = self._tokenizer.encode(text, special=True)
        return [(ids[0], ids[0])] if len(ids) == 1 else self._fail(f"{text} is not one token of this model")

    def _range(self, first: int, last: int) -> tuple[int, int]:
        return (first, last) if first <= last else self._fail("a range ends before it starts")

    def _reference(self, name: str) -> Node:
        self._references.append((node := Node("reference"), name))
        return node

    def _take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._source, self._at):
            self._at = found.end()
        return found

    def _fail(self, reason: str) -> NoReturn:
        line, ahead = self._source.count("\n", 0, self._at) + 1, self._source[self._at : self._at + 20]
        raise InputError(f"the grammar is neither GBNF nor Lark: {reason} (line {line}, before {ahead!r})")
