"""Finds special tokens in a text, before the rest is merged."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

_SPACES = re.compile(r"\s*", re.ASCII)


class Match(NamedTuple):
    start: int
    end: int
    token: int


class SpecialFinder:
    """As in llama.cpp, the longest token takes all its places first, wherever they are, and then the next longest."""

    def __init__(self, ids: Mapping[str, int], eat_spaces: Collection[int] = ()) -> None:
        self._ids = ids
        self._eat_spaces = eat_spaces  # The tokens that swallow the white space after them.
        self._lengths: dict[str, set[int]] = defaultdict(set)  # By first two characters.
        for text in filter(None, ids):
            self._lengths[text[:2]].add(len(text))

    def find(self, text: str, allowed: Callable[[int, int], bool]) -> list[Match]:
        """The tokens for which `allowed(token, start)` holds, in order, none overlapping."""
        matches = []
        taken = bytearray(len(text) + 1)
        for special in sorted(self._present(text), key=lambda each: (-len(each.encode()), self._ids[each])):
            token, start = self._ids[special], 0
            while (start := text.find(special, start)) >= 0:
                end = start + len(special)
                if (clash := taken.find(1, start, end)) >= 0:
                    start = taken.find(0, clash)
                elif not allowed(token, start):
                    start += 1
                else:
                    if token in self._eat_spaces and (spaces := _SPACES.match(text, end)):
                        clash = taken.find(1, end, spaces.end())
                        end = spaces.end() if clash < 0 else clash
                    matches.append(Match(start, end, token))
                    taken[start:end] = b"\1" * (end - start)
                    start = end
        return sorted(matches)

    def _present(self, text: str) -> set[str]:
        """The special tokens in the text, without a search for each: Gemma 3 has over six thousand."""
        present: set[str] = set()
        for head, lengths in self._lengths.items():
            if head in text:
                windows = set(re.findall(f"(?=({re.escape(head)}.{{0,{max(lengths)}}}))", text, re.DOTALL))
                for length in lengths:
                    present |= self._ids.keys() & {window[:length] for window in windows}
        return present
