"""The arithmetic of the matmul tiles: `panels * lanes` weight rows against some tokens, a slice of k at a time.

For each group of weights, in the order of k, every tile on every instruction set does

    total += float(multiplier * sum(code * x)) * scale + min * (multiplier * sum(x))

with an exact integer sum and fused multiply-adds. So the choice of tile never changes a bit of the result.
"""

from collections.abc import Callable, Sequence
from itertools import chain, product
from typing import NamedTuple, Protocol

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer, Variable
from minillm.backends.cpu.codegen.isa.portable import plus
from minillm.backends.cpu.codegen.vector import F32, I8, I32, U8, U16, U32, Int, Vector, constant
from minillm.backends.cpu.matrices.blocks import EACH_BYTE, QUAD, gather
from minillm.backends.cpu.matrices.layout import SLICE, Layout, PackedBlock
from minillm.quant.fields import Grid


class Total(Protocol):
    def get(self) -> Vector: ...

    def set(self, x: Vector) -> None: ...


Totals = dict[tuple[int, int], Total]  # by (panel, token)


class InMemory(NamedTuple):
    address: Pointer
    lanes: int

    def get(self) -> Vector:
        return self.address.load(F32, self.lanes)

    def set(self, x: Vector) -> None:
        self.address.store(x)


class Packed:
    """A slice of one panel as the store holds it. Its codes are unpacked each time that they are used."""

    def __init__(self, block: PackedBlock, index: Int | int, unpacked: Pointer) -> None:
        self.block, self.index, self._unpacked, self._layout = block, index, unpacked, block.layout
        self._octets: dict[int, Vector] = {}

    def codes(self, quad: int) -> Vector:
        layout = self._layout
        codes = self._from_grid(quad) if layout.index_bits else self.block.packed_quad(self.index, quad)
        if table := layout.form.table:
            return layout.isa.look_up(constant([v + layout.zero for v in table], layout.code_kind), codes)
        return codes.view(U8) + 128 if codes.kind.signed and layout.zero else codes

    def _from_grid(self, quad: int) -> Vector:
        layout, isa, grid, (octet, half) = self._layout, self._layout.isa, self._layout.form.codes, divmod(quad, 2)
        assert isinstance(grid, Grid)
        if octet not in self._octets:
            pair = layout.groups + self.index * 2 + octet // 2
            nibbles = gather(grid.points[0], self._unpacked + pair * isa.vector_bytes + octet % 2 * U16.size, isa.lanes)
            if grid.signs:
                signs, top = self.block.slice_at(self.index).load(U32, isa.lanes), grid.bits - 1
                nibbles |= (signs << top - octet) & 0x11111111 << top
            self._octets[octet] = nibbles
        codes = self._octets[octet] >> 4 * half  # with three bits a code, each byte's top bit is clear
        return (codes if isa.looks_up_low_nibble and grid.bits < 4 else codes & 15 * EACH_BYTE).view(U8)

    def factor(self, group: int, is_min: bool) -> Vector:
        """A group's scale or its min. A block that has scales has them from `unpack_block`."""
        layout, form = self._layout, self._layout.form
        place = self.index * layout.slice_groups + group
        if form.scales:
            index = place + is_min * layout.groups
            return (self._unpacked + index * layout.isa.vector_bytes).load(F32, layout.isa.lanes)
        return self.block.dmin() if is_min else self.block.d(place)


def unpack_block(block: PackedBlock, target: Pointer) -> None:
    """What the block's slices share, a vector each: the groups' scales, and then their mins or the grid's indices."""
    vectors = chain(block.scales(), block.mins(), block.index_pairs())
    for index, vector in enumerate(vectors):
        (target + index * block.layout.isa.vector_bytes).store(vector)


class Panel(Protocol):
    def codes(self, quad: int) -> Vector: ...

    def factor(self, group: int, is_min: bool) -> Vector: ...


def add_slice(
    layout: Layout, totals: Totals, w: Sequence[Panel], x: list[Pointer], ahead: Sequence[Pointer] = (), level: int = 1
) -> None:
    """The innermost loop: four codes of every row, times four activations of each token. `ahead` is prefetched."""
    isa, group_quads, quads, depth = layout.isa, layout.form.group_size // QUAD, SLICE // QUAD, layout.depth
    running: dict[tuple[int, int], Vector] = {}
    dots: dict[tuple[int, int], Vector] = {}

    def finished(running: Vector, inputs: Pointer) -> Vector:
        return isa.finish_dot(running, word(isa, inputs + layout.multiplier_at) if layout.multiplies_early else None)

    def group_dot(p: int, t: int, multiplier: Vector | None) -> Vector:
        return dots.pop((p, t)) if dots else isa.finish_dot(running.pop((p, t)), multiplier)

    for quad in range(quads):
        # A tile of few tokens waits on memory, which is busiest if lines are asked for evenly.
        for line in ahead[quad * len(ahead) // quads : (quad + 1) * len(ahead) // quads]:
            line.prefetch(level)
        group, codes = quad // group_quads, [panel.codes(quad) for panel in w]
        sums = [inputs + (layout.sums_at + group * I32.size) for inputs in x]
        for t, inputs in enumerate(x):
            start = word(isa, sums[t]) if layout.zero and quad % group_quads == 0 else None
            so_far = [running.pop((p, t), start if depth == group_quads else None) for p in range(len(w))]
            results = isa.dots(so_far, codes, word(isa, inputs + QUAD * quad).view(I8))
            if depth < group_quads and (quad + 1) % depth == 0:
                for p, result in enumerate([isa.pin(finished(result, inputs)) for result in results]):
                    dots[p, t] = isa.pin(plus(dots.get((p, t), start), result))
            else:
                running |= {(p, t): result for p, result in enumerate(results)}
        if (quad + 1) % group_quads == 0:
            add_group(layout, totals, w, x, group, group_dot)


def add_group(
    layout: Layout,
    totals: Totals,
    w: Sequence[Panel],
    x: list[Pointer],
    group: int,
    dot: Callable[[int, int, Vector | None], Vector],
) -> None:
    """`dot(panel, token, multiplier)` is the group's integer sum, times the multiplier if it is given one."""
    isa, scales = layout.isa, [panel.factor(group, False) for panel in w]
    for t, inputs in enumerate(x):
        multiplier = word(isa, inputs + layout.multiplier_at)
        early = multiplier if layout.multiplies_early else None
        group_sum = word(isa, inputs + (layout.sums_at + group * I32.size)).view(F32)
        for p, panel in enumerate(w):
            whole = dot(p, t, early).to(F32)
            # Either way the exact product is rounded once.
            total = isa.fma(whole * multiplier.view(F32) if early is None else whole, scales[p], totals[p, t].get())
            total = isa.fma(panel.factor(group, True), group_sum, total) if layout.has_mins else total
            totals[p, t].set(isa.pin(total))


def word(isa: Isa, address: Pointer) -> Vector:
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
