"""The threads that run stages."""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel, Library
from minillm.backends.cpu.codegen.compiler import parsed, simplified
from minillm.backends.cpu.host import yield_address
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.native.stages import SHARE_BYTES, TeamState
from minillm.progress import waiting

# ctypes releases the GIL for the call. Numba's convention puts places for a result and an error before the arguments.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 4)
_UNREAD = (ctypes.c_int64 * 2)()


class _NumbaKernel(Kernel):
    """`function()` gives a Numba function of four words."""

    def module(self, isa: Isa) -> Any:
        with waiting("Compiling the thread team (first run only)"):
            import numba

            compiled = numba.cfunc(numba.void(*[numba.int64] * 4), error_model="numpy")(self.function())
        module = parsed(compiled.inspect_llvm(), isa)
        # The cfunc's wrapper reports errors through Numba's runtime. None can arise, so enter the function inside.
        for value in (*module.functions, *module.global_variables):
            if value.name == compiled.native_name.removeprefix("cfunc."):
                value.name = self.name
            elif not value.is_declaration and not value.name.startswith("llvm."):
                value.linkage = "internal"
        return simplified(module, isa, "global_dead_code_eliminate")


def walker() -> Callable[..., None]:
    from minillm.backends.cpu.native.walker import enter

    return enter


WALKER = _NumbaKernel(walker)


class Team:
    """The calling thread leads. The others spin while there is work, and sleep when there is none."""

    def __init__(self, threads: int, library: Library) -> None:
        self.threads, self.library = threads, library
        self._enter = partial(_ENTRY(library.address(WALKER)), _UNREAD, _UNREAD)
        self._lock = threading.Lock()
        self._counters = counters = allocate((threads + 1) * SHARE_BYTES)
        self._record = np.zeros(1, TeamState.dtype())
        self._record[["threads", "done", "cursors"]] = threads, address(counters), address(counters) + SHARE_BYTES
        self._record["yield_cpu"] = yield_address()
        self._address = address(self._record)
        self._working = self._record["working"]
        self._workers = [_Worker(self._enter, self._record, counters, thread) for thread in range(1, threads)]
        self.close = weakref.finalize(self, _dismiss, self._record, self._workers)

    def run(self, stages: int, count: int) -> None:
        """Run `count` stages in one native call."""
        with self._lock:
            try:
                self._working[0] = 1
                for worker in self._workers:
                    worker.wake()
                self._enter(self._address, 0, stages, count)
            finally:
                self._working[0] = 0

    def time(self, stages: int, count: int) -> float:
        start = time.perf_counter()
        self.run(stages, count)
        return time.perf_counter() - start


class _Worker(threading.Thread):
    def __init__(self, enter: Callable[..., int], team: np.ndarray, counters: np.ndarray, thread: int) -> None:
        super().__init__(name=f"minillm-{thread}", daemon=True)
        self._enter, self._team, self._thread = enter, team, thread
        self._counters = counters  # the native code reads them for as long as this thread lives
        self._alarm: SimpleQueue[bool] = SimpleQueue()  # unlike an Event, Ctrl-C cannot leave it half set
        self.start()

    def wake(self) -> None:
        if self._alarm.empty():
            self._alarm.put(True)

    def run(self) -> None:
        while self._alarm.get() and not self._team["stopping"][0]:
            self._enter(address(self._team), self._thread, 0, 0)


def _dismiss(team: np.ndarray, workers: list[_Worker]) -> None:
    team["stopping"] = 1
    for worker in workers:
        worker.wake()
    for worker in workers:
        if worker is not threading.current_thread():  # the garbage collector can run on any thread
            worker.join()
