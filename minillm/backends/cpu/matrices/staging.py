"""A slice of one panel, unpacked once for many tokens, in the form that suits the instruction set."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from minillm.backends.cpu.codegen.flow import Pointer
from minillm.backends.cpu.codegen.vector import F32, I8, I32, I64, U8, Vector, constant
from minillm.backends.cpu.matrices import tiles
from minillm.backends.cpu.matrices.blocks import QUAD
from minillm.backends.cpu.matrices.layout import SLICE, Layout
from minillm.backends.cpu.matrices.tiles import Packed, Totals, word

QUADS = SLICE // QUAD


class Staged:
    """Its codes, a byte each, and then its factors as floats."""

    def __init__(self, layout: Layout, address: Pointer) -> None:
        self._layout, self._address, self._isa = layout, address, layout.isa

    @classmethod
    def size(cls, layout: Layout) -> int:
        return (QUADS + layout.slice_groups * (1 + layout.has_mins)) * layout.isa.vector_bytes

    def at(self, index: int) -> Pointer:
        return self._address + index * self._isa.vector_bytes

    def codes(self, quad: int) -> Vector:
        return self.at(quad).load(self._layout.code_kind, self._isa.vector_bytes)

    def factor(self, group: int, is_min: bool) -> Vector:
        return self.at(QUADS + is_min * self._layout.slice_groups + group).load(F32, self._isa.lanes)

    def fill(self, source: Packed) -> None:
        for quad in range(QUADS):
            self.at(quad).store(source.codes(quad))
        self._fill_factors(source)

    def _fill_factors(self, source: Packed) -> None:
        factors = product([False, True][: 1 + self._layout.has_mins], range(self._layout.slice_groups))
        for index, (is_min, group) in enumerate(factors, QUADS):
            self.at(index).store(source.factor(group, is_min))

    @staticmethod
    def add_slice(layout: Layout, totals: Totals, w: Sequence[Any], x: list[Pointer]) -> None:
        tiles.add_slice(layout, totals, w, x)


class SplitSigns(Staged):
    """Signed codes, where the CPU multiplies only unsigned ones: their sizes, the scale, their signs, and a correction.

    With s all ones where w is negative, w * x = |w| * (x ^ s) - |w| * s. Every pipe of a core can do the XOR, whereas
    moving the sign competes with the multiplications.
    """

    _SIGNS, _CORRECTION = QUADS + 1, 2 * QUADS + 1

    @classmethod
    def size(cls, layout: Layout) -> int:
        return (cls._CORRECTION + 1) * layout.isa.vector_bytes

    def fill(self, source: Packed) -> None:
        excess = None
        for quad in range(QUADS):
            signs = (codes := source.codes(quad)) >> 7
            sizes = ((codes ^ signs) - signs).view(U8)
            self.at(quad).store(sizes)
            self.at(self._SIGNS + quad).store(signs)
            excess = self._isa.dot(excess, sizes, signs)
        assert excess is not None
        self.at(self._CORRECTION).store(-self._isa.finish_dot(excess, None))
        self._fill_factors(source)

    @staticmethod
    def add_slice(layout: Layout, totals: Totals, w: Sequence[Any], x: list[Pointer]) -> None:
        isa, dots = layout.isa, dict[tuple[int, int], Vector]()
        for quad in range(QUADS):
            sizes = [panel.codes(quad).view(U8) for panel in w]
            signs = [panel.at(SplitSigns._SIGNS + quad).load(I8, isa.vector_bytes) for panel in w]
            for t, inputs in enumerate(x):
                activations = word(isa, inputs + QUAD * quad).view(I8)
                for p, panel in enumerate(w):
                    so_far = dots[p, t] if quad else panel.at(SplitSigns._CORRECTION).load(I32, isa.lanes)
                    dots[p, t] = isa.pin(so_far + isa.finish_dot(isa.dot(None, sizes[p], activations ^ signs[p]), None))
        tiles.add_group(layout, totals, w, x, 0, lambda p, t, _: dots[p, t])


class Paired(Staged):
    """For an instruction that multiplies two rows by two tokens, eight codes deep.

    Each two quads of the panel's four rows become eight codes of its first two rows, and then of its last two.
    """

    def fill(self, source: Packed) -> None:
        for quad in range(0, QUADS, 2):
            self.at(quad).store(source.codes(quad).view(I32).interleave(source.codes(quad + 1).view(I32)))
        self._fill_factors(source)

    @staticmethod
    def add_slice(layout: Layout, totals: Totals, w: Sequence[Any], x: list[Pointer]) -> None:
        for group in range(layout.slice_groups):
            Paired._add_group(layout, totals, w, x, group)

    @staticmethod
    def _add_group(layout: Layout, totals: Totals, w: Sequence[Any], x: list[Pointer], group: int) -> None:
        isa, size, firsts = layout.isa, layout.form.group_size, range(0, len(x), 2)
        sums = dict.fromkeys(product(range(len(w)), firsts, (0, 1)), constant(0, I32, isa.lanes))
        for at in range(group * size, (group + 1) * size, 2 * QUAD):
            pairs = {t: Vector.of([(inputs + at).load(I64) for inputs in x[t : t + 2]]).view(I8) for t in firsts}
            for p, half in product(range(len(w)), (0, 1)):
                rows = w[p].codes(at // QUAD + half)
                for t in firsts:
                    sums[p, t, half] = isa.pin(isa.pair_dots(sums[p, t, half], pairs[t], rows))

        def dot(p: int, t: int, _: Vector | None) -> Vector:
            low, high = (sums[p, t - t % 2, half].view(I64) for half in (0, 1))
            rows = low.interleave(high).pick([2 * (t % 2), 2 * (t % 2) + 1]).view(I32)
            return rows + word(isa, x[t] + (layout.sums_at + group * I32.size)) if layout.zero else rows

        tiles.add_group(layout, totals, w, x, group, dot)


def staging_of(layout: Layout) -> type[Staged]:
    if layout.isa.multiplies_pairs:
        return Paired
    return SplitSigns if layout.code_kind.signed and layout.isa.moves_signs else Staged
