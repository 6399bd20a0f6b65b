"""Decides how many guesses a step takes, and from which drafter, by what they would cost and how likely they are."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from weakref import WeakKeyDictionary

from minillm.runtime import sequence as sequences
from minillm.runtime.request import Request
from minillm.runtime.speculation.drafter import Drafter, Guess
from minillm.runtime.speculation.lookup import PromptLookup

LARGEST_STEP = 16  # tokens, with guesses
_MARGIN = 0.04  # taken off each guess's chance, which keeps bets that barely break even off the table
_SURE_COPY = 0.7  # the chance from which a lookup, which is free, is preferred to a model
# Beside what it has won, a model may lose this share of the time, which it saves up for a trial. The bounds on its
# credit count steps of one token.
_ALLOWANCE, _TRIAL, _MOST_CREDIT = 0.01, 2.5, 20


class StepPrices:
    """Seconds for a step of n tokens: the picker's prediction, at the pace that this machine has lately kept.

    Steps of one or two tokens wait on memory and larger ones on arithmetic, so they have paces of their own.
    """

    def __init__(self, predicted: Sequence[float]) -> None:
        self._predicted, self._paces = predicted, [1.0] * 3

    def __getitem__(self, tokens: int) -> float:
        return self._predicted[tokens] * self._paces[min(tokens, 3) - 1]

    def learn(self, tokens: int, seconds: float) -> None:
        own = min(tokens, 3) - 1
        self._paces[own] *= min(max(seconds / self[tokens], 0.7), 1.4) ** 0.25  # an interrupted step counts for little
        self._paces = [pace + 0.02 * (self._paces[own] - pace) for pace in self._paces]  # or one could stay stale


class Speculator:
    def __init__(self, predicted: Sequence[float], model: Drafter | None = None) -> None:
        """`predicted` has the seconds of a step by its tokens, up to LARGEST_STEP."""
        self.prices, self.model = StepPrices(predicted), model
        self._lookups: WeakKeyDictionary[Request, PromptLookup] = WeakKeyDictionary()
        self._chances = deque([0.4, 0.6, 0.95], maxlen=24)  # of the model's latest guesses
        self._guess_seconds = 0.0  # that one of them takes
        self._spent = 0.0  # on them, for the coming step
        self._credit = _TRIAL
        self._debt = 0.0  # seconds that the model took to read prompts. They are charged only if its guesses then fail.
        self._yield = 1.0  # tokens that one request has lately got in the time of a one-token step

    def draft(self, request: Request, sequence: sequences.Sequence, size: int, limit: int) -> list[int]:
        """Up to `limit` guesses, for a step that has `size` tokens so far."""
        if (limit := min(limit, LARGEST_STEP - size)) < 1:
            return []
        if request not in self._lookups:
            self._lookups[request] = PromptLookup(request.related, request.history[: request.prompt_tokens])
            request.related = []
        copies = self._lookups[request].guesses(request.history)
        first = list(islice(copies, 1))
        if self.model and self._credit > 0 and not (first and first[0].chance >= _SURE_COPY):
            return self._choose(self._timed(self.model.guesses(request, sequence), size), size, limit)
        return self._choose(chain(first, copies), size, limit) if first else []

    def _rate(self, size: int) -> float:
        """The tokens that a second is worth."""
        return max(self._yield, 1) / self.prices[1] if size == 1 else size / self.prices[size]

    def _choose(self, guesses: Iterable[Guess], size: int, limit: int) -> list[int]:
        """As many as give the most tokens, less those that their time could have given."""
        draft, survival, expected, best, rate = [], 1.0, 0.0, (0.0, 0), self._rate(size)
        for token, chance in islice(guesses, limit):
            draft.append(token)
            survival *= chance
            if survival <= _MARGIN:
                break
            expected += survival - _MARGIN
            best = max(best, (expected - rate * (self.prices[size + len(draft)] - self.prices[size]), len(draft)))
        return draft[: best[1]]

    def _timed(self, guesses: Iterator[Guess], size: int) -> Iterator[Guess]:
        """A model's guesses, for as long as one more is likely to repay the work of making it."""
        survival, rate = 1.0, self._rate(size)
        for tokens in range(size, LARGEST_STEP):
            larger = range(tokens + 1, min(tokens + 2, LARGEST_STEP) + 1)
            price = _MARGIN + rate * min((self.prices[n] - self.prices[tokens]) / (n - tokens) for n in larger)
            worth = sum(max(0, survival * chance - price) for chance in self._chances) / len(self._chances)
            if worth < rate * self._guess_seconds and tokens > 1:  # a lone request's first guess keeps it all measured
                return
            began = time.perf_counter()
            guess = next(guesses, None)
            seconds = time.perf_counter() - began
            if guess is None:
                return
            own = min(seconds, 2 * self._guess_seconds or self.prices[1] / 4)  # a first guess may also read a prompt
            self._spent, self._debt = self._spent + own, self._debt + seconds - own
            self._guess_seconds += 0.2 * (own - self._guess_seconds)
            self._chances.append(guess.chance)
            survival *= guess.chance
            yield guess

    def learn(self, size: int, guessed: int, accepted: int, seconds: float) -> None:
        """From a step of `size` tokens and some guesses."""
        spent, self._spent, won = self._spent, 0.0, 0.0
        if size + guessed <= LARGEST_STEP:
            self.prices.learn(size + guessed, seconds)
            plain, taken = self.prices[size], self.prices[size + guessed] + spent
            won = plain * (1 + accepted / size) - taken if spent else 0
            if size == 1:
                self._yield += 0.05 * (1 + accepted - self._yield * taken / plain)
        if self.model:
            self._credit += (won + _ALLOWANCE * seconds * (self._credit < _TRIAL)) / self.prices[1]
            if self._credit <= 0:
                self._credit, self._debt = self._credit - self._debt / self.prices[1], 0
            elif self._credit > _MOST_CREDIT:
                self._credit, self._debt = _MOST_CREDIT, 0

    def forget(self, request: Request) -> None:
        """A finished generation may be kept, and its index is large."""
        self._lookups.pop(request, None)
