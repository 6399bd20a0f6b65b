"""The one layout that every weight format is repacked into, on the device.

A row becomes up to four fields: the low bits of its codes, their high bits, its groups' scales and its blocks' d. Each
is a plain little-endian array of integers. Four rows (a quad) are interleaved word by word, so that one 16-byte load
serves them all. `shaders/weights.glsl` reads it, specialised by the constants here.
"""

from collections.abc import Sequence
from copy import copy
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from minillm.backends.vulkan.device import Arena, Device, Kernel, Region
from minillm.backends.vulkan.dispatch import Copy, Dispatch, run_once
from minillm.quant.formats import BLOCK_FORMATS, BlockFormat, Piece, Plane
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.rounding import ceil_div, round_up

_CODINGS = ("integers", "looked up", "F16", "BF16", "F32")
_REPACK = Kernel("repack", (128,))
Integer = tuple[Piece, ...]  # at most two


class PackedField(NamedTuple):
    bits: int = 0
    integers: tuple[Integer, ...] = ()  # of one block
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
    return Piece(at, 0, 8, 0), Piece(at + 1, 0, 8, 8)


def _alone(plane: Plane, flip: int = 0) -> PackedField:
    return PackedField(plane[0].width, tuple((piece._replace(to_bit=0),) for piece in plane), flip)


def _scales(form: BlockFormat) -> PackedField:
    """Each scale, followed by its min. Six-bit ones take a byte, which costs K formats up to 0.125 bits a weight."""
    if form.scales is None:
        return PackedField()
    arrays = [zip(*array.planes, strict=True) for array in (form.scales, form.mins) if array]
    integers = tuple(integer for group in zip(*arrays, strict=True) for integer in group)
    return PackedField(4 if form.scales.bits <= 4 else 8, integers, 128 * form.scales.signed)


@cache
def layout_of(type_name: str) -> Layout:
    if type_name not in BLOCK_FORMATS:  # a block is an octet, moved 16 bits at a time
        bits = 32 if type_name == "F32" else 16
        values = PackedField(16, tuple(_half(at) for at in range(0, bits, 2)))
        unscaled = (0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0)
        return Layout(
            8, bits, (values, PackedField(), PackedField(), PackedField()), (_CODINGS.index(type_name), bits, *unscaled)
        )

    form = BLOCK_FORMATS[type_name]
    low = _alone(form.codes.planes[0], 128 * form.codes.signed)
    high = _alone(form.codes.planes[1]) if len(form.codes.planes) > 1 else PackedField()
    scales = _scales(form)
    d = PackedField(16, tuple(_half(at) for at in (form.d_at, form.dmin_at) if at is not None))
    constants = (
        _CODINGS.index("looked up" if form.table else "integers"),
        *(low.bits, high.bits, form.codes.zero + low.flip),
        *(scales.bits, form.scales.zero + scales.flip if form.scales else 0),
        *(form.group_size // 8, len(form.codes) // 8),
        0 if form.dmin_at is None else form.min_sign,
        *np.array(form.table or [0] * 16, np.int8).view(np.int32).tolist(),
    )
    return Layout(len(form.codes), TYPES[type_name].block_bytes, (low, high, scales, d), constants)


class Part(NamedTuple):
    first_quad: int
    quads: int
    region: Region


class Matrix:
    """Tensors of one fast type and width, packed one below the other or, if `interleaved`, row by row in turn.

    A stack holds as many for each of its `experts`, one expert after another, and each expert starts on a quad.
    """

    def __init__(
        self, device: Device, arena: Arena, tensors: Sequence[Weights], interleaved: bool = False, experts: int = 1
    ) -> None:
        self.type, self.experts = tensors[0].type.name, experts
        self.layout = layout_of(self.type)
        heights = [tensor.rows for tensor in tensors[: len(tensors) // experts]]
        self.rows, self.columns = sum(heights), tensors[0].columns  # of one expert
        self.octets = ceil_div(self.columns, 8)
        self._words = self.layout.words(self.columns)
        *self._field_starts, quad_words = accumulate(self._words, initial=0)
        self.arguments = (quad_words, *self._field_starts[1:])  # as the shaders take them

        quads, most = experts * ceil_div(self.rows, 4), max(1, device.info.buffer_bytes // (16 * quad_words))
        counts = [(first, min(most, quads - first)) for first in range(0, quads, most)]
        self.parts = [Part(first, count, arena.take(count * 16 * quad_words)) for first, count in counts]

        step = len(heights) if interleaved else 1
        offsets = range(step) if interleaved else list(accumulate(heights[:-1], initial=0))
        starts = [expert * round_up(self.rows, 4) + offset for expert in range(experts) for offset in offsets]
        for part in self.parts:
            self._repack(device, part, list(zip(tensors, starts, strict=True)), step)

    def copied(self, device: Device, arena: Arena) -> "Matrix":
        twin = copy(self)
        twin.parts = [part._replace(region=arena.take(part.region.size)) for part in self.parts]
        run_once(device, [Copy(old.region, new.region) for old, new in zip(self.parts, twin.parts, strict=True)])
        return twin

    def _repack(self, device: Device, part: Part, placed: Sequence[tuple[Weights, int]], step: int) -> None:
        """Rows are staged in their packed order, so that one submission takes any number of small tensors."""
        layout = self.layout
        blocks = ceil_div(self.columns, layout.block_size)
        row_bytes = blocks * layout.block_bytes
        table, table_starts = _piece_table(layout)
        with device.lock:
            host, local = device.staging
            most = (host.size - table.size) // row_bytes
            for done in range(0, 4 * part.quads, most):
                count = min(most, 4 * part.quads - done)
                filled = host.part(0, table.size + count * row_bytes)
                filled.mapped[: table.size] = table
                staged = filled.mapped[table.size :].reshape(count, row_bytes)
                for tensor, start in placed:
                    _stage(tensor, staged, start - 4 * part.first_quad - done, step)
                dispatches = []
                fields = zip(layout.fields, self._words, self._field_starts, table_starts, strict=True)
                for (bits, integers, flip), words, start, table_start in fields:
                    numbers = (
                        *(count, row_bytes, layout.block_bytes),
                        *(bits, len(integers), blocks * len(integers), flip),
                        *(words, start, self.arguments[0], done, 1),
                    )
                    grid = (ceil_div(count * words, _REPACK.constants[0]), 1, 1)  # empty for an absent field
                    regions = (local.part(table.size), local.part(table_start), part.region)
                    dispatches.append(Dispatch(_REPACK, grid, regions, numbers))
                run_once(device, [Copy(filled, local)], dispatches)


def _stage(tensor: Weights, staged: np.ndarray, start: int, step: int) -> None:
    """Copy the rows that fall within `staged`, where row i belongs at start + i * step."""
    first, end = (max(0, ceil_div(edge - start, step)) for edge in (0, len(staged)))
    if first < min(end, tensor.rows):
        rows = tensor.take(slice(first, end))
        places, size = staged[start + first * step :: step][: rows.rows], rows.data.shape[1]
        places[:, :size] = rows.data
        places[:, size:] = 0  # a row of floats need not be whole octets
        rows.release()


@cache
def _piece_table(layout: Layout) -> tuple[np.ndarray, list[int]]:
    """The bytes that tell repack.comp where each integer of a block lies, and where each field's share starts."""
    nothing = Piece(0, 0, 0, 0)
    pairs = [(*integer, nothing)[:2] for field in layout.fields for integer in field.integers]
    starts = accumulate((8 * len(field.integers) for field in layout.fields[:-1]), initial=0)
    return np.array(pairs, np.uint8).ravel(), list(starts)
