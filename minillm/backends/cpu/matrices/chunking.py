"""The tile for steps whose reading and arithmetic take about as long as each other, and so must overlap.

A direct tile reads a task's weights with its first few tokens, and the memory then idles while the rest go past. Here
all the tokens go past one chunk of k while it is in the L1 cache, and the next chunk arrives evenly meanwhile.
"""

from collections.abc import Iterator
from itertools import product

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer, Variable, even_runs, loop, when
from minillm.backends.cpu.codegen.vector import F32, I64, Int, constant, minimum
from minillm.backends.cpu.matrices import tiles
from minillm.backends.cpu.matrices.blocking import FACTOR_BYTES, Product
from minillm.backends.cpu.matrices.layout import STREAMS, Layout, PackedBlock, layout_of
from minillm.backends.cpu.matrices.tiles import InMemory, Packed, Totals
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.step import TILE_SCRATCH_BYTES
from minillm.rounding import ceil_div

TASK_TURNS = 8  # of the widest tile, in one task
_CHUNK_BYTES, _CHUNK_COLUMNS = 18 << 10, 512  # at most. Two chunks must fit in the L1 cache.
_LEAST_LEAD = 768  # bytes of each stream that are on their way before they are needed


def chunked(isa: Isa, type_name: str, *, job: Product, first_row: Int, first: Int, stop: Int, thread: Int) -> None:
    """The tokens take turns in tiles of nearly equal width, so none is padding. Float totals wait in memory."""
    assert isa.row_multiple == STREAMS * isa.lanes
    layout, widest = layout_of(isa, type_name), isa.chunked_tiles[-1][1]
    task = Task(layout, job, first_row, job.scratch + thread * TILE_SCRATCH_BYTES, ceil_div(stop - first, widest))
    for token in loop(stop - first):
        for p in range(STREAMS):
            task.total(p, token).set(constant(0, F32, isa.lanes))
    for _ in task.chunks():
        for token, count in even_runs(stop - first, widest):
            for panels, tokens in isa.chunked_tiles:
                with when((count >= tokens) & (count <= tokens)):
                    task.add_chunk(panels, token, [job.input(first + token + t) for t in range(tokens)])
    for token in loop(stop - first):
        job.write(layout, first + token, first_row, [task.total(p, token).get() for p in range(STREAMS)])


class Task:
    """One panel of each stream, and the thread's working memory for them."""

    def __init__(self, layout: Layout, job: Product, row: Int, scratch: Pointer, turns: Int) -> None:
        self._layout, self._job, self._turns = layout, job, turns
        self._streams, size = job.panels(layout.isa, row, STREAMS), layout.panel_block_bytes
        self._blocks = max(1, min(_CHUNK_BYTES // (STREAMS * size), _CHUNK_COLUMNS // layout.block_size))
        self._factor_bytes = FACTOR_BYTES * layout.block_size // 256
        factors = self._blocks * STREAMS * self._factor_bytes
        self._factors, self._totals = scratch, scratch + factors
        most_tokens = TASK_TURNS * layout.isa.chunked_tiles[-1][1]
        assert factors + most_tokens * STREAMS * layout.isa.vector_bytes <= TILE_SCRATCH_BYTES
        # A chunk's first pass reads all of its panels' part, while only its share of the next chunk is asked for.
        lead = self._blocks * size * (2 * turns - 1) // (2 * turns) + _LEAST_LEAD
        self._asked, self._due = (Variable(job.first_block * size + lead) for _ in range(2))

    def total(self, panel: Int | int, token: Int) -> InMemory:
        isa = self._layout.isa
        return InMemory(self._totals + (token * STREAMS + panel) * isa.vector_bytes, isa.lanes)

    def _block(self, panel: Int, block: Int) -> tuple[PackedBlock, Pointer]:
        """With the place of its unpacked factors."""
        start = self._streams[0] + panel * self._job.stream_stride + block * self._layout.panel_block_bytes
        factors = self._factors + ((block - self._first) * STREAMS + panel) * self._factor_bytes
        return PackedBlock(self._layout, start), factors

    def chunks(self) -> Iterator[None]:
        """A loop over k, which unpacks each chunk's factors once for all the turns."""
        for first in loop(self._job.stop_block, self._blocks, self._job.first_block):
            self._first, self._stop = first, minimum(first + self._blocks, self._job.stop_block)
            for block in loop(self._stop, start=first):
                for panel in loop(STREAMS):
                    tiles.unpack_block(*self._block(panel, block))
            yield

    def add_chunk(self, panels: int, token: Int, x: list[Pointer]) -> None:
        layout, cells = self._layout, list(product(range(panels), range(len(x))))
        share = ceil_div(constant(layout.panel_slice_bytes * panels, I64), self._turns * STREAMS)
        for panel in loop(STREAMS, panels):
            totals: Totals = {(p, t): Variable(self.total(panel + p, token + t).get()) for p, t in cells}
            for block in loop(self._stop, start=self._first):
                blocks = [self._block(panel + p, block) for p in range(panels)]
                for index in loop(layout.slices) if layout.slices > 1 else [0]:
                    self._prefetch(share)
                    inputs = [at + layout.input_at(block * layout.slices + index) for at in x]
                    tiles.add_slice(layout, totals, [Packed(each, index, at) for each, at in blocks], inputs)
            for (p, t), total in totals.items():
                self.total(panel + p, token + t).set(total.get())

    def _prefetch(self, size: Int) -> None:
        """So many more bytes of each stream, with each line asked for once."""
        self._due.set(self._due.get() + size)
        for at in loop(self._due.get(), LINE, self._asked.get()):
            for stream in self._streams:
                (stream + at).prefetch()
            self._asked.set(at + LINE)
