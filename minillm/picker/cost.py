"""Predicted matmul times: tract's linear model, extended to parallel workers and quantised weights."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minillm.quant.types import TYPES
from minillm.rounding import ceil_div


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

    @property
    def overlaps(self) -> bool:
        """Whether it reads while it computes, however many tokens there are. Its tiles narrow to fit them."""
        return "chunked" in self.traits

    def trial_steps(self, tokens: int) -> list[int]:
        """Steps of so many tokens in all, which run every width of tile that it has."""
        widths = range(1, self.nr + 1) if self.overlaps and tokens > self.nr**2 else ()
        return [*widths, tokens - sum(widths)]

    def fits(self, k: int) -> bool:
        return k % self.k_multiple == 0


TERMS = ("multiply_add", "tile", "call", "cold_byte", "restreamed_byte")
ARITHMETIC, READING = [0, 1], [3]  # of TERMS. Where they overlap, only the larger counts.
_TIE = 0.1


def terms(candidate: Candidate, m: int, n: ArrayLike, k: int, workers: int) -> NDArray[np.float64]:
    """(..., TERMS): the arithmetic of the busiest worker, and its share of the weights to read."""
    n = np.asarray(n, np.float64)
    row_tiles = ceil_div(m, candidate.mr)
    token_tiles = n / candidate.nr if candidate.overlaps else np.ceil(n / candidate.nr)
    tiles = np.ceil(row_tiles * token_tiles * candidate.split_k / workers)
    weight_bytes = row_tiles * candidate.mr * TYPES[candidate.type].row_bytes(k) / workers
    passes = np.ceil(n / (candidate.token_block or candidate.nr))
    counts = np.ones((*n.shape, len(TERMS)))
    counts[..., 0], counts[..., 1] = tiles * (candidate.mr * candidate.nr * k / candidate.split_k), tiles
    counts[..., 3], counts[..., 4] = weight_bytes, weight_bytes * (passes - 1)
    return counts


@dataclass(frozen=True)
class CostModel:
    costs: Mapping[str, Sequence[float]]  # by candidate key: seconds for one of each of TERMS
    fallback: "CostModel | None" = None  # for the types that this one has not measured

    def predict(
        self, candidates: Sequence[Candidate], m: int, n: ArrayLike, k: int, workers: int
    ) -> NDArray[np.float64]:
        """Seconds for each of one type's candidates, for one n or for each of many.

        Times from different machines do not compare, so one source prices them all, and what it lacks costs infinity.
        A profile from before some kernels existed is the exception: the fallback prices those, at this machine's pace.
        """
        measured = [candidate.key in self.costs for candidate in candidates]
        if self.fallback and not all(measured):
            seconds = self.fallback.predict(candidates, m, n, k, workers)
            if known := [candidate for candidate in candidates if candidate.key in self.costs]:
                own = self.predict(known, m, n, k, workers)
                with np.errstate(all="ignore"):
                    pace = own.min(axis=0) / seconds[measured].min(axis=0)
                seconds *= np.where((pace > 0) & (pace < np.inf), pace, 1)
                seconds[measured] = own
            elif any(key.startswith(f"{candidates[0].type}/") for key in self.costs):
                warnings.warn("ignoring a tuning profile made for other kernels; run `minillm tune`", stacklevel=1)
            return seconds
        guess = not any(known and candidate.fits(k) for known, candidate in zip(measured, candidates, strict=True))
        seconds = np.full((len(candidates), *np.shape(n)), np.inf)
        for index, candidate in enumerate(candidates):
            if candidate.fits(k) and (guess or measured[index]):
                costs = _guessed_costs(candidate) if guess else self.costs[candidate.key]
                counts, each = terms(candidate, m, n, k, workers), np.array(costs)
                seconds[index] = counts @ each
                if candidate.overlaps:
                    seconds[index] -= np.minimum(*(counts[..., part] @ each[part] for part in (ARITHMETIC, READING)))
        return seconds

    def handicapped(
        self, candidates: Sequence[Candidate], m: int, n: ArrayLike, k: int, workers: int
    ) -> NDArray[np.float64]:
        """The predictions, raised a little for a tile that n tokens do not fill, so that it loses near ties.

        Where memory is the limit its empty places cost nothing, but a profile also serves machines where they do.
        """
        empty = np.array([np.maximum(0, 1 - np.divide(n, candidate.nr)) for candidate in candidates])
        return self.predict(candidates, m, n, k, workers) * (1 + _TIE * empty)

    def pick(self, candidates: Sequence[Candidate], m: int, n: ArrayLike, k: int, workers: int) -> NDArray[np.intp]:
        """The index of the cheapest candidate."""
        return np.argmin(self.handicapped(candidates, m, n, k, workers), axis=0)


def _guessed_costs(candidate: Candidate) -> Sequence[float]:
    """For hardware that nobody has timed: a tile's loads and unpacking are shared by its rows and tokens."""
    multiply_add = 1e-11 * (1 + 4 / candidate.mr + 1 / candidate.nr)
    if "coopmat" in candidate.traits:  # matrix units are so fast that feeding them is most of the cost
        multiply_add = 5e-13 * (1 + 64 / candidate.mr + 64 / candidate.nr)
    staged = "staged" in candidate.traits  # it unpacks once for many tokens, but not while the weights arrive
    multiply_add -= staged * 1e-11 / candidate.nr
    split = candidate.split_k > 1  # partial sums are written, and added in a second pass
    tile = 1e-8 + split * 4e-10 * candidate.mr * candidate.nr
    multiply_add *= 0.95 if "aligned" in candidate.traits else 1
    call, cold_byte = 1e-6 + split * 3e-6, 1e-11 + staged * 8e-11
    return multiply_add, tile, call, cold_byte, 0
