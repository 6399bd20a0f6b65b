"""The terms in which block formats are described: arrays of small integers, scattered over a block's bytes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

OCTET = 8  # neighbouring weights


class Piece(NamedTuple):
    """Some bits of one integer: `(block[byte:] >> shift & (1 << width) - 1) << to_bit`, read as little-endian."""

    byte: int
    shift: int
    width: int
    to_bit: int


Plane = tuple[Piece, ...]  # one piece of each integer


@dataclass(frozen=True, eq=False)
class Field:
    """An array of small integers. Each is the OR of its pieces, minus `zero`; if `signed`, it is one int8."""

    planes: tuple[Plane, ...]
    zero: int = 0
    signed: bool = False
    odd: bool = False  # n stands for 2n + 1
    ternary: bool = False  # a byte is a fraction of 256, and `shift` counts its base-3 digits from the point

    def __len__(self) -> int:
        return len(self.planes[0])

    @property
    def bits(self) -> int:
        return sum(plane[0].width for plane in self.planes)

    @property
    def values(self) -> range:
        if self.odd:
            return range(1, 2 << self.bits, 2)
        lowest = -128 if self.signed else -self.zero
        return range(lowest, lowest + (3 if self.ternary else 2**self.bits))

    def write(self, blocks: NDArray[np.uint8], integers: NDArray[np.integer]) -> None:
        """Scatter (blocks, integers) as they are stored, where no piece leaves its byte."""
        for pieces in self.planes:
            for index, (byte, shift, width, to_bit) in enumerate(pieces):
                mask = (1 << width) - 1
                bits = (integers[:, index] >> to_bit & mask).astype(np.uint8)
                blocks[:, byte] = blocks[:, byte] & (255 ^ mask << shift) | bits << shift


class Lookup(NamedTuple):
    """Each octet has an index, which picks a row of eight partial codes."""

    indices: Field
    rows: Callable[[], NDArray[np.uint8]]  # called only when a kernel is made


@dataclass(frozen=True, eq=False)
class Grid:
    """Codes that are the OR of some lookups: points of a grid, and their signs if those lie apart, in the top bit."""

    bits: int
    points: tuple[Lookup, ...]
    signs: Lookup | None = None
    zero, signed = 0, False

    def __len__(self) -> int:
        return OCTET * len(self.points[0].indices)

    @property
    def lookups(self) -> tuple[Lookup, ...]:
        return (*self.points, self.signs) if self.signs else self.points


def plane(count: int, *, at: int, width: int, run: int, to_bit: int = 0) -> Plane:
    """`run` integers in a row take the low bits of `run` bytes, the next `run` take the bits above, and so on."""
    per_byte = 8 // width
    return tuple(
        Piece(at + index // (run * per_byte) * run + index % run, index // run % per_byte * width, width, to_bit)
        for index in range(count)
    )


def in_words(words: Iterable[int], shifts: Iterable[int], *, width: int, to_bit: int = 0) -> Plane:
    """The words at these offsets each hold an integer at each of these shifts."""
    return tuple(Piece(word + shift // 8, shift % 8, width, to_bit) for word in words for shift in shifts)
