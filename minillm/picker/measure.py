"""Shapes to time, and timing them so that noise does not decide which candidate wins."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.picker.cost import Candidate, Shape

Timer = Callable[[Shape, Sequence[Candidate], int], list[float]]  # seconds for each candidate, over some rounds
_CLOSE = 1.35  # a candidate this near the best after a first look is timed again, many times


class Measurement(NamedTuple):
    shape: Shape
    candidates: list[Candidate]
    seconds: NDArray[np.float64]


def sample_shapes(type_name: str, count: int, most_work: float, rng: np.random.Generator) -> list[Shape]:
    """Shapes like those of small models, with n spread evenly in its logarithm from 1 to 512.

    `most_work` bounds m * n * k, and so the time that tuning takes.
    """
    shapes = []
    for n in np.geomspace(1, 512, count) * rng.uniform(0.85, 1.15, count):
        n = int(np.clip(round(n), 1, 512))
        most_weights = min(5e7, max(most_work / (n + 8), 2**17))  # reading a weight costs about eight uses of it
        k = 256 * round(_log_uniform(rng, 2, min(44, most_weights / 2**16)))
        m = 64 * round(_log_uniform(rng, 4, min(256, most_weights / k / 64)))
        shapes.append(Shape(type_name, m, n, k))
    return shapes


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(max(low, high)))))


def measure(timer: Timer, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> Measurement:
    fitting = [candidate for candidate in candidates if candidate.fits(shape.k)]
    seconds = np.array(timer(shape, fitting, 2))
    close = np.flatnonzero(seconds <= _CLOSE * seconds.min())
    again = np.array(timer(shape, [fitting[index] for index in close], rounds))
    seconds *= np.median(again / seconds[close])  # the machine's speed may have drifted in between
    seconds[close] = again
    return Measurement(shape, fitting, seconds)
