"""How weights and activations lie in memory for the matmul tiles.

Weights are packed in panels of `lanes` rows. Each 4-byte word (or f16) of a block is followed by the same word of the
panel's other rows. One load then brings four codes of every row, each row in its own lane, so no sum crosses lanes.
Scales keep their bits, and come first. Codes are rearranged, at the same bits a weight, into slices of 32 that are all
laid out alike, so that one short loop serves a block of 256 and fits the CPU's cache of decoded instructions.
"""

from functools import cache, cached_property, reduce
from itertools import groupby, pairwise
from operator import itemgetter, or_

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import I8, I16, U8, U16, U32, Int, Vector
from minillm.quant.formats import BLOCK_FORMATS, Field, Piece, Plane
from minillm.quant.types import TYPES

QUAD = 4  # codes in a lane
SLICE = 32  # codes
EACH_BYTE = 0x01010101
# A matrix's panels are dealt out to this many parts, far apart. A core reads several streams a third faster than one.
STREAMS = 4


class Layout:
    """One tensor type on one instruction set."""

    def __init__(self, isa: Isa, type_name: str) -> None:
        self.isa, self.type_name = isa, type_name
        self.block_size, self.block_bytes = TYPES[type_name].block_size, TYPES[type_name].block_bytes
        self.panel_block_bytes = self.block_bytes * isa.lanes
        self.input_block_bytes = 4  # float weights meet float activations
        if type_name not in BLOCK_FORMATS:
            return
        self.form = form = BLOCK_FORMATS[type_name]
        self.groups = self.block_size // form.group_size
        self.slices = self.block_size // SLICE
        self.panel_slice_bytes = self.panel_block_bytes // self.slices  # scales included
        self.codes_at = min(plane[0].byte for plane in form.codes.planes)
        self.slice_bytes = SLICE * form.codes.bits // 8
        self._after_codes = self.block_bytes - self.codes_at - self.slices * self.slice_bytes
        signed = form.codes.signed or form.table is not None
        self.zero = 128 if signed and isa.unsigned_codes else form.codes.zero
        self.largest_code = 128 if signed else form.codes.zero or 2**form.codes.bits - 1  # in magnitude, less the zero

        # A block of activations is int8 codes, an f32 scale, and sums of each group's codes. The sums are
        # `Isa.start_sums` where codes have a zero, I16s where groups have mins, and one scaled f32 for a lone dmin.
        self.input_scale_at, self.input_sums_at = self.block_size, self.block_size + 4
        sum_bytes = 4 if self.zero else 2 if form.mins else 4 if form.dmin_at else 0
        self.input_block_bytes = self.input_sums_at + self.groups * sum_bytes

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


def two_of_four(quads: Vector, first: int, second: int) -> Vector:
    """Two of each lane's four bytes, as its two I16s."""
    order = [-1, first, -1, second] if quads.kind.signed else [first, -1, second, -1]
    halves = quads.pick([lane + i if i >= 0 else -1 for lane in range(0, quads.lanes, QUAD) for i in order]).view(I16)
    return halves >> 8 if quads.kind.signed else halves
