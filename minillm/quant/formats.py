"""The block formats, as data. Kernels are generated from these descriptions.

A weight is `unit * d * scale[group] * value(code) + min_sign * dmin * min[group]`, where `d` and `dmin` are short
floats and the rest are small integers scattered over the block's bytes.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from minillm.quant import grids
from minillm.quant.fields import Field, Grid, Lookup, Piece, Plane, in_words, plane


@dataclass(frozen=True, eq=False)
class BlockFormat:
    codes: Field | Grid
    d_at: int  # byte offset
    scales: Field | None = None  # one for each group of weights; absent means 1
    dmin_at: int | None = None
    mins: Field | None = None  # absent means 1
    min_sign: int = -1
    table: tuple[int, ...] | None = None  # value(code), where it is not the code itself
    unit: float = 1  # a power of two, which lets the table and the scales be whole numbers
    # E8M0 is the byte e for 2 ** (e - 127), and UE4M3 an unsigned float of 4 + 3 bits. Each group has its own.
    # A scattered f16 lies in the top nibbles of four 16-bit words.
    d_type: Literal["f16", "scattered f16", "E8M0", "UE4M3"] = "f16"
    d_count: int = 1

    @property
    def group_size(self) -> int:
        """Weights that are summed under one factor: at most the 32 that share a step of the activations."""
        return min(32, len(self.codes) // (len(self.scales) if self.scales else self.d_count))

    @property
    def d(self) -> Field:
        """The bits of each d."""
        if self.d_type == "f16":
            return _field(*((Piece(self.d_at + i, 0, 8, 8 * i),) for i in range(2)))
        if self.d_type == "scattered f16":
            return _field(*((Piece(self.d_at + 2 * i + 1, 4, 4, 4 * i),) for i in range(4)))
        return _field(_bytes(self.d_count, self.d_at))


def _field(*planes: Plane, zero: int = 0, signed: bool = False) -> Field:
    return Field(planes, zero, signed)


def _bytes(count: int, at: int) -> Plane:
    return plane(count, at=at, width=8, run=1)


def _six_bit(first_at: int, rest_shift: int) -> Field:
    """Q4_K's and Q5_K's eight scales or mins: four lie whole in a byte, and four fill the bits left over."""
    low = [Piece(first_at + i, 0, 4, 0) for i in range(4)] + [Piece(12 + i, rest_shift, 4, 0) for i in range(4)]
    high = [Piece(first_at + i, shift, 2, 4) for shift in (4, 6) for i in range(4)]
    return _field(tuple(low), tuple(high))


def _odd(pieces: Plane) -> Field:
    return Field((pieces,), odd=True)


def _trits(at: int, run: int, digits: int) -> Plane:
    return tuple(Piece(at + i, digit, 2, 0) for digit in range(digits) for i in range(run))


def _signed(*sizes: int) -> tuple[int, ...]:
    return *sizes, *(-size for size in sizes)


def _iq1(d_at: int, *indices: Plane, scales: Plane, d_type: Literal["f16", "scattered f16"] = "f16") -> BlockFormat:
    """A value is -1, 0 or 1, shifted up or down by an eighth."""
    codes = Grid(3, (Lookup(_field(*indices), grids.shifted_points),))
    return BlockFormat(codes, d_at, _odd(scales), table=(-7, 1, 9, 0, -9, -1, 7, 0), unit=1 / 8, d_type=d_type)


def _iq2(name: str, *indices: Plane, signs: Plane, scales: Plane) -> BlockFormat:
    points = Lookup(_field(*indices), partial(grids.points, name))
    codes = Grid(3, (points,), Lookup(_field(signs), partial(grids.signs, signs[0].width, 2)))
    return BlockFormat(codes, 0, _odd(scales), table=_signed(8, 25, 43, 0), unit=1 / 8)


def _iq3(name: str, *indices: Plane, signs: Plane, scales: Plane, sizes: tuple[int, ...], unit: float) -> BlockFormat:
    """A point is four weights, so an octet has two."""
    points = (Lookup(_field(*(p[half::2] for p in indices)), partial(grids.points, name, 4 * half)) for half in (0, 1))
    codes = Grid(4, tuple(points), Lookup(_field(signs), partial(grids.signs, signs[0].width, 3)))
    return BlockFormat(codes, 0, _odd(scales), table=_signed(*sizes), unit=unit)


_FP4_VALUES = _signed(0, 1, 2, 3, 4, 6, 8, 12)  # doubled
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
    "IQ1_S": _iq1(
        0,
        _bytes(32, at=2),
        in_words(range(34, 50, 2), (0, 3, 6, 9), width=3, to_bit=8),
        in_words(range(34, 50, 2), (15, 15, 15, 15), width=1, to_bit=11),
        scales=in_words(range(34, 50, 2), [12], width=3),
    ),
    "IQ1_M": _iq1(
        48,
        _bytes(32, at=0),
        plane(32, at=32, width=4, run=1, to_bit=8),
        scales=in_words(range(48, 56, 2), (0, 3, 6, 9), width=3),
        d_type="scattered f16",
    ),
    "IQ2_XXS": _iq2(
        "IQ2_XXS",
        in_words(range(2, 66, 8), (0, 8, 16, 24), width=8),
        signs=in_words(range(6, 66, 8), (0, 7, 14, 21), width=7),
        scales=in_words(range(6, 66, 8), [28], width=4),
    ),
    "IQ2_XS": _iq2(
        "IQ2_XS",
        in_words(range(2, 66, 2), [0], width=9),
        signs=in_words(range(2, 66, 2), [9], width=7),
        scales=plane(16, at=66, width=4, run=1),
    ),
    "IQ2_S": _iq2(
        "IQ2_S",
        _bytes(32, at=2),
        plane(32, at=66, width=2, run=1, to_bit=8),
        signs=_bytes(32, at=34),
        scales=plane(16, at=74, width=4, run=1),
    ),
    "IQ3_XXS": _iq3(
        "IQ3_XXS",
        _bytes(64, at=2),
        signs=in_words(range(66, 98, 4), (0, 7, 14, 21), width=7),
        scales=in_words(range(66, 98, 4), [28], width=4),
        sizes=(2, 6, 10, 14, 18, 22, 26, 31),
        unit=1 / 2,
    ),
    "IQ3_S": _iq3(
        "IQ3_S",
        _bytes(64, at=2),
        plane(64, at=66, width=1, run=1, to_bit=8),
        signs=_bytes(32, at=74),
        scales=plane(8, at=106, width=4, run=1),
        sizes=(1, 3, 5, 7, 9, 11, 13, 15),
        unit=1,
    ),
    "TQ1_0": BlockFormat(
        Field((_trits(0, 32, 5) + _trits(32, 16, 5) + _trits(48, 4, 4),), zero=1, ternary=True), d_at=52
    ),
    "TQ2_0": BlockFormat(_field(plane(256, at=0, width=2, run=32), zero=1), d_at=64),
    "MXFP4": BlockFormat(
        _field(plane(32, at=1, width=4, run=16)), d_at=0, d_type="E8M0", table=_FP4_VALUES, unit=1 / 2
    ),
    "NVFP4": BlockFormat(
        _field(plane(64, at=4, width=4, run=8)), d_at=0, d_type="UE4M3", d_count=4, table=_FP4_VALUES, unit=1 / 2
    ),
    "Q1_0": BlockFormat(_field(plane(128, at=2, width=1, run=1)), d_at=0, table=(-1, 1)),
    "Q2_0": BlockFormat(_field(plane(64, at=2, width=2, run=1), zero=1), d_at=0),
}
BLOCK_TYPES = tuple(BLOCK_FORMATS)
FLOAT_TYPES = ("F32", "F16", "BF16")
FAST_TYPES = (*BLOCK_TYPES, *FLOAT_TYPES)
