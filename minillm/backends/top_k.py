"""Finding a row's largest logits, which is the only part of usual sampling that reads the whole vocabulary."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from minillm.quant.weights import Floats

Largest = tuple[list[int], list[float]]
Finder = Callable[[Floats, int], Largest]  # gives what `largest` does
_COLUMNS = 1024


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


def trials(rng: "np.random.Generator") -> Iterator[tuple[Floats, int]]:
    """Rows and counts to check a finder on: with ties, in order, mostly forbidden, short, and damaged at either end."""
    row = rng.standard_normal(5003, np.float32).round(1)
    rows = [row, np.sort(row), np.where(row > 2.6, row, -np.inf), np.full_like(row, -np.inf), row[:37]]
    rows += [np.insert(row, at, wrong) for at in (70, len(row)) for wrong in (np.nan, np.inf)]
    return ((each, count) for each in rows for count in (1, 40, 64))
