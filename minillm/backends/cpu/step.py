"""What changes from one step to the next."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from minillm.backends.cpu.codegen import Record
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer
from minillm.backends.cpu.codegen.vector import F32, Int
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.native.stages import SHARE_BYTES
from minillm.backends.cpu.state import PAGE, CpuState
from minillm.backends.cpu.work import Extent, Place
from minillm.backends.spans import Span
from minillm.program import Rotation
from minillm.rounding import ceil_div, round_up

RUN_TOKENS = 20  # tokens whose queries share one pass over the cache
PART_TOKENS = 52 * RUN_TOKENS  # of a picture, that go through a stage between two pauses
TILE_SCRATCH_BYTES = 96 << 10  # a thread's


class Run(Record):
    """Up to RUN_TOKENS rows of a span."""

    first_row: Int
    rows: Int
    position: Int
    stop: Int  # the position after the span's last
    causal: Int
    pages: Pointer  # the sequence's table, with an entry for each page: its address in each pool
    entry_bytes: Int


class Workspace(Record):
    """A step's runs, and working memory for the work on them. Strides count floats."""

    runs: Pointer
    page_count: Int  # of the longest sequence
    scratch: FloatPointer  # for each thread
    scratch_stride: Int
    partials: FloatPointer  # for each thread, or each piece of work that threads share
    partials_stride: Int
    partials_count: Int
    finished: Pointer  # a counter beside each


class Step:
    """A table with a column for each row's facts, the extents of each kind of work, and the Workspace."""

    def __init__(self, batch: int, threads: int) -> None:
        self.batch, self._threads = batch, threads
        self.tile_scratch = allocate(threads * TILE_SCRATCH_BYTES)
        self.places = np.array([(row, 0) for row in range(batch)], Place.dtype())  # of a product with no experts
        self.inputs: dict[str | Rotation, np.ndarray] = {}  # each has an entry a row
        self.readers: list[Callable[[int], None]] = []  # each is told the number of rows, once the inputs are written
        self._table = np.zeros((4, batch), np.int64)
        self.slots, self.entries, self.memories_before, self.memories_after = self._table
        self._spares: list[np.ndarray] = []  # recurrent memories that nothing needs
        self._kept: dict[tuple[int, int], np.ndarray] = {}  # those before the guesses, by the state's id and position
        self.output_sources, self.first_rows = np.zeros((2, batch), np.int64)  # each output row's last and first
        self._runs, self._finished = np.zeros(batch, Run.dtype()), allocate(2 * threads * SHARE_BYTES)
        self._run_positions, self._run_stops = self._runs["position"], self._runs["stop"]
        self._home: tuple[int, ...] | None = None  # of the last step's token, if it was alone
        self.workspace = np.zeros(1, Workspace.dtype())
        self.workspace[["runs", "finished"]] = address(self._runs), address(self._finished)
        self.workspace["partials_count"] = 2 * threads
        self._page_count = self.workspace["page_count"]
        # The tail's rows and runs are those from the first output row on. Output rows are moved together, and
        # the hidden rows are those and then the ones that have no other output.
        self._extents = np.zeros(7 + batch, Extent.dtype())
        self.all_rows, self.tail_rows, self.output_rows, self.hidden_rows = self._extents[:4, None]
        self.all_runs, self.tail_runs = self._extents[4:6, None]
        self.spans = self._extents[6:]  # their number, and then each one's rows
        self._scratch_floats = self._page_floats = self._page_room = 0

    def reserve(self, scratch_floats: int, page_floats: int) -> None:
        """Working memory for each thread, and for each page of a piece of work."""
        self._scratch_floats = max(self._scratch_floats, scratch_floats)
        self._page_floats = max(self._page_floats, page_floats)

    def fill(self, spans: Sequence[Span], pooled: bool, run: int = 0) -> int:
        """Describe a step to the kernels. Returns the number of output rows.

        Most steps are a lone token in the last one's page, where only the position is new. That is worth a short cut,
        since a step leaves the caches cold.
        """
        last, self._home = self._home, None  # unknown if this is interrupted
        if (home := _home_of_lone_token(spans)) and home == last:
            start = spans[0].start
            self.slots[0], self._run_positions[0], self._run_stops[0] = start % PAGE, start, start + 1
            count = rows = 1
        else:
            count, rows = self._describe(spans, pooled, run)
        for read in self.readers:
            read(rows)
        self._home = home
        return count

    def _describe(self, spans: Sequence[Span], pooled: bool, run: int) -> tuple[int, int]:
        """Returns the numbers of output rows, and of all."""
        rows: list[tuple[int, ...]] = []
        outputs, only_hidden = list[int](), list[int]()
        runs: list[tuple[int, ...]] = []
        page_count = 0
        while self._kept:
            self._spares.append(self._kept.popitem()[1])
        for index, (state, start, tokens, output_count, _, causal, _, hidden, guesses) in enumerate(spans):
            first_row, stop = len(rows), start + len(tokens)
            page_table = state.prepare(start, stop)
            if start == 0:
                state.memory[:] = 0
            table, entry_bytes, memory = state.table_address, page_table.strides[0], 0
            if len(state.memory):
                memory = address(state.memory)
            memories = [memory] * (len(tokens) + 1)  # at each position from `start` to `stop`
            for at in range(stop - guesses, stop) if guesses and len(state.memory) else ():
                memories[at - start] = self._keep(state, at)
            moves = enumerate(pairwise(memories), start)
            rows += [(at % PAGE, table + at // PAGE * entry_bytes, before, after) for at, (before, after) in moves]
            if pooled:
                size = run or output_count  # of the rows that become one
                firsts = range(len(rows) - output_count, len(rows), size)
                self.first_rows[len(outputs) : len(outputs) + len(firsts)] = firsts
                outputs += [first + size - 1 for first in firsts]
            else:
                outputs += range(len(rows) - output_count, len(rows))
            only_hidden += range(len(rows) - hidden, len(rows) - output_count)
            self.spans[1 + index] = first_row, len(rows)
            first_output = start if pooled else stop - max(output_count, hidden)
            edges = pairwise([*range(start, first_output, RUN_TOKENS), *range(first_output, stop, RUN_TOKENS), stop])
            runs += [(first_row + at - start, end - at, at, stop, causal, table, entry_bytes) for at, end in edges]
            page_count = max(page_count, ceil_div(stop, PAGE))
        self._table.T[: len(rows)] = rows
        sources = outputs + only_hidden
        self.output_sources[: len(sources)] = sources
        self._runs[: len(runs)] = runs
        tail = min(sources, default=len(rows))
        row_extents = (0, len(rows)), (tail, len(rows)), (0, len(outputs)), (0, len(sources))
        run_extents = (0, len(runs)), (bisect_left(runs, (tail,)), len(runs))
        self._extents[:7] = [*row_extents, *run_extents, (0, len(spans))]
        self._page_count[0] = page_count
        if page_count > self._page_room:
            self._grow_working_memory(2 * page_count)
        return len(outputs), len(rows)

    def narrow(self, part: int, tokens: int, outputs: int) -> None:
        """Leave the kernels only one part of a step that is one pooled span. The output rows go with the first."""
        first, stop = part * PART_TOKENS, min((part + 1) * PART_TOKENS, tokens)
        self.all_rows[0], self.all_runs[0] = (first, stop), (first // RUN_TOKENS, ceil_div(stop, RUN_TOKENS))
        self.output_rows[0] = 0, 0 if part else outputs

    def _keep(self, state: CpuState, position: int) -> int:
        """The address of a recurrent memory that will stand at this position, until the next step."""
        memory = self._spares.pop() if self._spares else allocate(len(state.memory), dense=True)
        self._kept[id(state), position] = memory
        return address(memory)

    def take_back(self, state: CpuState, position: int) -> None:
        spare, state.memory = state.memory, self._kept.pop((id(state), position))
        self._spares.append(spare)

    def _grow_working_memory(self, pages: int) -> None:
        self._page_room = 0  # until both are in place
        self._working_memory = []
        for name, count, size in [
            ("scratch", self._threads, self._scratch_floats),
            ("partials", 2 * self._threads, pages * self._page_floats),
        ]:
            stride = round_up(size, SHARE_BYTES // F32.size)
            self._working_memory.append(allocate(count * stride * F32.size))
            self.workspace[name], self.workspace[f"{name}_stride"] = address(self._working_memory[-1]), stride
        self._page_room = pages


def _home_of_lone_token(spans: Sequence[Span]) -> tuple[int, ...] | None:
    """All that the kernels are told of a step of one token and its output, but for its place in the page."""
    state, start, tokens, outputs, _, causal = spans[0][:6]
    if not (start and len(spans) == len(tokens) == outputs == 1):
        return None
    state.prepare(start, start + 1)
    return state.table_address, start // PAGE, causal, len(state.memory) and address(state.memory)
