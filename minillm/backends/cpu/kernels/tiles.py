"""The matmul tiles: `panels * lanes` weight rows against `tokens` activation rows, summed along k in registers.

Every tile of a type does the same arithmetic in the same order for each output, so the choice of tile changes the speed
and never a bit of the result. With `resume`, a tile continues the sums that an earlier block of k left in `out`.
"""

from collections.abc import Iterator
from itertools import product

from minillm.backends.cpu.isa.portable import Isa, plus
from minillm.backends.cpu.kernels.layout import QUAD, Block, Layout, layout_of, two_of_four
from minillm.backends.cpu.vector import F32, I8, I16, I32, U8, U16, U32, Int, Pointer, Variable, Vector, constant, loop

PREFETCH_BYTES = 2048
Cells = dict[tuple[int, int], Vector]  # by (panel, token)


def tile(
    isa: Isa,
    type_name: str,
    panels: int,
    tokens: int,
    *,
    out: Pointer,
    weights: Pointer,
    inputs: Pointer,
    blocks: Int,
    out_stride: Int,
    panel_stride: Int,
    input_stride: Int,
    resume: Int,
) -> None:
    layout = layout_of(isa, type_name)
    cells = product(range(panels), range(tokens))
    homes = {(p, t): out + t * out_stride + p * isa.lanes * F32.size for p, t in cells}
    totals = {cell: Variable(constant(0, F32, isa.lanes)) for cell in homes}
    for _ in loop(resume):
        for cell, home in homes.items():
            totals[cell].set(home.load(F32, isa.lanes))

    # Memory is quickest as one stream, so a tile of several panels prefetches the next tile from end to end.
    ahead = weights + (PREFETCH_BYTES if panels == 1 else panels * panel_stride)
    panel_starts = [weights + p * panel_stride for p in range(panels)]
    token_starts = [inputs + t * input_stride for t in range(tokens)]
    for block in loop(blocks):
        (ahead + block * (panels * layout.panel_block_bytes)).prefetch(panels * layout.panel_block_bytes)
        w = [start + block * layout.panel_block_bytes for start in panel_starts]
        x = [start + block * layout.input_block_bytes for start in token_starts]
        if layout.block_size == 1:
            _add_floats(isa, type_name, totals, w, x)
        else:
            _add_block(layout, totals, [Block(layout, address, isa.lanes) for address in w], x)

    for cell, home in homes.items():
        home.store(totals[cell].get())


def load_floats(isa: Isa, type_name: str, address: Pointer, lanes: int) -> Vector:
    if type_name == "F32":
        return address.load(F32, lanes)
    bits = address.load(U16, lanes)
    return isa.from_half(bits) if type_name == "F16" else (bits.to(U32) << 16).view(F32)


def _add_floats(
    isa: Isa, type_name: str, totals: dict[tuple[int, int], Variable], w: list[Pointer], x: list[Pointer]
) -> None:
    # Whichever side is smaller waits in registers while the other goes past.
    columns: dict[int, Vector] = {}
    activations: dict[int, Vector] = {}
    for p, t in sorted(totals, key=lambda cell: cell if len(x) < len(w) else cell[::-1]):
        columns[p] = columns.get(p) or load_floats(isa, type_name, w[p], isa.lanes)
        activations[t] = activations.get(t) or x[t].load(F32).splat(isa.lanes)
        totals[p, t].set(isa.pin(isa.fma(columns[p], activations[t], totals[p, t].get())))


def _add_block(layout: Layout, totals: dict[tuple[int, int], Variable], w: list[Block], x: list[Pointer]) -> None:
    """total += x's scale * (d * sum(scale * code * x) + min_sign * dmin * sum(min * x)), with exact integer sums."""
    isa, form = layout.isa, layout.form
    dots = _code_dots(layout, w, x)
    for p, block in enumerate(w):
        d = block.half(form.d_at)
        dmin = block.half(form.dmin_at) * form.min_sign if form.dmin_at else None
        min_dots = _min_dots(layout, block, x) if form.mins else []
        for t, activations in enumerate(x):
            total, dot = totals[p, t].get(), dots[p, t].to(F32)
            scale = (activations + layout.input_scale_at).load(F32)
            if dmin and min_dots:
                total = isa.fma(isa.fma(min_dots[t].to(F32), dmin, dot * d), scale, total)
            else:
                total = isa.fma(dot, d * scale, total)
                if dmin:
                    total = isa.fma(dmin, (activations + layout.input_sums_at).load(F32), total)
            totals[p, t].set(isa.pin(total))


def _code_dots(layout: Layout, w: list[Block], x: list[Pointer]) -> Cells:
    """sum(scale * (code - zero) * x) over a block. It stays below 2**28."""
    isa, scales = layout.isa, layout.form.scales
    dots: Cells = {}
    for group, quads in _runs(layout):
        running: Cells = {}
        if layout.zero:
            starts = [_word(isa, activations + (layout.input_sums_at + 4 * group)) for activations in x]
            running = {(p, t): starts[t] for p, t in product(range(len(w)), range(len(x)))}
        for quad in quads:
            codes = [_codes(layout, block, quad) for block in w]
            for t, activations in enumerate(x):
                four = _word(isa, activations + QUAD * quad).view(I8)
                for p in range(len(w)):
                    running[p, t] = isa.dot(running.get((p, t)), codes[p], four)
                    if len(quads) == 1:  # nothing to wait for, and finishing now frees a register
                        scale = scales and _scale(w[p], group)
                        dots[p, t] = isa.pin(plus(dots.get((p, t)), isa.finish_dot(running.pop((p, t)), scale)))
                    else:
                        running[p, t] = isa.pin(running[p, t])
        for p, block in enumerate(w if running else []):
            scale = scales and _scale(block, group)
            for t in range(len(x)):
                dots[p, t] = isa.pin(plus(dots.get((p, t)), isa.finish_dot(running[p, t], scale)))
    return dots


def _scale(block: Block, group: int) -> Vector:
    return two_of_four(block.values(block.layout.form.scales, group // QUAD), group % QUAD, group % QUAD)


def _runs(layout: Layout) -> Iterator[tuple[int, range]]:
    """The runs of quads that share a scale and fit one running sum, each with its group."""
    quads_a_group = layout.form.group_size // QUAD
    length = min(quads_a_group, layout.isa.dot_depth(layout.largest_code))
    assert length == quads_a_group or not layout.zero, "a group's start must be used exactly once"
    for first in range(0, layout.block_size // QUAD, length):
        yield first // quads_a_group, range(first, first + length)


def _codes(layout: Layout, block: Block, quad: int) -> Vector:
    codes, table = block.quad(layout.packed_codes, quad), layout.form.table
    if table:
        return layout.isa.look_up(constant([v + layout.zero for v in table], U8 if layout.zero else I8), codes)
    return codes.view(U8) + 128 if codes.kind.signed and layout.zero else codes


def _min_dots(layout: Layout, block: Block, x: list[Pointer]) -> list[Vector]:
    """sum(min * x) over a block, from the activations' group sums, two groups at a time."""
    isa = layout.isa
    assert layout.form.mins
    dots: dict[int, Vector] = {}
    for group in range(0, layout.groups, 2):
        if group % QUAD == 0:
            four = block.values(layout.form.mins, group // QUAD)
        mins = two_of_four(four, group % QUAD, group % QUAD + 1)
        for t, activations in enumerate(x):
            sums = _word(isa, activations + (layout.input_sums_at + I16.size * group)).view(I16)
            dots[t] = isa.pin(plus(dots.get(t), isa.dot_halves(mins, sums)))
    return list(dots.values())


def _word(isa: Isa, address: Pointer) -> Vector:
    return address.load(I32).splat(isa.lanes)
