"""Prompt lookup: where the text repeats itself, guess that it goes on as it did before."""

from collections import defaultdict
from collections.abc import Sequence

LONGEST_DRAFT = 15
EXTRA_TOKEN_COST = 0.25  # of one more token in a CPU step, as a share of a step of one token
_RECURRENT_MARGIN = 0.8  # a guess also costs a snapshot, and a wrong one has the right ones before it computed again
_LONGEST_MATCH = 12  # longer matches count as this long
_PLACES_TRIED = 8
_MEMORY = 0.9  # how much of its record a match length keeps at each new outcome


class PromptLookup:
    """Drafts tokens only while they are likely to repay their cost.

    Every token shows for free whether the guess would have been right, drafted or not. That gives a running chance of
    success for each length of match.
    """

    def __init__(self, prompt: Sequence[int], recurrent: bool = False) -> None:
        self._recurrent = recurrent
        self._tokens = list(prompt)
        self._places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # the positions that follow a pair
        for place in range(2, len(prompt)):
            self._places[prompt[place - 2], prompt[place - 1]].append(place)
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

    def draft(self, history: Sequence[int], limit: int) -> list[int]:
        """The guess that gives the most expected tokens for a step's time. `history` only ever grows."""
        for token in history[len(self._tokens) :]:
            self._push(token)
        draft: list[int] = []
        survival = expected = cost = 1.0
        while self._matched and len(draft) < min(limit, LONGEST_DRAFT):
            survival *= self._chance[min(self._matched + len(draft), _LONGEST_MATCH)]
            # The margin keeps bets that barely break even, which prose is full of, off the table.
            if survival / EXTRA_TOKEN_COST < expected / cost + 0.6 + _RECURRENT_MARGIN * self._recurrent:
                break
            expected, cost = expected + survival, cost + EXTRA_TOKEN_COST
            at = self._source + len(draft)
            draft.append(self._tokens[at] if at < len(self._tokens) else draft[at - len(self._tokens)])
        return draft
