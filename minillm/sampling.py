"""From a row of logits to a token: bias, penalties, top-k, top-p, min-p, temperature, then one random draw."""

import random
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.errors import InputError
from minillm.quant.weights import Floats
from minillm.settings import Settings

Ids = NDArray[np.intp]
_BLOCK = 1024


class Logprob(NamedTuple):
    """A token's log-probability under the model, before any sampling option changes it."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


def largest(logits: Floats, count: int) -> Ids:
    """The ids of the largest logits, largest first. Ties go to the lower id."""
    bounds = logits
    if 4 * count <= _BLOCK <= len(logits):
        # Folded into columns, the count-th largest column maximum has at least `count` logits at or above it, and
        # few more. Two vector passes then replace a partition of the whole vocabulary.
        bounds = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
    rank = max(len(bounds) - count, 0)
    floor = np.partition(bounds, rank)[rank]
    ids = (logits >= floor if floor > -np.inf else logits > floor).nonzero()[0]
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def logprob(logits: Floats, token: int, alternatives: int) -> Logprob:
    logs = log_softmax(logits)
    top = largest(logits, alternatives).tolist() if alternatives else []
    return Logprob(token, float(logs[token]), {other: float(logs[other]) for other in top})


class Sampler:
    """Draws one random number a token, so that a seed fixes the text however the logits were batched."""

    def __init__(self, settings: Settings, vocabulary: int) -> None:
        if not all(isinstance(token, int | np.integer) and 0 <= token < vocabulary for token in settings.logit_bias):
            raise InputError(f"logit_bias takes token ids from 0 to {vocabulary - 1}")
        self._settings = settings
        self._random = random.Random(None if settings.seed == -1 else int(settings.seed) % 2**64)
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(list(settings.logit_bias.values()), np.float32)
        self._penalising = settings.repeat_last_n != 0 and bool(
            settings.repeat_penalty != 1 or settings.presence_penalty or settings.frequency_penalty
        )

    def sample(self, logits: Floats, history: Sequence[int]) -> int:
        settings = self._settings
        if self._penalising or settings.logit_bias:
            logits = self._adjust(logits, history)
        best = int(logits.argmax())
        if logits[best] == -np.inf:
            raise InputError("logit_bias forbids every token that could come next")
        if settings.temperature < 1e-6:
            return best
        ids = self._shortlist(logits, logits[best])
        weights = np.exp(((logits if ids is None else logits[ids]) - logits[best]) / np.float32(settings.temperature))
        index = _draw(weights, self._random.random())
        return index if ids is None else int(ids[index])

    def _adjust(self, logits: Floats, history: Sequence[int]) -> Floats:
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

    def _shortlist(self, logits: Floats, peak: float) -> Ids | None:
        """The tokens that top-k, top-p and min-p leave, or None for all."""
        top_k, top_p, min_p = self._settings.top_k, self._settings.top_p, self._settings.min_p
        if top_k <= 0 and top_p == 1 and not min_p:
            return None
        ids = largest(logits, top_k) if top_k > 0 else None
        weights = np.exp((logits if ids is None else logits[ids]) - peak)  # the likeliest has weight 1
        floor = min_p
        if top_p < 1:
            total = weights.sum()
            # Tokens below an even share of the tail cannot be in the nucleus, so they need no sorting.
            ranked = np.sort(weights[weights >= max(min_p, 0.99 * (1 - top_p) * total / len(weights))])[::-1]
            floor = ranked[min(ranked.cumsum().searchsorted(top_p * total), len(ranked) - 1)]
        kept = (weights >= floor).nonzero()[0]
        return kept if ids is None else ids[kept]


def _draw(weights: Floats, uniform: float) -> int:
    """The index whose share of the weights holds `uniform`, from [0, 1). A weight of zero is never drawn."""
    if len(weights) <= _BLOCK:
        ends = weights.cumsum(dtype=np.float64)
        return int(ends.searchsorted(min(uniform, 1 - 1e-12) * ends[-1], side="right"))
    # A running sum is serial and slow, so find the block first.
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).astype(np.float64)
    ends = blocks.cumsum()
    block = int(ends.searchsorted(uniform * ends[-1], side="right"))
    within = (uniform * ends[-1] - (ends[block - 1] if block else 0)) / blocks[block]
    return block * _BLOCK + _draw(weights[block * _BLOCK : (block + 1) * _BLOCK], within)
