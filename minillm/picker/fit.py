"""Fitting the cost model to timings, and scoring it on others."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.picker.cost import ARITHMETIC, READING, Candidate, CostModel, terms
from minillm.picker.measure import Measurement

Array = NDArray[np.float64]
_RESTREAM_STEPS = 12


def fit(measurements: Sequence[Measurement], workers: int) -> CostModel:
    """Least squares on relative error, with no cost below zero. The last term, restream, is one for the machine."""
    rows = defaultdict(list)
    for (_, m, n, k), candidates, seconds in sorted(measurements, key=lambda each: each.shape.n):
        for candidate, taken in zip(candidates, seconds, strict=True):
            # Relative to the time taken, the right prediction is 1. Being wrong about a hopeless candidate costs
            # little, so its row counts for less.
            weight = seconds.min() / taken
            rows[candidate].append([*(terms(candidate, m, n, k, workers) / taken * weight), weight])
    systems = {candidate.key: _limited(candidate, np.array(value)) for candidate, value in rows.items()}

    def solve(restream: float) -> tuple[float, dict[str, list[float]]]:
        solved = {key: _non_negative(a[:, :-2], a[:, -1] - restream * a[:, -2]) for key, a in systems.items()}
        return sum(error for error, _ in solved.values()), {key: [*x, restream] for key, (_, x) in solved.items()}

    # Reading a byte again cannot cost more than a whole matmul that does so.
    ceiling = 1 / max(1e-9, max((a[:, -2] / a[:, -1]).max() for a in systems.values()))
    restreams = [0.0, *np.geomspace(ceiling / 100, ceiling, _RESTREAM_STEPS)]
    return CostModel(min(map(solve, restreams), key=lambda solution: solution[0])[1])


def _limited(candidate: Candidate, rows: Array) -> Array:
    """Where reading and arithmetic overlap, each row keeps only the one that limits it. The rows are in order of n."""

    def turning_at(knee: int) -> Array:
        kept = rows.copy()
        kept[:knee, ARITHMETIC] = kept[knee:, READING] = 0
        return kept

    if not candidate.overlaps or len(rows) < 2:
        return rows
    return min(map(turning_at, range(1, len(rows))), key=lambda a: _non_negative(a[:, :-2], a[:, -1])[0])


def _non_negative(a: Array, target: Array) -> tuple[float, list[float]]:
    """With four terms it is quickest to try each subset. Returns the squared error and the solution."""
    scale = np.linalg.norm(a, axis=0)
    best = float(target @ target), [0.0] * len(scale)
    for size in range(1, len(scale) + 1):
        for subset in map(list, combinations(range(len(scale)), size)):
            x = np.zeros(len(scale))
            x[subset] = np.linalg.lstsq(a[:, subset] / scale[subset], target, rcond=None)[0] / scale[subset]
            if x.min() >= 0:
                best = min(best, (float(np.sum((a @ x - target) ** 2)), x.tolist()))
    return best


class Regret(NamedTuple):
    """The time of the candidate picked over the time of the fastest."""

    geomean_regret: float
    total_regret: float
    worst_regret: float

    @classmethod
    def of(cls, measurements: Sequence[Measurement], picked: Sequence[float]) -> "Regret":
        fastest = np.array([measurement.seconds.min() for measurement in measurements])
        ratios = np.array(picked) / fastest
        return cls(float(np.exp(np.log(ratios).mean())), float(np.sum(picked) / fastest.sum()), float(ratios.max()))


def regret(model: CostModel, measurements: Sequence[Measurement], workers: int) -> Regret:
    picked = [seconds[model.pick(candidates, m, n, k, workers)] for (_, m, n, k), candidates, seconds in measurements]
    return Regret.of(measurements, [float(seconds) for seconds in picked])


def single_kernel_regret(measurements: Sequence[Measurement]) -> Regret:
    """With no picker: each type uses the one candidate that is best for it overall, chosen with hindsight."""
    timings = [dict(zip(candidates, seconds, strict=True)) for _, candidates, seconds in measurements]
    best = {}
    for type_name in {measurement.shape.type for measurement in measurements}:
        own = [times for times in timings if next(iter(times)).type == type_name]
        always_fit = [candidate for candidate in own[0] if all(candidate in times for times in own)]
        best[type_name] = always_fit[np.log([[times[c] for times in own] for c in always_fit]).sum(axis=1).argmin()]
    picked = [times[best[shape.type]] for (shape, _, _), times in zip(measurements, timings, strict=True)]
    return Regret.of(measurements, picked)
