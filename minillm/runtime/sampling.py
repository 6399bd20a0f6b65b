"""From a row of logits to a token: bias, penalties, top-k, top-p, min-p, temperature, then one random draw."""

import random
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.backends.top_k import Cuts, Finder, largest, likeliest
from minillm.errors import InputError
from minillm.quant.maths import exps, log
from minillm.quant.weights import Floats
from minillm.runtime.sequence import check_finite
from minillm.runtime.settings import Settings

_BLOCK = 1024
_RIVALS = 40  # tokens that a guess weighs
_UNCUT = Cuts(top_p=1, min_p=0, temperature=1)
_UNIT = 2.0**40


class Logprob(NamedTuple):
    """A token's log-probability under the model, before any sampling option changes it."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


def _block_sums(weights: Floats) -> NDArray[np.int64]:
    """Of weights up to 1, in whole numbers, so that no machine's order of adding shows."""
    return np.add.reduceat((weights * _UNIT).astype(np.int64), np.arange(0, len(weights), _BLOCK))


def _total(weights: Floats) -> float:
    return int(_block_sums(weights).sum()) / _UNIT


def logprob(logits: Floats, token: int, alternatives: int) -> Logprob:
    shifted = logits - logits.max()
    logs = shifted - np.float32(log(_total(exps(shifted))))
    top = largest(logits, alternatives)[0] if alternatives else []
    return Logprob(token, float(logs[token]), {other: float(logs[other]) for other in top})


class Sampler:
    """Draws one random number a token, so that a seed fixes the text however the logits were batched."""

    def __init__(self, settings: Settings, vocabulary: int, finder: Finder = likeliest) -> None:
        if not all(isinstance(token, int | np.integer) and 0 <= token < vocabulary for token in settings.logit_bias):
            raise InputError(f"logit_bias takes token ids from 0 to {vocabulary - 1}")
        self._settings, self._vocabulary, self._likeliest = settings, vocabulary, finder
        self._cuts = Cuts(float(settings.top_p), float(settings.min_p), float(settings.temperature))
        self.random = random.Random(None if settings.seed == -1 else int(settings.seed) % 2**64)
        self._upcoming: deque[float] = deque()  # draws that a guess has looked at
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        penalties = settings.repeat_penalty - 1, settings.presence_penalty, settings.frequency_penalty
        self._penalising = settings.repeat_last_n != 0 and any(penalties)

    def sample(self, logits: Floats, history: Sequence[int]) -> int:
        settings = self._settings
        if self._penalising or settings.logit_bias:
            check_finite(logits)
            logits = self.adjust(logits, history)
        greedy = settings.temperature < 1e-6
        by_rank = not greedy and 0 < settings.top_k < len(logits)
        ids, values = self._likeliest(logits, settings.top_k if by_rank else 1, self._cuts if by_rank else None)
        if not ids:
            check_finite(logits)
            raise InputError("logit_bias forbids every token that could come next")
        if by_rank:
            return ids[bisect_right(values, self._uniform() * values[-1])]
        return ids[0] if greedy else self._draw_among_all(logits, values[0])

    def guess(self, logits: Floats, history: Sequence[int], ahead: int) -> tuple[int, float]:
        """A draft's likeliest token `ahead` tokens from now, and how firmly the draw there will choose it, up to 1.

        The logits may be those of only the first ids.
        """
        settings = self._settings
        if self._penalising or settings.logit_bias:
            logits = self.adjust(np.pad(logits, (0, self._vocabulary - len(logits)), constant_values=-np.inf), history)
        by_rank = settings.temperature >= 1e-6 and 0 < settings.top_k < self._vocabulary
        count, cuts = (min(settings.top_k, _RIVALS), self._cuts) if by_rank else (_RIVALS, _UNCUT)
        ids, ends = self._likeliest(logits, count, cuts)
        if not ids:
            return 0, 0.0
        if not by_rank:
            return ids[0], 1 / ends[-1]
        while len(self._upcoming) <= ahead:
            self._upcoming.append(self.random.random())
        # The likeliest token's share of the draws starts at 0 in any model, so only its end is in doubt.
        return ids[0], max(0, ends[0] / ends[-1] - self._upcoming[ahead]) if len(ends) > 1 else 1

    def _uniform(self) -> float:
        return self._upcoming.popleft() if self._upcoming else self.random.random()

    def adjust(self, logits: Floats, history: Sequence[int]) -> Floats:
        settings, logits = self._settings, logits.copy()
        logits[self._biased] += self._biases
        if self._penalising:
            counts = Counter(history[-settings.repeat_last_n :] if settings.repeat_last_n > 0 else history)
            ids = np.fromiter(counts, np.intp)
            seen = logits[ids]
            seen = np.where(seen > 0, seen / settings.repeat_penalty, seen * settings.repeat_penalty)
            times = np.fromiter(counts.values(), np.float32)
            logits[ids] = seen - times * settings.frequency_penalty - settings.presence_penalty
        return logits

    def _draw_among_all(self, logits: Floats, peak: float) -> int:
        settings, shifted, ids = self._settings, logits - np.float32(peak), None
        if settings.top_p < 1 or settings.min_p:
            weights, floor = exps(shifted), settings.min_p
            if settings.top_p < 1:
                total = _total(weights)
                # Tokens below an even share of the tail cannot be in the nucleus, so they need no sorting.
                even_share = 0.99 * (1 - settings.top_p) * total / len(weights)
                ranked = np.sort(weights[weights >= max(floor, even_share)])[::-1]
                floor = ranked[min(int(ranked.cumsum().searchsorted(settings.top_p * total)), len(ranked) - 1)]
            ids = (weights >= floor).nonzero()[0]
            shifted = shifted[ids]
        index = _draw(exps(shifted / np.float32(settings.temperature)), self._uniform())
        return index if ids is None else ids.item(index)


def _draw(weights: Floats, uniform: float) -> int:
    """The index whose share of the weights holds `uniform`, from [0, 1). A weight of zero is never drawn."""
    if len(weights) <= _BLOCK:
        ends = weights.cumsum(dtype=np.float64)
        return int(ends.searchsorted(min(uniform, 1 - 1e-12) * ends[-1], side="right"))
    # A running sum is serial and slow, so find the block first.
    blocks = _block_sums(weights).astype(np.float64)
    ends = blocks.cumsum()
    block = int(ends.searchsorted(uniform * ends[-1], side="right"))
    within = (uniform * ends[-1] - (ends[block - 1] if block else 0)) / blocks[block]
    return block * _BLOCK + _draw(weights[block * _BLOCK : (block + 1) * _BLOCK], within)
