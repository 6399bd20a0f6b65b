"""The arithmetic of the matmul tiles: `panels * lanes` weight rows against some tokens, a slice of k at a time.

For each group of weights, in the order of k, every tile on every instruction set does

    total += float(multiplier * sum(code * x)) * scale + min * (multiplier * sum(x))

with an exact integer sum and fused multiply-adds. So the choice of tile never changes a bit of the result.
"""

from collections.abc import Sequence
from itertools import chain, product
from typing import Protocol

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer, Variable
from minillm.backends.cpu.codegen.isa.portable import plus
from minillm.backends.cpu.codegen.vector import F32, I8, I32, U8, U16, U32, Int, Vector, constant
from minillm.backends.cpu.matrices.layout import QUAD, SLICE, Block, Layout


class Total(Protocol):
    def get(self) -> Vector: ...

    def set(self, x: Vector) -> None: ...


Totals = dict[tuple[int, int], Total]  # by (panel, token)


class Packed:
    """A slice of one panel as the store holds it. Its codes are unpacked each time that they are used."""

    def __init__(self, block: Block, index: Int | int, scales: Pointer) -> None:
        self.block, self.index, self._scales, self._layout = block, index, scales, block.layout

    def codes(self, quad: int) -> Vector:
        layout, codes = self._layout, self.block.packed_quad(self.index, quad)
        if table := layout.form.table:
            return layout.isa.look_up(constant([v + layout.zero for v in table], layout.code_kind), codes)
        return codes.view(U8) + 128 if codes.kind.signed and layout.zero else codes

    def factor(self, group: int, is_min: bool) -> Vector:
        """A group's scale or its min. A block of several slices has them from `unpack_factors`."""
        layout = self._layout
        if not layout.form.scales:
            return _block_factor(self.block, is_min)
        place = 2 * (self.index * layout.slice_groups + group) + int(is_min)
        return (self._scales + place * layout.isa.vector_bytes).load(F32, layout.isa.lanes)


def _block_factor(block: Block, is_min: bool) -> Vector:
    form = block.layout.form
    return block.half(form.dmin_at) * form.min_sign if is_min and form.dmin_at else block.half(form.d_at)


def unpack_factors(block: Block, target: Pointer) -> None:
    """Each group's d * scale and dmin * min, which floats hold exactly."""
    layout = block.layout
    for is_min, field in enumerate((layout.form.scales, layout.form.mins)):
        for quad in range(layout.groups // QUAD) if field else ():
            assert field
            four, d = block.values(field, quad), _block_factor(block, bool(is_min)) * 2.0**-24
            for i in range(QUAD):  # a byte moved to the top of its lane keeps its sign
                top = four.pick(
                    [lane + i if byte == 3 else -1 for lane in range(0, four.lanes, 4) for byte in range(4)]
                )
                (target + (2 * (QUAD * quad + i) + is_min) * layout.isa.vector_bytes).store(top.view(I32).to(F32) * d)


class Staged:
    """A slice of one panel, unpacked once for many tokens: its codes a byte each, and then its factors as floats."""

    def __init__(self, layout: Layout, address: Pointer) -> None:
        self._layout, self._address, self._isa = layout, address, layout.isa

    @staticmethod
    def size(layout: Layout) -> int:
        return (SLICE // QUAD + layout.slice_groups * (1 + layout.has_mins)) * layout.isa.vector_bytes

    def codes(self, quad: int) -> Vector:
        return (self._address + quad * self._isa.vector_bytes).load(self._layout.code_kind, self._isa.vector_bytes)

    def factor(self, group: int, is_min: bool) -> Vector:
        place = SLICE // QUAD + is_min * self._layout.slice_groups + group
        return (self._address + place * self._isa.vector_bytes).load(F32, self._isa.lanes)

    def fill(self, source: Packed) -> None:
        factors = product([False, True][: 1 + self._layout.has_mins], range(self._layout.slice_groups))
        vectors = chain(
            map(source.codes, range(SLICE // QUAD)), (source.factor(group, kind) for kind, group in factors)
        )
        for index, vector in enumerate(vectors):
            (self._address + index * self._isa.vector_bytes).store(vector)


def add_slice(
    layout: Layout, totals: Totals, w: Sequence[Packed | Staged], x: list[Pointer], ahead: list[Pointer]
) -> None:
    """The innermost loop: four codes of every row, times four activations of each token. `ahead` is prefetched."""
    isa, group_quads, quads, depth = layout.isa, layout.form.group_size // QUAD, SLICE // QUAD, layout.depth
    running: dict[tuple[int, int], Vector] = {}
    dots: dict[tuple[int, int], Vector] = {}

    def finished(running: Vector, inputs: Pointer) -> Vector:
        return isa.finish_dot(running, _word(isa, inputs + layout.multiplier_at) if layout.multiplies_early else None)

    for quad in range(quads):
        # A tile of few tokens waits on memory, which is busiest if lines are asked for evenly.
        for line in ahead[quad * len(ahead) // quads : (quad + 1) * len(ahead) // quads]:
            line.prefetch()
        group, codes = quad // group_quads, [panel.codes(quad) for panel in w]
        sums = [inputs + (layout.sums_at + group * I32.size) for inputs in x]
        for t, inputs in enumerate(x):
            start = _word(isa, sums[t]) if layout.zero and quad % group_quads == 0 else None
            so_far = [running.pop((p, t), start if depth == group_quads else None) for p in range(len(w))]
            results = isa.dots(so_far, codes, _word(isa, inputs + QUAD * quad).view(I8))
            if depth < group_quads and (quad + 1) % depth == 0:
                for p, result in enumerate([isa.pin(finished(result, inputs)) for result in results]):
                    dots[p, t] = isa.pin(plus(dots.get((p, t), start), result))
            else:
                running |= {(p, t): result for p, result in enumerate(results)}
        if (quad + 1) % group_quads:
            continue
        scales = [panel.factor(group, False) for panel in w]
        for t, inputs in enumerate(x):
            multiplier, group_sum = _word(isa, inputs + layout.multiplier_at), _word(isa, sums[t]).view(F32)
            for p, panel in enumerate(w):
                early = multiplier if layout.multiplies_early else None
                dot = (dots.pop((p, t)) if dots else isa.finish_dot(running.pop((p, t)), early)).to(F32)
                # Either way the exact product is rounded once.
                total = isa.fma(dot * multiplier.view(F32) if early is None else dot, scales[p], totals[p, t].get())
                totals[p, t].set(
                    isa.pin(isa.fma(panel.factor(group, True), group_sum, total) if layout.has_mins else total)
                )


def _word(isa: Isa, address: Pointer) -> Vector:
    return address.load(I32).splat(isa.lanes)


def zeros(isa: Isa, panels: int, tokens: int) -> Totals:
    return {cell: Variable(constant(0, F32, isa.lanes)) for cell in product(range(panels), range(tokens))}


def load_floats(isa: Isa, type_name: str, address: Pointer, lanes: int) -> Vector:
    if type_name == "F32":
        return address.load(F32, lanes)
    bits = address.load(U16, lanes)
    return isa.from_half(bits) if type_name == "F16" else (bits.to(U32) << 16).view(F32)


def add_floats(isa: Isa, type_name: str, totals: Totals, w: list[Pointer], x: list[Pointer]) -> None:
    # Whichever side is smaller waits in registers while the other goes past.
    columns: dict[int, Vector] = {}
    activations: dict[int, Vector] = {}
    for p, t in sorted(totals, key=lambda cell: cell if len(x) < len(w) else cell[::-1]):
        columns[p] = columns[p] if p in columns else load_floats(isa, type_name, w[p], isa.lanes)
        activations[t] = activations[t] if t in activations else x[t].load(F32).splat(isa.lanes)
        totals[p, t].set(isa.pin(isa.fma(columns[p], activations[t], totals[p, t].get())))
