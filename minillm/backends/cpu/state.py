"""What a sequence keeps between steps: pages of keys and values, and recurrent memory."""

from typing import NamedTuple

import numpy as np

from minillm.backends.base import REWIND, State
from minillm.backends.cpu.memory import address, allocate
from minillm.rounding import ceil_div

PAGE = 256  # positions


class StateLayout(NamedTuple):
    """Layers with one window share a pool of pages. The first pool is for those with none."""

    windows: list[int]
    page_bytes: list[int]
    memory_bytes: int


class CpuState(State):
    def __init__(self, layout: StateLayout) -> None:
        self.layout = layout
        self.pages: dict[tuple[int, int], np.ndarray] = {}  # by index and pool
        self._table = np.zeros((0, len(layout.windows)), np.int64)
        self.memory = allocate(layout.memory_bytes, dense=True)

    def resumable(self, length: int) -> int:
        sliding = list(enumerate(self.layout.windows))[1:]
        while not all((index, pool) in self.pages for pool, w in sliding for index in _pages(length - w, length)):
            length = (length - 1) // PAGE * PAGE
        return length

    def prepare(self, start: int, stop: int) -> np.ndarray:
        """Make room for a span. Returns the table of the pages' addresses, a row for each index."""
        if (
            len(self.layout.windows) == 1
            and start >= (last := (stop - 1) // PAGE) * PAGE
            and self._may_write((last, 0))
        ):
            return self._table  # as for most steps
        start = min(start, PAGE * len(self._table))
        assert self.resumable(start) == start  # kernels would read a page that is gone from address 0
        keys = [(index, pool) for index in _pages(start, stop) for pool in range(len(self.layout.windows))]
        if new := [key for key in keys if not self._may_write(key)]:
            try:
                self._forget(start)
                for key in new:
                    page = allocate(self.layout.page_bytes[key[1]], dense=True)
                    if key in self.pages:
                        page[:] = self.pages[key]
                    self.pages[key] = page
            finally:
                self._update_table()
        return self._table

    def _may_write(self, key: tuple[int, int]) -> bool:
        return key in self.pages and self.pages[key].flags.writeable

    def lend(self, key: tuple[int, int]) -> np.ndarray:
        """A page that another thread may read at leisure, since this state copies it before it writes there again."""
        self.pages[key].flags.writeable = False
        return self.pages[key]

    def adopt(self, pages: dict[tuple[int, int], np.ndarray]) -> None:
        assert all(len(page) == self.layout.page_bytes[pool] for (_, pool), page in pages.items())
        self.pages = pages
        self._update_table()

    def _forget(self, start: int) -> None:
        """Free the pages that have slid out of their window, unless a rewind or a pinned position needs them."""
        for pool, window in list(enumerate(self.layout.windows))[1:]:
            needed = {index for at in self.pinned for index in _pages(at - REWIND - window, at)}
            for index in set(range((start - REWIND - window) // PAGE)) - needed:
                self.pages.pop((index, pool), None)

    def _update_table(self) -> None:
        table = np.zeros((max(self.pages, default=(-1,))[0] + 1, len(self.layout.windows)), np.int64)
        for key, page in self.pages.items():
            table[key] = address(page)
        self._table, self.table_address = table, address(table)

    def snapshot(self) -> np.ndarray:
        return self.memory.copy()

    def restore(self, snapshot: np.ndarray) -> None:
        self.memory[:] = snapshot

    def copy_cache(self, source: "CpuState", length: int) -> None:
        copied = {key: page for key, page in source.pages.items() if key[0] in _pages(0, length)}
        try:
            self.pages = {key: self.pages[key] for key in copied if self._may_write(key)}
            for key, page in copied.items():
                self.pages.setdefault(key, allocate(len(page), dense=True))[:] = page
        finally:
            self._update_table()


def _pages(start: int, stop: int) -> range:
    return range(max(start, 0) // PAGE, ceil_div(stop, PAGE))
