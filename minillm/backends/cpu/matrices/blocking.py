"""The loops around the tiles. Each kernel here runs one task of a product: a block of rows by a block of tokens.

A tile may run past the last row, into padding. Past the last token, it repeats that token.
"""

from collections.abc import Iterator
from itertools import product

from minillm.backends.cpu.codegen import Isa, Record
from minillm.backends.cpu.codegen.flow import Pointer, Variable, call_words, loop, strips, when
from minillm.backends.cpu.codegen.vector import F32, Int, Vector, constant, minimum
from minillm.backends.cpu.matrices import tiles
from minillm.backends.cpu.matrices.layout import STREAMS, Layout, PackedBlock, layout_of
from minillm.backends.cpu.matrices.staging import Staged, staging_of
from minillm.backends.cpu.matrices.tiles import InMemory, Packed, Totals
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.step import TILE_SCRATCH_BYTES
from minillm.backends.cpu.work import Extent, Place
from minillm.rounding import ceil_div, round_up

_STAGED_BYTES = 20 << 10  # leaves room in a 32 KiB L1 cache for the activations that go past
FACTOR_BYTES = 2 << 10  # what `unpack_block` makes of a panel's block of 256


class Tiling(Record):
    """How a product of some number of tokens is run."""

    tasks: Int
    task_tokens: Int
    tile: Int  # the index of its kernel
    tail: Int  # the last tokens, which would not fill that tile
    tail_tile: Int


class Product(Record):
    """A product over the blocks of k from `first_block`. Strides count bytes."""

    tokens: Extent  # of the places
    places: Pointer
    out: Pointer
    out_stride: Int
    out_slot_stride: Int
    inputs: Pointer
    input_stride: Int
    input_slot_stride: Int
    weights: Pointer
    stream_stride: Int
    panel_stride: Int  # within a stream
    rows: Int
    first_block: Int
    stop_block: Int
    scratch: Pointer
    tiles: Pointer  # kernels
    tilings: Pointer  # one for each number of tokens

    def tiling(self) -> Tiling:
        return Tiling.read(self.tilings, self.tokens.stop - self.tokens.first)

    def block(self, isa: Isa, task: Int) -> tuple[Int, Int, Int]:
        """A task's first row, its first token, and where its tokens stop."""
        row_blocks, tokens = ceil_div(self.rows, isa.row_multiple), self.tiling().task_tokens
        first = self.tokens.first + task // row_blocks * tokens
        return task % row_blocks * isa.row_multiple, first, minimum(first + tokens, self.tokens.stop)

    def run(self, isa: Isa, task: Int, thread: Int) -> None:
        tiling, (row, first, stop) = self.tiling(), self.block(isa, task)
        edge = minimum(stop, self.tokens.stop - tiling.tail)
        for tile, (start, end) in zip((tiling.tile, tiling.tail_tile), ((first, edge), (edge, stop)), strict=True):
            with when(start < end):
                call_words(Pointer.at(self.tiles.word(tile)), self.address, row, start, end, thread)

    def panels(self, isa: Isa, row: Int, count: int) -> list[Pointer]:
        panel = row // isa.lanes
        first = self.weights + panel % STREAMS * self.stream_stride + panel // STREAMS * self.panel_stride
        return [first + p * self.stream_stride for p in range(count)]

    def _place(self, token: Int) -> Place:
        return Place.read(self.places, minimum(token, self.tokens.stop - 1))

    def input(self, token: Int) -> Pointer:
        place = self._place(token)
        return self.inputs + place.row * self.input_stride + place.slot * self.input_slot_stride

    def write(self, layout: Layout, token: Int, row: Int, totals: list[Vector]) -> None:
        """Of some panels, from a row on."""
        place, step = self._place(token), self.input(token).load(F32)
        out = self.out + place.row * self.out_stride + place.slot * self.out_slot_stride + row * F32.size
        for p, total in enumerate(totals):
            (out + p * layout.isa.vector_bytes).store(total * step if layout.block_size > 1 else total)


def task_tokens(tokens: int, staged: bool) -> int:
    return round_up(128 if staged else 32, tokens)


def direct(
    isa: Isa,
    type_name: str,
    panels: int,
    tokens: int,
    level: int = 1,
    *,
    job: Product,
    first_row: Int,
    first: Int,
    stop: Int,
    thread: Int,
) -> None:
    """Sums stay in registers along all of k. Best for few tokens, where reading the weights is most of the work.

    The weights are prefetched into the cache of this `level`.
    """
    layout, stop_row = layout_of(isa, type_name), minimum(first_row + isa.row_multiple, job.rows)
    scratch = job.scratch + thread * TILE_SCRATCH_BYTES
    for row in loop(stop_row, panels * isa.lanes, first_row):
        for token in loop(stop, tokens, first):
            x = [job.input(token + t) for t in range(tokens)]
            totals = sums(layout, job, job.panels(isa, row, panels), x, scratch, level)
            for t in range(tokens):
                job.write(layout, token + t, row, [totals[p, t].get() for p in range(panels)])


def sums(layout: Layout, job: Product, w: list[Pointer], x: list[Pointer], scratch: Pointer, level: int) -> Totals:
    isa, totals = layout.isa, tiles.zeros(layout.isa, len(w), len(x))
    in_flight = isa.bytes_in_flight[min(len(x), 3) - 1] if level == 1 else isa.bytes_in_flight_to_l2
    lookahead, size = in_flight // len(w), layout.panel_block_bytes
    if layout.block_size == 1:
        for strip in strips(job.stop_block - job.first_block, LINE // size):  # a cache line of each panel a turn
            first = job.first_block + strip.start
            w_here, x_here = [at + first * size for at in w], [at + first * F32.size for at in x]
            for column in range(strip.lanes):
                for p in range(column, len(w), strip.lanes):
                    (w_here[p] + lookahead).prefetch(level)
                here = [at + column * size for at in w_here], [at + column * F32.size for at in x_here]
                tiles.add_floats(isa, layout.type_name, totals, *here)
        return totals
    for block in loop(job.stop_block, start=job.first_block):
        for index, slices in _slices(layout, w, block, scratch):
            starts = [panel.block.address + lookahead + index * layout.panel_slice_bytes for panel in slices]
            ahead = [start + line for line in range(0, layout.panel_slice_bytes, LINE) for start in starts]
            inputs = [at + layout.input_at(block * layout.slices + index) for at in x]
            tiles.add_slice(layout, totals, slices, inputs, ahead, level)
    return totals


def _slices(layout: Layout, w: list[Pointer], block: Int, scratch: Pointer) -> Iterator[tuple[Int | int, list[Packed]]]:
    """A loop over one block's slices, in each of the panels."""
    start = block * layout.panel_block_bytes
    blocks = {PackedBlock(layout, at + start): scratch + p * FACTOR_BYTES for p, at in enumerate(w)}
    for each, factors in blocks.items():
        tiles.unpack_block(each, factors)
    for index in loop(layout.slices) if layout.slices > 1 else [0]:
        yield index, [Packed(each, index, factors) for each, factors in blocks.items()]


def staged(
    isa: Isa,
    type_name: str,
    panels: int,
    tokens: int,
    *,
    job: Product,
    first_row: Int,
    first: Int,
    stop: Int,
    thread: Int,
) -> None:
    """A piece of k is unpacked into the L1 cache once, and many tokens run over it.

    Float totals wait in memory, unless the integer sums leave registers for them.
    """
    layout, stop_row = layout_of(isa, type_name), minimum(first_row + isa.row_multiple, job.rows)
    most_tokens = task_tokens(tokens, True)
    kind = staging_of(layout)
    size, mr, factors = kind.size(layout), panels * isa.lanes, job.scratch + thread * TILE_SCRATCH_BYTES
    piece = max(1, _STAGED_BYTES // (panels * size * layout.slices))  # blocks
    stage = factors + panels * FACTOR_BYTES
    results = stage + piece * layout.slices * panels * size
    used = panels * (FACTOR_BYTES + piece * layout.slices * size) + isa.row_multiple * most_tokens * F32.size
    assert used <= TILE_SCRATCH_BYTES
    in_registers = 2 * panels * tokens + panels + 2 <= isa.registers  # with the sums, codes and activations

    def totals_at(row: Int, token: Int, count: int) -> Totals:
        start = results + ((row - first_row) * most_tokens + (token - first) * mr) * F32.size
        cells = product(range(panels), range(count))
        return {(p, t): InMemory(start + (t * panels + p) * isa.vector_bytes, isa.lanes) for p, t in cells}

    def staged_at(index: Int) -> list[Staged]:
        return [kind(layout, stage + (index * panels + p) * size) for p in range(panels)]

    for row in loop(stop_row, mr, first_row):
        for token in loop(first + round_up(stop - first, tokens), start=first):
            for total in totals_at(row, token, 1).values():
                total.set(constant(0, F32, isa.lanes))
    for first_block in loop(job.stop_block, piece, job.first_block):
        count = minimum(job.stop_block - first_block, piece)
        # The panels' next piece is prefetched evenly over the time that this one's arithmetic takes.
        advance = ceil_div(piece * layout.panel_block_bytes, count * layout.slices * ceil_div(stop - first, tokens))
        for row in loop(stop_row, mr, first_row):
            w, cursor = job.panels(isa, row, panels), Variable((first_block + count) * layout.panel_block_bytes)
            for block in loop(count):
                for index, slices in _slices(layout, w, first_block + block, factors):
                    for target, source in zip(staged_at(block * layout.slices + index), slices, strict=True):
                        target.fill(source)
            for token in loop(stop, tokens, first):
                x, stored = [job.input(token + t) for t in range(tokens)], totals_at(row, token, tokens)
                held: Totals = {cell: Variable(total.get()) for cell, total in stored.items() if in_registers}
                for index in loop(count * layout.slices):
                    cursor.set((at := cursor.get()) + advance)
                    for panel in w:
                        (panel + at).prefetch(level=2)
                    inputs = [at + layout.input_at(first_block * layout.slices + index) for at in x]
                    kind.add_slice(layout, held or stored, staged_at(index), inputs)
                for cell, total in held.items():
                    stored[cell].set(total.get())
    for row in loop(stop_row, mr, first_row):
        for token in loop(stop, start=first):
            job.write(layout, token, row, [total.get() for total in totals_at(row, token, 1).values()])
