"""Reading the parts of a block, as its format describes them, for several rows at once."""

from collections.abc import Iterable, Iterator
from functools import cache, reduce
from itertools import pairwise
from operator import or_

import numpy as np

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer, loop
from minillm.backends.cpu.codegen.vector import F32, I8, I32, U8, U16, U32, Int, Vector, maximum, select
from minillm.quant.fields import OCTET, Field, Grid, Lookup, Plane
from minillm.quant.formats import BlockFormat

QUAD = 4  # codes in a lane
EACH_BYTE = 0x01010101
UNIT_KINDS = {1: U8, 2: U16, 4: U32}


class Interleaving:
    """A block is cut into units of up to four bytes, and each is followed by the same unit of the other rows."""

    def __init__(self, isa: Isa, form: BlockFormat, size: int, edges: Iterable[int], moved: int = 0) -> None:
        """A unit starts at each of `edges`. The last `moved` bytes come first."""
        self.isa, self.form, self.size, self._moved = isa, form, size, moved
        self._spans = spans = list(pairwise(sorted({0, size, *edges})))
        self.units = {at: min(4, stop - at) for start, stop in spans for at in range(start, stop, 4)}  # size by offset

    def longest_run(self) -> tuple[int, int]:
        """Of bytes with no edge among them."""
        return max(self._spans, key=lambda span: span[1] - span[0])

    def place(self, offset: int) -> int:
        return (offset + self._moved) % self.size * self.isa.lanes


class Block:
    """One block of `lanes` interleaved rows. With one lane, that is a block as the file has it."""

    def __init__(self, interleaving: Interleaving, address: Pointer, lanes: int) -> None:
        self.form, self.address, self.lanes = interleaving.form, address, lanes
        self._interleaving, self._isa = interleaving, interleaving.isa

    def at(self, offset: int) -> Pointer:
        return self.address + (offset if self.lanes == 1 else self._interleaving.place(offset))

    def _half(self, at: int) -> Vector:
        return self._isa.from_half(self.at(at).load(U16, self.lanes))

    def dmin(self) -> Vector:
        """With the format's sign."""
        assert self.form.dmin_at is not None
        return self._half(self.form.dmin_at) * self.form.min_sign

    def d(self, group: Int | int = 0, times: float = 1) -> Vector:
        """Times the format's unit and a power of two, exactly."""
        form, times = self.form, times * self.form.unit
        if form.d_type == "f16":
            d = self._half(form.d_at)
        elif form.d_type == "scattered f16":
            d = self._isa.from_half(self.integer(form.d, 0).to(U16))
        else:
            byte = (self.at(form.d_at) + group * self.lanes).load(U8, self.lanes)
            if form.d_type == "E8M0":  # halved at once, since its largest is no float32. The least two are subnormal.
                wide = byte.to(I32)
                d, times = maximum(wide - 1 << 23, wide + 1 << 21).view(F32), 2 * times
            else:  # the bits of an f16 that is 256 times smaller. The pattern for NaN counts as 0.
                bits = byte.to(U16)
                d, times = self._isa.from_half(select(bits - 0x7F > 0, (bits & 0x7F) << 7, 0)), 256 * times
        return d if times == 1 else d * times

    def _bits(self, byte: int, shift: int, to_bit: int, mask: int) -> Vector:
        units = self._interleaving.units
        at = max(at for at in units if at <= byte)
        assert 8 * (byte - at) + shift + mask.bit_length() <= 8 * units[at], "a piece lies within one unit"
        word = self.at(at).load(UNIT_KINDS[units[at]], self.lanes).to(U32)
        return (word << to_bit - shift - 8 * (byte - at)) & mask << to_bit

    def integer(self, field: Field, index: int) -> Vector:
        """Of every row, as it is stored."""
        pieces = (plane[index] for plane in field.planes)
        return reduce(or_, (self._bits(byte, shift, to_bit, 2**width - 1) for byte, shift, width, to_bit in pieces))

    def _plane_quad(self, pieces: Plane, quad: int) -> Vector:
        four = pieces[QUAD * quad : QUAD * quad + QUAD]
        mask = 2 ** four[0].width - 1
        if all(p[:2] == (four[0].byte + i, four[0].shift) for i, p in enumerate(four)):  # one shift serves all
            return self._bits(four[0].byte, four[0].shift, four[0].to_bit, mask * EACH_BYTE)
        return reduce(or_, (self._bits(p.byte, p.shift, p.to_bit + 8 * i, mask) for i, p in enumerate(four)))

    def quad(self, field: Field, quad: int) -> Vector:
        """Integers 4 * quad to 4 * quad + 3 of every row as they are stored, a byte each."""
        if field.ternary:  # multiplying moves the digit to the front, and the thirds of 256 tell which it is
            first = field.planes[0][QUAD * quad]
            fraction = self.at(first.byte).load(U8, QUAD * self.lanes) * 3**first.shift
            return (fraction > 85).to(U8) + (fraction > 170).to(U8)
        return reduce(or_, (self._plane_quad(p, quad) for p in field.planes)).view(I8 if field.signed else U8)

    def scales(self) -> Iterator[Vector]:
        """Each group's d * scale, which a float holds exactly. Nothing, for a format without scales."""
        if self.form.scales:
            yield from self._factors(self.form.scales, self.d(times=2.0**-24))

    def mins(self) -> Iterator[Vector]:
        if self.form.mins:
            yield from self._factors(self.form.mins, self.dmin() * 2.0**-24)

    def _factors(self, field: Field, d: Vector) -> Iterator[Vector]:
        for quad in range(len(field) // QUAD):
            four = self.quad(field, quad)
            four = four + four + 1 if field.odd else four - field.zero if field.zero else four
            for i in range(QUAD):  # a byte moved to the top of its lane keeps its sign, and grows by 2 ** 24
                top = [lane + i if byte == 3 else -1 for lane in range(0, four.lanes, 4) for byte in range(4)]
                yield four.pick(top).view(I32).to(F32) * d

    def write_codes(self, target: Pointer) -> None:
        """Every quad in turn."""
        codes, size = self.form.codes, QUAD * self.lanes
        if not isinstance(codes, Grid):
            for quad in range(len(codes) // QUAD):
                (target + quad * size).store(self.quad(codes, quad))
            return
        octets = len(codes) // OCTET
        indices = {lookup: Pointer.to_stack(octets * size) for lookup in codes.lookups}
        for lookup, start in indices.items():
            for octet in range(octets):
                (start + octet * size).store(self.integer(lookup.indices, octet))
        for at in loop(octets * size, size):
            nibbles = reduce(or_, (gather(lookup, start + at, self.lanes) for lookup, start in indices.items()))
            for half in range(2):
                (target + 2 * at + half * size).store(nibbles >> 4 * half & 15 * EACH_BYTE)


def gather(lookup: Lookup, indices: Pointer, lanes: int) -> Vector:
    """An octet of codes for each lane: its first quad in the low nibbles, and its second in the high ones.

    The indices are U16s, a word apart. Scalar loads beat the gather instructions of most CPUs.
    """
    table = Pointer.to_constant(_nibbles(lookup))
    return Vector.of([table.element(U32, (indices + lane * QUAD).load(U16)) for lane in range(lanes)])


@cache
def _nibbles(lookup: Lookup) -> bytes:
    rows = lookup.rows()
    assert len(rows) == 2**lookup.indices.bits, "no index may lie outside the table"
    return np.uint8(rows[:, :QUAD] | rows[:, QUAD:] << 4).tobytes()
