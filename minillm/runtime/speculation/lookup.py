"""Prompt lookup: where the text repeats itself, guess that it goes on as it did before."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from minillm.runtime.speculation.drafter import Guess

_LONGEST_MATCH = 12  # longer matches count as this long
_LONGEST_COPY = 32
_PLACES_TRIED = 8
_MEMORY = 0.9  # how much of its record a match length keeps at each new outcome


class PromptLookup:
    """Every token shows for free whether the guess would have been right, drafted or not.

    That gives a running chance of success for each length of match.
    """

    def __init__(self, related: Sequence[int], prompt: Sequence[int]) -> None:
        """`related` is other text to look in."""
        self._tokens, self._start = [*related, *prompt], len(related)
        self._places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # the positions that follow a pair
        for place in range(2, len(self._tokens)):
            self._places[self._tokens[place - 2], self._tokens[place - 1]].append(place)
        self._source = self._matched = 0  # the guess is at `source`, after `matched` tokens that equal the last ones
        self._chance = [max(0, 1 - 2.5 / (length + 1)) for length in range(_LONGEST_MATCH + 1)]

    def _push(self, token: int) -> None:
        tokens = self._tokens
        right = self._matched > 0 and tokens[self._source] == token
        if self._matched:
            self._chance[self._matched] = _MEMORY * self._chance[self._matched] + (1 - _MEMORY) * right
        if len(tokens) >= 2:
            self._places[tokens[-2], tokens[-1]].append(len(tokens))
        tokens.append(token)
        places = self._places.get(tuple(tokens[-2:]), [])[: -_PLACES_TRIED - 1 : -1]
        self._source = max([self._source + 1] * right + places, key=self._match_length, default=0)
        self._matched = self._match_length(self._source)

    def _match_length(self, place: int) -> int:
        length, limit = 0, min(place, _LONGEST_MATCH)
        while length < limit and self._tokens[place - 1 - length] == self._tokens[-1 - length]:
            length += 1
        return length

    def guesses(self, history: Sequence[int]) -> Iterator[Guess]:
        """`history` only ever grows."""
        for token in history[len(self._tokens) - self._start :]:
            self._push(token)
        # What is copied runs on into the guesses themselves, which repeats it.
        copied = cycle(self._tokens[self._source : self._source + _LONGEST_COPY]) if self._matched else ()
        for length, token in enumerate(islice(copied, _LONGEST_COPY), self._matched):
            yield Guess(token, self._chance[min(length, _LONGEST_MATCH)])
