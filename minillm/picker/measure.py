"""Shapes to time, and timing them so that noise does not decide which candidate wins."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.picker.cost import Candidate, Shape

Timer = Callable[[Shape, Sequence[Candidate], int], list[float]]  # seconds for each candidate, over some rounds
# After one look, candidates within _POSSIBLE of the second best are timed a few times, and within _CLOSE many times.
_POSSIBLE, _CLOSE = 2.0, 1.2
_STEADY_SECONDS = 2e-3
_LEAST_WEIGHTS, _MOST_WEIGHTS = 1e5, 5e7


class Measurement(NamedTuple):
    shape: Shape
    candidates: list[Candidate]
    seconds: NDArray[np.float64]


def sample_shapes(type_name: str, count: int, most_work: float, rng: np.random.Generator) -> list[Shape]:
    """Shapes like those of small models, with n = 1 for a fifth or so, and the rest spread in its logarithm to 512.

    `most_work` bounds m * n * k, and so the time that tuning takes.
    """
    shapes = []
    for index, n in enumerate(np.geomspace(0.35, 512, count) * rng.uniform(0.85, 1.15, count)):
        n = int(np.clip(round(n), 1, 512))
        # Neighbouring n take turns through the range of sizes. Reading a weight costs about eight uses of it.
        most_weights = np.clip(most_work / (n + 8), _LEAST_WEIGHTS, _MOST_WEIGHTS)
        weights = _LEAST_WEIGHTS * (most_weights / _LEAST_WEIGHTS) ** ((index % 3 + rng.random()) / 3)
        k = 256 * max(2, round((weights * 2 ** rng.uniform(-2, 2)) ** 0.5 / 256))
        m = 64 * max(2, round(weights / k / 64))
        shapes.append(Shape(type_name, m, n, k))
    return shapes


def measure(timer: Timer, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> Measurement:
    fitting = [candidate for candidate in candidates if candidate.fits(shape.k)]
    seconds = np.array(timer(shape, fitting, 1))
    effort = int(np.clip(_STEADY_SECONDS / seconds.min(), 1, 4))  # short timings are the noisiest, and the cheapest
    for _ in range(1 + effort):
        slow = np.flatnonzero(seconds > _POSSIBLE * seconds.min())  # or else interrupted, which another look will show
        if len(slow):
            seconds[slow] = np.minimum(seconds[slow], timer(shape, [fitting[index] for index in slow], 1))
    best_seen = np.full(len(fitting), np.inf)
    for margin, count in ((_POSSIBLE, 3), (_CLOSE, effort * rounds)):
        # One lucky timing must not narrow the field, nor one unlucky timing drop a candidate from it.
        best_seen = np.minimum(best_seen, seconds / np.sort(seconds)[:2].max())
        rivals = np.flatnonzero(best_seen <= margin)
        again = np.array(timer(shape, [fitting[index] for index in rivals], count))
        seconds *= np.median(again / seconds[rivals])  # the machine's speed may have drifted in between
        seconds[rivals] = again
    return Measurement(shape, fitting, seconds)
