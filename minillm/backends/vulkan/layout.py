"""The one layout that every weight format is repacked into, on the device.

A row becomes up to four fields: the low bits of its codes, their high bits, its groups' scales and its blocks' d. Each
is a plain little-endian array of integers. Four rows (a quad) are interleaved word by word, so that one 16-byte load
serves them all. `shaders/weights.glsl` reads it, specialised by the constants here.
"""

from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from minillm.quant.fields import OCTET, Field, Grid, Piece, Plane
from minillm.quant.formats import BLOCK_FORMATS, BlockFormat
from minillm.quant.types import TYPES
from minillm.rounding import ceil_div, round_up

_CODINGS = ("integers", "looked up", "F16", "BF16", "F32")
_D_CODINGS = {"f16": 0, "scattered f16": 0, "E8M0": 1, "UE4M3": 2}


class Step(NamedTuple):
    """How repacking gets some of an integer's bits."""

    piece: Piece
    table: bytes = b""  # of U32s, which this piece and those since the last table index


Integer = tuple[Step, ...]


class PackedField(NamedTuple):
    bits: int = 0
    integers: tuple[Integer, ...] = ()  # of one block, each in as many steps
    flip: int = 0  # is XORed in, to turn an int8 into an offset from 128


class Layout(NamedTuple):
    block_size: int
    block_bytes: int
    fields: tuple[PackedField, PackedField, PackedField, PackedField]
    constants: tuple[int, ...]

    def words(self, columns: int) -> list[int]:
        """The length of each field of a row."""
        return [ceil_div(ceil_div(columns, self.block_size) * len(f.integers) * f.bits, 32) for f in self.fields]

    def bytes(self, rows: int, columns: int) -> int:
        return ceil_div(rows, 4) * 16 * sum(self.words(columns))


def padded(width: int) -> int:
    """Rows of activations are whole octets, as rows of weights are."""
    return round_up(width, 8)


def _half(at: int) -> Integer:
    return (Step(Piece(at, 0, 16, 0)),)


def _integers(field: Field) -> list[Integer]:
    return [tuple(map(Step, pieces)) for pieces in zip(*field.planes, strict=True)]


def _alone(plane: Plane, flip: int = 0) -> PackedField:
    return PackedField(plane[0].width, tuple((Step(piece._replace(to_bit=0)),) for piece in plane), flip)


def _codes(codes: Field | Grid) -> tuple[PackedField, PackedField]:
    """Their low and their high bits."""
    if isinstance(codes, Grid):  # an octet's codes become the nibbles of one word
        octets: list[Integer] = [()] * (len(codes) // OCTET)
        for lookup in codes.lookups:
            table = np.uint8(lookup.rows()[:, ::2] | lookup.rows()[:, 1::2] << 4).tobytes()
            for octet, (*first, last) in enumerate(_integers(lookup.indices)):
                octets[octet] += (*first, Step(last.piece, table))
        return PackedField(32, tuple(octets)), PackedField()
    if codes.ternary:
        digits = [(np.arange(256, dtype=np.uint32) * 3**digit % 256 * 3 >> 8).tobytes() for digit in range(5)]
        trits = tuple((Step(Piece(piece.byte, 0, 8, 0), digits[piece.shift]),) for piece in codes.planes[0])
        return PackedField(2, trits), PackedField()
    low, *high = codes.planes
    return _alone(low, 128 * codes.signed), _alone(high[0]) if high else PackedField()


def _scales(form: BlockFormat) -> PackedField:
    """Each scale, followed by its min. Six-bit ones take a byte, which costs K formats up to 0.125 bits a weight."""
    if form.scales is None:
        return PackedField()
    arrays = [_integers(array) for array in (form.scales, form.mins) if array]
    integers = tuple(integer for group in zip(*arrays, strict=True) for integer in group)
    return PackedField(4 if form.scales.bits <= 4 else 8, integers, 128 * form.scales.signed)


@cache
def layout_of(type_name: str) -> Layout:
    if type_name not in BLOCK_FORMATS:  # a block is an octet, moved 16 bits at a time
        bits = 32 if type_name == "F32" else 16
        values = PackedField(16, tuple(_half(at) for at in range(0, bits, 2)))
        unscaled = (0, 0, 0, 0, 1, 1, *[0] * 8)
        fields = (values, PackedField(), PackedField(), PackedField())
        return Layout(8, bits, fields, (_CODINGS.index(type_name), bits, *unscaled))

    form = BLOCK_FORMATS[type_name]
    size, (low, high), scales = len(form.codes), _codes(form.codes), _scales(form)
    factors = [replace(form, d_at=at).d for at in (form.d_at, form.dmin_at) if at is not None]
    d = PackedField(form.d.bits, tuple(integer for factor in factors for integer in _integers(factor)))
    constants = (
        _CODINGS.index("looked up" if form.table else "integers"),
        *(low.bits * len(low.integers) // size, high.bits, form.codes.zero + low.flip),
        *(scales.bits, form.scales.zero + scales.flip if form.scales else 0),
        *(form.group_size // OCTET, size // form.d_count // OCTET),
        0 if form.dmin_at is None else form.min_sign,
        *np.resize(np.array(form.table or 0, np.int8), 16).view(np.int32).tolist(),
        *(_D_CODINGS[form.d_type], bool(form.scales and form.scales.odd), round(-np.log2(form.unit))),
    )
    return Layout(size, TYPES[type_name].block_bytes, (low, high, scales, d), constants)


@cache
def repacking_steps(type_name: str) -> tuple[np.ndarray, list[int]]:
    """The bytes that tell repack.comp how to get each integer of a block, and where each field's share starts."""
    shares = []
    for field in layout_of(type_name).fields:
        steps = [step for integer in field.integers for step in integer]
        tables = list(dict.fromkeys(step.table for step in steps if step.table))
        starts = dict(zip(tables, accumulate(map(len, tables), initial=8 * len(steps)), strict=False))
        pairs = (bytes(piece) + (starts.get(table, 0) // 4).to_bytes(4, "little") for piece, table in steps)
        shares.append(b"".join([*pairs, *tables]))
    return np.frombuffer(b"".join(shares), np.uint8), list(accumulate(map(len, shares[:-1]), initial=0))
