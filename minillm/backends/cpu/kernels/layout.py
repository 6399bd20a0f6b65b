"""How weights and activations lie in memory for the matmul tiles.

Weights are packed in panels of `lanes` rows. Each 4-byte word (or f16) of a block is followed by the same word of the
panel's other rows. One load then brings four codes of every row, each row in its own lane, so no sum ever crosses lanes.
The bits a weight stay as they were in the file.
"""

from dataclasses import replace
from functools import cache, cached_property, reduce
from itertools import pairwise
from operator import or_

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.vector import I8, I16, U8, U16, U32, Pointer, Vector
from minillm.quant.formats import BLOCK_FORMATS, Field, Plane, plane
from minillm.quant.types import TYPES

QUAD = 4  # codes in a lane


class Layout:
    """One tensor type on one instruction set."""

    def __init__(self, isa: Isa, type_name: str) -> None:
        self.isa = isa
        self.block_size, self.block_bytes = TYPES[type_name].block_size, TYPES[type_name].block_bytes
        self.panel_block_bytes = self.block_bytes * isa.lanes
        self.input_block_bytes = 4  # float weights meet float activations
        if type_name not in BLOCK_FORMATS:
            return
        self.form = form = BLOCK_FORMATS[type_name]
        self.groups = self.block_size // form.group_size
        signed = form.codes.signed or form.table is not None
        self.zero = 128 if signed and isa.unsigned_codes else form.codes.zero
        self.largest_code = 128 if signed else form.codes.zero or 2**form.codes.bits - 1  # in magnitude, less the zero

        # A block of activations is int8 codes, an f32 scale, and sums of each group's codes. The sums are
        # `Isa.start_sums` where codes have a zero, I16s where groups have mins, and one scaled f32 for a lone dmin.
        self.input_scale_at, self.input_sums_at = self.block_size, self.block_size + 4
        sum_bytes = 4 if self.zero else 2 if form.mins else 4 if form.dmin_at else 0
        self.input_block_bytes = self.input_sums_at + self.groups * sum_bytes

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
    def packed_codes(self) -> Field:
        """Q5_0 and Q5_1 keep neighbours' fifth bits in one byte. Packing spreads them over the word's four."""
        planes = tuple(
            p if _is_bytewise(p, 0) else plane(len(p), at=p[0].byte, width=1, run=QUAD, to_bit=p[0].to_bit)
            for p in self.form.codes.planes
        )
        return replace(self.form.codes, planes=planes)


layout_of = cache(Layout)


def _is_bytewise(pieces: Plane, quad: int) -> bool:
    """Whether four neighbouring integers lie at the same bits of four neighbouring bytes."""
    first, last = pieces[QUAD * quad], pieces[QUAD * quad + QUAD - 1]
    return last.byte == first.byte + QUAD - 1 and last.shift == first.shift


class Block:
    """Reads one block of `lanes` interleaved rows. With one lane, that is a block as the file has it."""

    def __init__(self, layout: Layout, address: Pointer, lanes: int) -> None:
        self.layout, self.address, self.lanes = layout, address, lanes

    def half(self, at: int) -> Vector:
        return self.layout.isa.from_half((self.address + at * self.lanes).load(U16, self.lanes))

    def _bits(self, byte: int, shift: int, to_bit: int, mask: int) -> Vector:
        at = max(at for at in self.layout.units if at <= byte)
        word = (self.address + at * self.lanes).load(U32 if self.layout.units[at] == 4 else U16, self.lanes).to(U32)
        return (word << to_bit - shift - 8 * (byte - at)) & mask << to_bit

    def plane_quad(self, pieces: Plane, quad: int) -> Vector:
        four = pieces[QUAD * quad : QUAD * quad + QUAD]
        mask = 2 ** four[0].width - 1
        if _is_bytewise(pieces, quad):
            return self._bits(four[0].byte, four[0].shift, four[0].to_bit, mask * 0x01010101)
        return reduce(or_, (self._bits(p.byte, p.shift, p.to_bit + 8 * i, mask) for i, p in enumerate(four)))

    def quad(self, field: Field, quad: int) -> Vector:
        """Integers 4 * quad to 4 * quad + 3 of every row, a byte each. The field's zero is still in them."""
        return reduce(or_, (self.plane_quad(p, quad) for p in field.planes)).view(I8 if field.signed else U8)

    def values(self, field: Field, quad: int) -> Vector:
        """As `quad`, less the zero."""
        return self.quad(field, quad).view(I8) - field.zero if field.zero else self.quad(field, quad)


def two_of_four(quads: Vector, first: int, second: int) -> Vector:
    """Two of each lane's four bytes, as its two I16s."""
    order = [-1, first, -1, second] if quads.kind.signed else [first, -1, second, -1]
    halves = quads.pick([lane + i if i >= 0 else -1 for lane in range(0, quads.lanes, QUAD) for i in order]).view(I16)
    return halves >> 8 if quads.kind.signed else halves
