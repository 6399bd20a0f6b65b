"""The angles by which RoPE turns a head, for each position."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from minillm.quant.maths import cos_and_sin, log


@dataclass(frozen=True)
class Rotation:
    """How RoPE turns each pair of a head's first 2 * len(frequencies) columns. Equal rotations share a table."""

    frequencies: tuple[float, ...]  # radians a position
    neox: bool  # pairs column i with i + len(frequencies), and not 2i with 2i + 1
    magnitude: float = 1.0
    growth: float = 0.0  # the magnitude is multiplied by 1 + growth * log(1 + position // growth_period)
    growth_period: int = 1
    long: "Rotation | None" = None  # LongRoPE's, for every position of a sequence of more than `short_length` tokens
    short_length: int = 0
    axes: tuple[str, ...] = ()  # for each pair, what turns it where a span gives a "row" and a "column"

    def for_length(self, length: int) -> "Rotation":
        return self.long if self.long and length > self.short_length else self

    def table(self, positions: NDArray[np.integer]) -> NDArray[np.float64]:
        """(tokens, 2, pairs): the cosines and the sines, each times the magnitude.

        `positions` has one for each token, or one for each of its pairs.
        """
        positions = positions.reshape(len(positions), -1)
        periods, which = np.unique(positions[:, 0] // self.growth_period * bool(self.growth), return_inverse=True)
        magnitude = self.magnitude * (1 + self.growth * np.array([log(1 + count) for count in periods.tolist()]))
        angles = positions * np.array(self.frequencies)
        return np.stack(cos_and_sin(angles), axis=1) * magnitude[which, None, None]
