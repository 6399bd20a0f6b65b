"""The likeliest tokens of a row of logits, and their shares of a random draw. Usual sampling needs nothing else."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from minillm.quant.maths import few_exps
from minillm.quant.weights import Floats


class Cuts(NamedTuple):
    """What follows top-k, in this order."""

    top_p: float
    min_p: float
    temperature: float  # above 0


Largest = tuple[list[int], list[float]]
Finder = Callable[[Floats, int, Cuts | None], Largest]  # gives what `likeliest` does
_COLUMNS = 1024


def likeliest(logits: Floats, count: int, cuts: Cuts | None) -> Largest:
    """As `largest`. With `cuts`, only the ids that they keep, and where each one's share of the draws ends."""
    ids, values = largest(logits, count)
    if not (cuts and ids):
        return ids, values
    weights = few_exps([value - values[0] for value in values])  # the likeliest has weight 1
    mass = list(accumulate(weights))
    floor = max(cuts.min_p, weights[bisect_left(mass, cuts.top_p * mass[-1])])
    kept = sum(weight >= floor for weight in weights)
    return ids[:kept], list(accumulate(few_exps([(value - values[0]) / cuts.temperature for value in values[:kept]])))


def largest(logits: Floats, count: int) -> Largest:
    """The ids of the largest logits and those logits, largest first. Ties go to the lower id.

    Minus infinity is left out. A row with NaN or infinity gives nothing.
    """
    peak = logits.item(first := int(logits.argmax()))  # or the first NaN
    if not math.isfinite(peak):
        return [], []
    if count == 1:
        return [first], [peak]
    if 4 * count <= _COLUMNS <= len(logits):
        # Folded into columns, the count-th largest column maximum has at least `count` logits at or above it, and
        # few more. Two vector passes then replace a partition of the whole vocabulary.
        bounds = np.maximum.reduce(logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS))
    else:
        bounds = logits.copy()
    bounds.partition(rank := max(len(bounds) - count, 0))
    floor = bounds.item(rank)
    (ids,) = (logits >= floor if floor > -math.inf else logits > floor).nonzero()
    values, found = logits.take(ids).tolist(), ids.tolist()
    order = sorted(range(len(values)), key=values.__getitem__, reverse=True)[:count]
    return [found[at] for at in order], [values[at] for at in order]


def trials(rng: "np.random.Generator") -> Iterator[tuple[Floats, int, Cuts | None]]:
    """To check a finder on. Rows have ties, are in order, far apart, mostly forbidden, short, or damaged at an end."""
    row = rng.standard_normal(5003, np.float32).round(1)
    rows = [row, np.sort(row), row**5, np.where(row > 2.6, row, -np.inf), np.full_like(row, -np.inf), row[:37]]
    rows += [np.insert(row, at, wrong) for at in (70, len(row)) for wrong in (np.nan, np.inf)]
    return product(rows, (1, 40, 64), (None, Cuts(0.6, 0, 0.8), Cuts(1, 0.4, 1e-3), Cuts(1, 0, 30)))
