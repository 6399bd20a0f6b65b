"""The matmul tiles: `panels * lanes` weight rows against `tokens` activation rows, summed along k in registers.

Every tile of a type does the same arithmetic in the same order for each output, so the choice of tile changes the speed
and never a bit of the result.
"""

from itertools import product

from minillm.backends.cpu.codegen import Isa, Record
from minillm.backends.cpu.codegen.flow import Pointer, Variable, loop, strips
from minillm.backends.cpu.codegen.isa.portable import plus
from minillm.backends.cpu.codegen.vector import F32, I8, I16, I32, U8, U16, U32, Int, Vector, constant, minimum
from minillm.backends.cpu.matrices.layout import QUAD, SLICE, STREAMS, Block, Layout, layout_of, two_of_four
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.work import Extent
from minillm.rounding import ceil_div, round_up

Cells = dict[tuple[int, int], Vector]  # by (panel, token)
Totals = dict[tuple[int, int], Variable]
_BYTES_IN_FLIGHT = 1792  # a mat-vec's prefetches, over all its panels. With more, they queue and it slows by a tenth.


class Product(Record):
    """A product over `blocks` blocks of k. Strides count bytes."""

    tokens: Extent
    out: Pointer
    out_stride: Int
    inputs: Pointer
    input_stride: Int
    weights: Pointer
    stream_stride: Int
    panel_stride: Int  # within a stream
    rows: Int
    blocks: Int
    tiles: Pointer  # kernels
    choices: Pointer  # for each number of tokens: the index of the picker's tile, and the number of tasks


def task_shape(mr: int, nr: int) -> tuple[int, int]:
    """Rows and tokens."""
    return max(mr, 32), round_up(32, nr)


def tile(isa: Isa, type_name: str, panels: int, tokens: int, *, job: Product, task: Int) -> None:
    """A block of rows by a block of tokens. Tiles may run past the last row and token, into padding."""
    task_rows, task_tokens = task_shape(panels * isa.lanes, tokens)
    row_blocks = ceil_div(job.rows, task_rows)
    first_row, first_token = task % row_blocks * task_rows, job.tokens.first + task // row_blocks * task_tokens
    for row in loop(minimum(first_row + task_rows, job.rows), panels * isa.lanes, first_row):
        panel = row // isa.lanes
        weights = job.weights + panel % STREAMS * job.stream_stride + panel // STREAMS * job.panel_stride
        for token in loop(minimum(first_token + task_tokens, job.tokens.stop), tokens, first_token):
            panel_starts = [weights + p * job.stream_stride for p in range(panels)]
            token_starts = [job.inputs + (token + t) * job.input_stride for t in range(tokens)]
            for (p, t), total in sums(layout_of(isa, type_name), panel_starts, token_starts, job.blocks).items():
                (job.out + (token + t) * job.out_stride + (row + p * isa.lanes) * F32.size).store(total.get())


def sums(layout: Layout, panel_starts: list[Pointer], token_starts: list[Pointer], blocks: Int) -> Totals:
    isa, type_name, panels = layout.isa, layout.type_name, len(panel_starts)
    totals = zeros(isa, panels, len(token_starts))
    if layout.block_size == 1:
        for first, columns in strips(blocks, LINE // layout.panel_block_bytes):  # a cache line of each panel a turn
            w, x = _at_block(layout, panel_starts, token_starts, first)
            for column in range(columns):
                for p in range(column, panels, columns):
                    (w[p] + _lookahead(w, x)).prefetch()
                add_floats(isa, type_name, totals, *_at_block(layout, w, x, column))
    else:
        for block in loop(blocks):
            w, x = _at_block(layout, panel_starts, token_starts, block)
            _add_block(layout, totals, [Block(layout, address, isa.lanes) for address in w], x)
    return totals


def zeros(isa: Isa, panels: int, tokens: int) -> Totals:
    return {cell: Variable(constant(0, F32, isa.lanes)) for cell in product(range(panels), range(tokens))}


def _lookahead(panels: list, tokens: list) -> int:
    return _BYTES_IN_FLIGHT * min(len(tokens), 3) // len(panels)


def _at_block(
    layout: Layout, w: list[Pointer], x: list[Pointer], block: Int | int
) -> tuple[list[Pointer], list[Pointer]]:
    """The panels' and the tokens' addresses, moved on along k. A block of floats is one column."""
    return [at + block * layout.panel_block_bytes for at in w], [at + block * layout.input_block_bytes for at in x]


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


def _add_block(layout: Layout, totals: Totals, w: list[Block], x: list[Pointer]) -> None:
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
            if dmin is not None and min_dots:
                total = isa.fma(isa.fma(min_dots[t].to(F32), dmin, dot * d), scale, total)
            else:
                total = isa.fma(dot, d * scale, total)
                if dmin is not None:
                    total = isa.fma(dmin, (activations + layout.input_sums_at).load(F32), total)
            totals[p, t].set(isa.pin(total))


def _code_dots(layout: Layout, w: list[Block], x: list[Pointer]) -> Cells:
    """sum(scale * (code - zero) * x) over a block. It stays below 2**28."""
    isa = layout.isa
    if not layout.form.scales:
        return _add_slice(layout, {}, w, x, [], 0)
    scales = [_unpacked_scales(layout, block) for block in w]
    dots = {cell: Variable(constant(0, I32, isa.lanes)) for cell in product(range(len(w)), range(len(x)))}
    for index in loop(layout.slices):
        so_far = {cell: dot.get() for cell, dot in dots.items()}
        for cell, dot in _add_slice(layout, so_far, w, x, scales, index).items():
            dots[cell].set(dot)
    return {cell: dot.get() for cell, dot in dots.items()}


def _add_slice(
    layout: Layout, dots: Cells, w: list[Block], x: list[Pointer], scales: list[Pointer], index: Int | int
) -> Cells:
    """The innermost loop: unpack four codes of every row once, and multiply them by four activations of each token."""
    isa, groups, group_quads = layout.isa, SLICE // layout.form.group_size, layout.form.group_size // QUAD
    depth = min(group_quads, isa.dot_depth(layout.largest_code))  # the quads that go into one running sum
    assert depth == group_quads or not layout.zero, "a group's start must be used exactly once"
    running: Cells = {}
    for quad in range(SLICE // QUAD):
        for line, p in _lines_due(layout, len(w), len(x), quad):
            (w[p].address + _lookahead(w, x) + index * layout.panel_slice_bytes + line).prefetch()
        group = index * groups + quad // group_quads
        codes = [_codes(layout, block.packed_quad(index, quad)) for block in w]
        for t, activations in enumerate(x):
            four = _word(isa, activations + index * SLICE + QUAD * quad).view(I8)
            start = _word(isa, activations + group * I32.size + layout.input_sums_at) if layout.zero else None
            for p in range(len(w)):
                running[p, t] = isa.dot(running.get((p, t), start), codes[p], four)
                if (quad + 1) % depth:
                    running[p, t] = isa.pin(running[p, t])
                else:
                    scale = (scales[p] + group * isa.lanes * I32.size).load(I16, 2 * isa.lanes) if scales else None
                    dots[p, t] = isa.pin(plus(dots.get((p, t)), isa.finish_dot(running.pop((p, t)), scale)))
    return dots


def _lines_due(layout: Layout, panels: int, tokens: int, quad: int) -> list[tuple[int, int]]:
    """The cache lines to prefetch during one quad of a slice, as (offset, panel).

    A tile of few tokens waits on memory, which is busiest if they are asked for evenly, the panels taking turns.
    Wider tiles are a few percent faster with them out of the way at the start.
    """
    lines = list(product(range(0, layout.panel_slice_bytes, LINE), range(panels)))
    quads = SLICE // QUAD if tokens <= 2 else 1
    return lines[quad * len(lines) // quads : (quad + 1) * len(lines) // quads]


def _unpacked_scales(layout: Layout, block: Block) -> Pointer:
    """A vector for each group, on the stack, as `Isa.finish_dot` takes it."""
    assert layout.form.scales
    size = layout.isa.lanes * I32.size
    scales = Pointer.to_stack(layout.groups * size)
    for quad in range(layout.groups // QUAD):
        four = block.values(layout.form.scales, quad)
        for i in range(QUAD):
            (scales + (quad * QUAD + i) * size).store(two_of_four(four, i, i))
    return scales


def _codes(layout: Layout, codes: Vector) -> Vector:
    if table := layout.form.table:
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
            group_sums = _word(isa, activations + (layout.input_sums_at + I16.size * group)).view(I16)
            dots[t] = isa.pin(plus(dots.get(t), isa.dot_halves(mins, group_sums)))
    return list(dots.values())


def _word(isa: Isa, address: Pointer) -> Vector:
    return address.load(I32).splat(isa.lanes)
