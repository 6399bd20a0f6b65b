"""The block formats that have kernels of their own.

A weight is `d * scale[group] * value(code) + min_sign * dmin * min[group]`, where `d` and `dmin` are f16 and the rest
are small integers scattered over the block's bytes. Kernels are generated from these descriptions.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Piece(NamedTuple):
    """Some bits of one integer: `(block[byte] >> shift & (1 << width) - 1) << to_bit`."""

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

    def __len__(self) -> int:
        return len(self.planes[0])

    @property
    def bits(self) -> int:
        return sum(plane[0].width for plane in self.planes)

    @property
    def values(self) -> range:
        lowest = -128 if self.signed else -self.zero
        return range(lowest, lowest + 2**self.bits)


@dataclass(frozen=True, eq=False)
class BlockFormat:
    codes: Field
    d_at: int  # byte offset
    scales: Field | None = None  # one for each group of weights; absent means 1
    dmin_at: int | None = None
    mins: Field | None = None  # absent means 1
    min_sign: int = -1
    table: tuple[int, ...] | None = None  # value(code), where it is not the code itself

    @property
    def group_size(self) -> int:
        return len(self.codes) // (len(self.scales) if self.scales else 1)


def plane(count: int, *, at: int, width: int, run: int, to_bit: int = 0) -> Plane:
    """`run` integers in a row take the low bits of `run` bytes, the next `run` take the bits above, and so on."""
    per_byte = 8 // width
    return tuple(
        Piece(at + index // (run * per_byte) * run + index % run, index // run % per_byte * width, width, to_bit)
        for index in range(count)
    )


def _field(*planes: Plane, zero: int = 0, signed: bool = False) -> Field:
    return Field(planes, zero, signed)


def _six_bit(first_at: int, rest_shift: int) -> Field:
    """Q4_K's and Q5_K's eight scales or mins: four lie whole in a byte, and four fill the bits left over."""
    low = [Piece(first_at + i, 0, 4, 0) for i in range(4)] + [Piece(12 + i, rest_shift, 4, 0) for i in range(4)]
    high = [Piece(first_at + i, shift, 2, 4) for shift in (4, 6) for i in range(4)]
    return _field(tuple(low), tuple(high))


_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_Q2_SCALES_THEN_MINS = plane(32, at=0, width=4, run=16)

BLOCK_FORMATS = {
    "Q4_0": BlockFormat(_field(plane(32, at=2, width=4, run=16), zero=8), d_at=0),
    "Q4_1": BlockFormat(_field(plane(32, at=4, width=4, run=16)), d_at=0, dmin_at=2, min_sign=1),
    "Q5_0": BlockFormat(
        _field(plane(32, at=6, width=4, run=16), plane(32, at=2, width=1, run=1, to_bit=4), zero=16), d_at=0
    ),
    "Q5_1": BlockFormat(
        _field(plane(32, at=8, width=4, run=16), plane(32, at=4, width=1, run=1, to_bit=4)),
        d_at=0,
        dmin_at=2,
        min_sign=1,
    ),
    "Q8_0": BlockFormat(_field(plane(32, at=2, width=8, run=1), signed=True), d_at=0),
    "Q2_K": BlockFormat(
        _field(plane(256, at=16, width=2, run=32)),
        d_at=80,
        scales=_field(_Q2_SCALES_THEN_MINS[:16]),
        dmin_at=82,
        mins=_field(_Q2_SCALES_THEN_MINS[16:]),
    ),
    "Q3_K": BlockFormat(
        _field(plane(256, at=32, width=2, run=32), plane(256, at=0, width=1, run=32, to_bit=2), zero=4),
        d_at=108,
        scales=_field(plane(16, at=96, width=4, run=8), plane(16, at=104, width=2, run=4, to_bit=4), zero=32),
    ),
    "Q4_K": BlockFormat(
        _field(plane(256, at=16, width=4, run=32)), d_at=0, scales=_six_bit(4, 0), dmin_at=2, mins=_six_bit(8, 4)
    ),
    "Q5_K": BlockFormat(
        _field(plane(256, at=48, width=4, run=32), plane(256, at=16, width=1, run=32, to_bit=4)),
        d_at=0,
        scales=_six_bit(4, 0),
        dmin_at=2,
        mins=_six_bit(8, 4),
    ),
    "Q6_K": BlockFormat(
        _field(plane(256, at=0, width=4, run=64), plane(256, at=128, width=2, run=32, to_bit=4), zero=32),
        d_at=208,
        scales=_field(plane(16, at=192, width=8, run=1), signed=True),
    ),
    "IQ4_NL": BlockFormat(_field(plane(32, at=2, width=4, run=16)), d_at=0, table=_IQ4_VALUES),
    "IQ4_XS": BlockFormat(
        _field(plane(256, at=8, width=4, run=16)),
        d_at=0,
        scales=_field(plane(8, at=4, width=4, run=1), plane(8, at=2, width=2, run=1, to_bit=4), zero=32),
        table=_IQ4_VALUES,
    ),
}
FLOAT_TYPES = ("F32", "F16", "BF16")
FAST_TYPES = (*BLOCK_FORMATS, *FLOAT_TYPES)
