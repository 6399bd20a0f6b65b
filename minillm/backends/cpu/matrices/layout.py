"""How weights and activations lie in memory for the matmul tiles.

Weights are packed in panels of `lanes` rows. Each 4-byte word (or f16) of a block is followed by the same word of the
panel's other rows. One load then brings four codes of every row, each row in its own lane, so no sum crosses lanes.
Scales keep their bits, and come first. Codes are rearranged, at the same bits a weight, into slices of 32 that are all
laid out alike, so that one short loop serves a block of 256 and fits the CPU's cache of decoded instructions.

A row of activations has one f32 step. Each slice of it is int8 codes, and a whole number that multiplies the step. That
is as fine as a float scale for each slice, and on AVX2 the multiplier rides on an instruction that is needed anyway.
"""

from functools import cache, cached_property, reduce
from itertools import groupby, pairwise
from operator import itemgetter, or_
from typing import Any

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import I8, U8, U16, U32, Int, Vector
from minillm.quant.formats import BLOCK_FORMATS, Field, Piece, Plane
from minillm.quant.types import TYPES

QUAD = 4  # codes in a lane
SLICE = 32  # codes
MOST_MULTIPLIER = 4096  # keeps a multiplied sum of 32 products of bytes within 31 bits
EACH_BYTE = 0x01010101
# A matrix's panels are dealt out to this many parts, far apart. A core reads several streams a third faster than one.
STREAMS = 4


class Layout:
    """One tensor type on one instruction set."""

    def __init__(self, isa: Isa, type_name: str) -> None:
        self.isa, self.type_name = isa, type_name
        self.block_size, self.block_bytes = TYPES[type_name].block_size, TYPES[type_name].block_bytes
        self.panel_block_bytes = self.block_bytes * isa.lanes
        if type_name not in BLOCK_FORMATS:
            return
        self.form = form = BLOCK_FORMATS[type_name]
        self.groups = self.block_size // form.group_size
        self.slices, self.slice_groups = self.block_size // SLICE, SLICE // form.group_size
        self.panel_slice_bytes = self.panel_block_bytes // self.slices  # scales included
        self.codes_at = min(plane[0].byte for plane in form.codes.planes)
        self.slice_bytes = SLICE * form.codes.bits // 8
        self._after_codes = self.block_bytes - self.codes_at - self.slices * self.slice_bytes
        self.has_mins = form.dmin_at is not None
        signed = form.codes.signed or form.table is not None
        # With neighbouring activations bounded together, a byte of weight cannot overflow AVX2's 16-bit sums, and
        # needs no work on its sign. That rounds a little coarser than a slice could, but finer than a block of 256.
        self.bounded_pairs = form.table is not None and self.slices > 1
        self.zero = 128 if signed and isa.prefers_unsigned(self.bounded_pairs) else form.codes.zero
        self.code_kind = I8 if signed and not self.zero else U8
        self.largest_code = 128 if signed else form.codes.zero or 2**form.codes.bits - 1  # in magnitude, less the zero
        self.depth = min(form.group_size // QUAD, isa.dot_depth(self.largest_code))  # quads in one running sum
        assert self.depth in (1, form.group_size // QUAD) or not self.zero, "a group's start must be used exactly once"
        self.multiplies_early = isa.finish_multiplies and self.depth > 1  # then the multiplier is two I16s, else an F32

        # A slice of activations is its codes, its multiplier, and a word for each group: `Isa.start_sums` where codes
        # have a zero, or the multiplied sum as f32 where groups have mins.
        self.multiplier_at, self.sums_at = SLICE, SLICE + 4
        self.input_slice_bytes = self.sums_at + 4 * self.slice_groups

    def input_at(self, index: Any) -> Any:
        """Where a slice starts in a row of activations. The step comes first."""
        return 4 + index * self.input_slice_bytes

    def input_bytes(self, k: int) -> int:
        return 4 * k if self.block_size == 1 else self.input_at(k // SLICE)

    def packed_at(self, offset: int) -> int:
        """Where a byte of the file's block goes in a panel's. Scales that follow the codes move before them."""
        return (offset + self._after_codes) % self.block_bytes * self.isa.lanes

    @cached_property
    def units(self) -> dict[int, int]:
        """The pieces in which a block is interleaved: size by offset."""
        if self.block_size == 1:
            return {0: self.block_bytes}
        form = self.form
        planes = [p for field in (form.codes, form.scales, form.mins) if field for p in field.planes]
        edges = sorted({form.d_at, form.dmin_at or 0, self.block_bytes, *(p[0].byte for p in planes)})
        spans = pairwise(edges)
        return {at: min(4, stop - at) for start, stop in spans for at in range(start, stop, 4)}

    @cached_property
    def quad_pieces(self) -> list[list[Piece]]:
        """Where each quad of a packed slice lies. `byte` is the offset of a word, whose four bytes are laid out alike.

        As many codes as fit lie whole in a byte, and cost one mask to unpack. The rest are cut from the bits left over.
        """
        bits = self.form.codes.bits
        words, whole_bits = range(0, 4 * bits, 4), 8 // bits * bits
        quads = [[Piece(word, shift, bits, 0)] for word in words for shift in range(0, whole_bits, bits)]
        spare = [(word, shift) for word in words for shift in range(whole_bits, 8)]
        for first in range(0, len(spare), bits):
            pieces: list[Piece] = []
            for word, run in groupby(spare[first : first + bits], key=itemgetter(0)):
                shifts = [shift for _, shift in run]
                pieces.append(Piece(word, shifts[0], len(shifts), sum(piece.width for piece in pieces)))
            quads.append(pieces)
        return quads


layout_of = cache(Layout)


class Block:
    """Reads one block of `lanes` interleaved rows. With one lane, that is a block as the file has it."""

    def __init__(self, layout: Layout, address: Pointer, lanes: int) -> None:
        self.layout, self.address, self.lanes = layout, address, lanes

    def _at(self, offset: int) -> Pointer:
        return self.address + (offset if self.lanes == 1 else self.layout.packed_at(offset))

    def half(self, at: int) -> Vector:
        return self.layout.isa.from_half(self._at(at).load(U16, self.lanes))

    def _bits(self, byte: int, shift: int, to_bit: int, mask: int) -> Vector:
        at = max(at for at in self.layout.units if at <= byte)
        word = self._at(at).load(U32 if self.layout.units[at] == 4 else U16, self.lanes).to(U32)
        return (word << to_bit - shift - 8 * (byte - at)) & mask << to_bit

    def _plane_quad(self, pieces: Plane, quad: int) -> Vector:
        four = pieces[QUAD * quad : QUAD * quad + QUAD]
        mask = 2 ** four[0].width - 1
        if four[-1].byte == four[0].byte + QUAD - 1 and four[-1].shift == four[0].shift:  # one shift serves all
            return self._bits(four[0].byte, four[0].shift, four[0].to_bit, mask * EACH_BYTE)
        return reduce(or_, (self._bits(p.byte, p.shift, p.to_bit + 8 * i, mask) for i, p in enumerate(four)))

    def quad(self, field: Field, quad: int) -> Vector:
        """Integers 4 * quad to 4 * quad + 3 of every row, a byte each. The field's zero is still in them."""
        return reduce(or_, (self._plane_quad(p, quad) for p in field.planes)).view(I8 if field.signed else U8)

    def slice_at(self, index: Int | int) -> Pointer:
        return self._at(self.layout.codes_at) + index * self.layout.slice_bytes * self.lanes

    def packed_quad(self, index: Int | int, quad: int) -> Vector:
        """Four codes of every row from a packed slice, a byte each."""
        start, codes = self.slice_at(index), self.layout.form.codes
        pieces = (
            ((start + word * self.lanes).load(U32, self.lanes) << to_bit - shift) & (2**width - 1) * EACH_BYTE << to_bit
            for word, shift, width, to_bit in self.layout.quad_pieces[quad]
        )
        return reduce(or_, pieces).view(I8 if codes.signed else U8)

    def values(self, field: Field, quad: int) -> Vector:
        """As `quad`, less the zero."""
        return self.quad(field, quad).view(I8) - field.zero if field.zero else self.quad(field, quad)
