"""What changes from one step to the next, and what a sequence keeps between them."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from minillm.backends.base import Span, State
from minillm.backends.cpu import records
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.records import FLOAT, PAGE, RUN_TOKENS, SHARE_BYTES, SUMMARY_FLOATS
from minillm.program import Rotation
from minillm.rounding import ceil_div, round_up


class CpuState(State):
    def __init__(self, page_bytes: int, rope_tables: Mapping[Rotation, int], memory_bytes: int) -> None:
        self._page_bytes, self._rope_tables = page_bytes, rope_tables
        self._pages: list[np.ndarray] = []
        self._page_table = np.zeros(0, np.int64)
        self.memory = allocate(memory_bytes, dense=True)
        self.memory_address = address(self.memory)

    def grow(self, length: int) -> np.ndarray:
        """Make room for `length` positions. Returns the table of the pages' addresses."""
        while len(self._pages) * PAGE < length:
            page = allocate(self._page_bytes, dense=True)
            for rotation, offset in self._rope_tables.items():
                table = rotation.table(len(self._pages) * PAGE + np.arange(PAGE)).ravel()
                page[offset : offset + table.size * FLOAT].view(np.float32)[:] = table
            self._pages.append(page)
        if len(self._page_table) != len(self._pages):
            self._page_table = np.array([address(page) for page in self._pages], np.int64)
        return self._page_table

    def snapshot(self) -> np.ndarray:
        return self.memory.copy()

    def restore(self, snapshot: np.ndarray) -> None:
        self.memory[:] = snapshot

    def copy_cache(self, source: "CpuState", length: int) -> None:
        self.grow(length)
        for index in range(ceil_div(length, PAGE)):
            self._pages[index][:] = source._pages[index]


class Step:
    """The STEP record, a table with a column for each row's facts, and attention's working memory."""

    def __init__(self, batch: int, threads: int, lanes: int) -> None:
        self._threads = threads
        self._table = np.zeros((5, batch), np.int64)
        self.tokens, self.slots, self.pages, self.memories, self.wanted_rows = self._table
        self._spans, self._runs = np.zeros(batch, records.SPAN), np.zeros(batch, records.RUN)
        self._partials_count = 2 * threads
        self._finished = allocate(self._partials_count * SHARE_BYTES)
        fields = {"spans": address(self._spans), "runs": address(self._runs), "finished": address(self._finished)}
        self._record = records.make(records.STEP, fields | {"lanes": lanes, "partials_count": self._partials_count})
        self.address = address(self._record)
        self._page_count = self._record["page_count"]
        # Late rows and runs are those from the first wanted row on. Narrowed rows are the wanted ones, moved together.
        self._extents = np.zeros((6, 2), np.int64)
        self.all_rows, self.late_rows, self.narrowed_rows, self.all_runs, self.late_runs, self.spans = self._extents
        self._scratch_bytes = self._page_result_bytes = self._page_room = 0

    def make_room_for(self, group: int, padded_size: int, spare_queries: int) -> None:
        queries = RUN_TOKENS * group + spare_queries
        self._scratch_bytes = max(self._scratch_bytes, (queries * padded_size + spare_queries * PAGE) * FLOAT)
        self._page_result_bytes = max(self._page_result_bytes, queries * (padded_size + SUMMARY_FLOATS) * FLOAT)

    def fill(self, spans: Sequence[Span]) -> int:
        """Describe a step to the native loops. Returns the number of wanted rows."""
        rows: list[tuple[int, int, int, int]] = []
        wanted: list[int] = []
        runs: list[tuple[int, int, int, int]] = []
        page_count = 0
        for index, (state, start, tokens, wanted_count) in enumerate(spans):
            first_row, stop = len(rows), start + len(tokens)
            page_table = state.grow(stop)
            if start == 0:
                state.memory[:] = 0
            pages, table_address, memory = page_table.tolist(), address(page_table), state.memory_address
            rows += [(token, at % PAGE, pages[at // PAGE], memory) for at, token in enumerate(tokens, start)]
            wanted += range(len(rows) - wanted_count, len(rows))
            self._spans[index] = first_row, len(tokens)
            first_wanted = stop - wanted_count
            edges = [*range(start, first_wanted, RUN_TOKENS), *range(first_wanted, stop, RUN_TOKENS), stop]
            runs += [(first_row + at - start, end - at, at, table_address) for at, end in pairwise(edges)]
            page_count = max(page_count, ceil_div(stop, PAGE))
        self._table.T[: len(rows), :4] = rows
        self.wanted_rows[: len(wanted)] = wanted
        self._runs[: len(runs)] = runs
        late_row = wanted[0] if wanted else len(rows)
        row_extents = (0, len(rows)), (late_row, len(rows)), (0, len(wanted))
        run_extents = (0, len(runs)), (bisect_left(runs, (late_row,)), len(runs))
        self._extents[:] = *row_extents, *run_extents, (0, len(spans))
        self._page_count[0] = page_count
        if page_count > self._page_room:
            self._grow_working_memory(2 * page_count)
        return len(wanted)

    def _grow_working_memory(self, pages: int) -> None:
        self._page_room = 0  # until both are in place
        self._working_memory = []
        for name, count, size in [
            ("scratch", self._threads, self._scratch_bytes),
            ("partials", self._partials_count, pages * self._page_result_bytes),
        ]:
            stride = round_up(size, SHARE_BYTES)
            self._working_memory.append(allocate(count * stride))
            self._record[name], self._record[f"{name}_stride"] = address(self._working_memory[-1]), stride
        self._page_room = pages
