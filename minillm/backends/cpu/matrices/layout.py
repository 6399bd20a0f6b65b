"""How weights and activations lie in memory for the matmul tiles.

Weights are packed in panels of `lanes` rows. Each 4-byte word (or f16) of a block is followed by the same word of the
panel's other rows. One load then brings four codes of every row, each row in its own lane, so no sum crosses lanes.
Scales keep their bits, and come first. Codes are rearranged, at the same bits a weight, into slices of 32 that are all
laid out alike, so that one short loop serves a block of 256 and fits the CPU's cache of decoded instructions.
The smallest types keep their grid's indices instead (see `quant/packed.py`), and the tiles look the codes up.

A row of activations has one f32 step. Each slice of it is int8 codes, and a whole number that multiplies the step. That
is as fine as a float scale for each slice, and on AVX2 the multiplier rides on an instruction that is needed anyway.
"""

from collections.abc import Iterator
from functools import cache, cached_property, reduce
from itertools import groupby
from operator import itemgetter, or_
from typing import Any

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import I8, I32, U8, U32, Int, Vector, maximum
from minillm.backends.cpu.matrices.blocks import EACH_BYTE, QUAD, Block, Interleaving
from minillm.quant.fields import Field, Piece
from minillm.quant.formats import BLOCK_FORMATS
from minillm.quant.packed import packed_type, recoding_of
from minillm.quant.types import TYPES

SLICE = 32  # codes
MOST_MULTIPLIER = 4096  # keeps a multiplied sum of 32 products of bytes within 31 bits
# A matrix's panels are dealt out to this many parts, far apart. A core reads several streams a third faster than one.
STREAMS = 4
EACH_HALF = 0x00010001
_LARGEST_PAIR = 134  # and 1 more by rounding, which times the largest moved code, 241, still fits in 16 bits
_SMALL = 64  # a table's values up to this size, moved up to 0, stay below 128


class Layout:
    """One tensor type on one instruction set."""

    def __init__(self, isa: Isa, type_name: str) -> None:
        self.isa, self.type_name = isa, type_name
        self.block_size, self.block_bytes = TYPES[type_name].block_size, TYPES[type_name].block_bytes  # in the file
        self.panel_block_bytes = packed_type(type_name).block_bytes * isa.lanes
        if type_name not in BLOCK_FORMATS:
            return
        self.form = form = BLOCK_FORMATS[type_name]
        self.groups = self.block_size // form.group_size
        self.slices, self.slice_groups = self.block_size // SLICE, SLICE // form.group_size
        self.panel_slice_bytes = self.panel_block_bytes // self.slices  # scales included
        self.has_mins = form.dmin_at is not None
        self._place_weights()
        self._plan_sums()

        # A slice of activations is its codes, its multiplier, and a word for each group: `Isa.start_sums` where codes
        # have a zero, or the multiplied sum as f32 where groups have mins.
        self.multiplier_at, self.sums_at = SLICE, SLICE + 4
        self.input_slice_bytes = self.sums_at + 4 * self.slice_groups

    def _place_weights(self) -> None:
        isa, form, recoding = self.isa, self.form, recoding_of(self.type_name)
        codes = form.codes if isinstance(form.codes, Field) else form.codes.points[0].indices
        self.codes_at = min(plane[0].byte for plane in codes.planes)
        self.code_bits, self.index_bits, self.indices_at = form.codes.bits, 0, 0
        if recoding:
            self.filed = Interleaving(isa, form, self.block_bytes, [self.codes_at])
            self.packed = Interleaving(isa, recoding.form, recoding.block_bytes, [2])
            _, self.indices_at, self.index_bits, self.code_bits = recoding
            self.codes_at = recoding.codes_at
            return
        fields = (field for field in (codes, form.scales, form.mins) if field)
        edges = [*range(form.d_at, form.d_at + form.d_count), form.dmin_at or 0]
        edges += [plane[0].byte for field in fields for plane in field.planes]
        after_codes = self.block_bytes - self.codes_at - self.block_size * self.code_bits // 8
        self.filed = self.packed = Interleaving(isa, form, self.block_bytes, edges, moved=after_codes)

    def _plan_sums(self) -> None:
        """AVX2 adds products in 16 bits. On every set, activations are rounded so that those cannot overflow."""
        isa, form, quads = self.isa, self.form, self.form.group_size // QUAD
        self.bounded_pairs, self.largest_sum = False, 0
        if form.table and (largest := max(map(abs, form.table))) < _SMALL:
            self.zero, self.code_kind, self.depth = -min(form.table), U8, quads
            # Half of a group shares a 16-bit sum. The sizes of its activations seldom add up to this.
            if largest * 127 * 2 * quads > 32767:
                self.largest_sum = 32767 // largest - 2 * quads  # with room to round each
        else:
            signed = form.codes.signed or form.table is not None
            # With neighbouring activations bounded together, a byte of weight needs no work on its sign. That rounds a
            # little coarser than a slice could, but finer than a block of 256.
            self.bounded_pairs = form.table is not None and self.slices > 1
            self.zero = 128 if signed and isa.prefers_unsigned(self.bounded_pairs) else form.codes.zero
            self.code_kind = I8 if signed and not self.zero else U8
            largest = 128 if signed else max(form.codes.zero, 2**form.codes.bits - 1 - form.codes.zero)  # less the zero
            self.depth = min(quads, isa.dot_depth(largest))  # quads in one running sum
        assert self.depth in (1, quads) or not self.zero, "a group's start must be used exactly once"
        self.multiplies_early = isa.finish_multiplies and self.depth > 1  # then the multiplier is two I16s, else an F32

    def sizes(self, values: Vector) -> Vector:
        """What a slice's step must bring within 127. As integers, among which NaN is the largest, and so is kept."""

        def with_neighbour(x: Vector, apart: int) -> Vector:
            return x + x.pick([lane ^ apart for lane in range(SLICE)])

        if self.bounded_pairs:
            bounded = abs(with_neighbour(values, 1) * (127 / _LARGEST_PAIR))
        elif self.largest_sum:
            distances = (apart for apart in (1, 4, 8, 16) if apart < self.form.group_size)
            bounded = abs(reduce(with_neighbour, distances, abs(values) * (127 / self.largest_sum)))
        else:
            return abs(values).view(I32)
        return maximum(abs(values).view(I32), bounded.view(I32))

    def input_at(self, index: Any) -> Any:
        """Where a slice starts in a row of activations. The step comes first."""
        return 4 + index * self.input_slice_bytes

    def input_bytes(self, k: int) -> int:
        return 4 * k if self.block_size == 1 else self.input_at(k // SLICE)

    @cached_property
    def quad_pieces(self) -> list[list[Piece]]:
        """Where each quad of a packed slice lies. `byte` is the offset of a word, whose bytes are laid out alike."""
        if self.index_bits:  # only the signs, where one shift brings an octet's to the nibbles of its point
            top = self.form.codes.bits - 1
            return [[Piece(0, quad // 2 + quad % 2 * 4, 1, top)] * self.code_bits for quad in range(SLICE // QUAD)]
        return _dealt(self.code_bits, 8)

    @cached_property
    def pair_pieces(self) -> list[list[Piece]]:
        """The same for each two of a block's indices, and a word's two halves."""
        return _dealt(self.index_bits, 16) if self.index_bits else []


layout_of = cache(Layout)


def _dealt(bits: int, room: int) -> list[list[Piece]]:
    """`room` integers in `bits` places of `room` bits each.

    As many as fit lie whole in a place, and cost one mask to unpack. The rest are cut from the bits left over.
    """
    words, whole_bits = range(0, 4 * bits, 4), room // bits * bits
    integers = [[Piece(word, shift, bits, 0)] for word in words for shift in range(0, whole_bits, bits)]
    spare = [(word, shift) for word in words for shift in range(whole_bits, room)]
    for first in range(0, len(spare), bits):
        pieces: list[Piece] = []
        for word, run in groupby(spare[first : first + bits], key=itemgetter(0)):
            shifts = [shift for _, shift in run]
            pieces.append(Piece(word, shifts[0], len(shifts), sum(piece.width for piece in pieces)))
        integers.append(pieces)
    return integers


class PackedBlock(Block):
    """One block of a panel, as the store holds it."""

    def __init__(self, layout: Layout, address: Pointer) -> None:
        super().__init__(layout.packed, address, layout.isa.lanes)
        self.layout = layout

    def slice_at(self, index: Int | int) -> Pointer:
        return self.at(self.layout.codes_at) + index * (SLICE * self.layout.code_bits // 8) * self.lanes

    def packed_quad(self, index: Int | int, quad: int) -> Vector:
        """Four codes of every row from a packed slice, a byte each."""
        codes = self._joined(self.slice_at(index), self.layout.quad_pieces[quad], EACH_BYTE)
        return codes.view(I8 if self.form.codes.signed else U8)

    def index_pairs(self) -> Iterator[Vector]:
        return (self._joined(self.at(self.layout.indices_at), pair, EACH_HALF) for pair in self.layout.pair_pieces)

    def _joined(self, start: Pointer, pieces: list[Piece], each: int) -> Vector:
        parts = (
            ((start + word * self.lanes).load(U32, self.lanes) << to_bit - shift) & (2**width - 1) * each << to_bit
            for word, shift, width, to_bit in pieces
        )
        return reduce(or_, parts)
