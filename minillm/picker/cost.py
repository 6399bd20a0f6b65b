"""Predicted matmul times: tract's linear model, extended to parallel workers and quantised weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minillm.quant.types import TYPES


class Shape(NamedTuple):
    type: str
    m: int  # weight rows
    n: int  # tokens
    k: int  # the shared dimension


@dataclass(frozen=True)
class Candidate:
    """One way to run the matmuls of one tensor type."""

    type: str
    name: str  # unique within the type
    mr: int  # a tile's rows
    nr: int  # a tile's tokens
    split_k: int = 1
    token_block: int = 0  # tokens served by one pass over the weights; 0 for nr
    k_multiple: int = 1  # it runs only where this divides k
    traits: tuple[str, ...] = ()  # for reports: "S", "M", "L", "aligned", "coopmat", "mm", ...

    @property
    def key(self) -> str:
        return f"{self.type}/{self.name}"

    def fits(self, k: int) -> bool:
        return k % self.k_multiple == 0


TERMS = ("multiply_add", "tile", "call", "cold_byte")


def terms(candidate: Candidate, m: int, n: ArrayLike, k: int, workers: int) -> NDArray[np.float64]:
    """(..., TERMS and then restreamed bytes): what the busiest worker does."""
    n = np.asarray(n, np.float64)
    row_tiles = -(-m // candidate.mr)
    tiles = np.ceil(row_tiles * np.ceil(n / candidate.nr) * candidate.split_k / workers)
    weight_bytes = row_tiles * candidate.mr * TYPES[candidate.type].row_bytes(k)
    passes = np.ceil(n / (candidate.token_block or candidate.nr))
    multiply_adds = tiles * candidate.mr * candidate.nr * k / candidate.split_k
    return np.stack(np.broadcast_arrays(multiply_adds, tiles, 1, weight_bytes, weight_bytes * (passes - 1)), axis=-1)


@dataclass(frozen=True)
class CostModel:
    costs: Mapping[str, Sequence[float]]  # by candidate key: seconds for one of each of TERMS
    restream: float = 0.0  # seconds for each byte of weights that is read again

    def predict(self, candidate: Candidate, m: int, n: ArrayLike, k: int, workers: int) -> NDArray[np.float64]:
        costs = self.costs.get(candidate.key) or _unmeasured_costs(candidate)
        return terms(candidate, m, n, k, workers) @ np.array([*costs, self.restream])

    def pick(self, candidates: Sequence[Candidate], m: int, n: ArrayLike, k: int, workers: int) -> NDArray[np.intp]:
        """The index of the cheapest candidate that fits, for one n or for each of many."""
        seconds = [self.predict(c, m, n, k, workers) + (0 if c.fits(k) else np.inf) for c in candidates]
        return np.argmin(seconds, axis=0)


def _unmeasured_costs(candidate: Candidate) -> Sequence[float]:
    """A prior for hardware that nobody has timed: a tile's loads and unpacking are shared by its rows and tokens."""
    return (1e-11 * (1 + 4 / candidate.mr + 1 / candidate.nr), 1e-8, 1e-6, 1e-11)
