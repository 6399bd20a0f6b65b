"""The threads that run stages."""

import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel, Library
from minillm.backends.cpu.codegen.compiler import parsed, simplified
from minillm.backends.cpu.host import yield_address
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.native.stages import ALARM, MEMBER_BYTES, ROUNDS, TeamState
from minillm.progress import waiting

# ctypes releases the GIL for the call. Numba's convention puts places for a result and an error before the arguments.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 4)
_VERBS = ("acquire", "release")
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
        enter = partial(_ENTRY(library.address(WALKER)), _UNREAD, _UNREAD)
        self._lock = threading.Lock()
        self._record, self._members = np.zeros(1, TeamState.dtype()), allocate(threads * MEMBER_BYTES)
        locking = (ctypes.cast(ctypes.pythonapi[f"PyThread_{verb}_lock"], ctypes.c_void_p).value for verb in _VERBS)
        self._record[0] = threads, address(self._members), yield_address(), *locking, 0, 0
        self._enter, self._working = partial(enter, address(self._record)), self._record["working"]
        alarms = self._members.view(np.int64)[ALARM // 8 :: MEMBER_BYTES // 8]
        alarms[:] = [_held_lock() for _ in alarms]
        self._workers = [
            threading.Thread(target=self._enter, args=(thread, 0, 0), name=f"minillm-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        self.close = weakref.finalize(self, _dismiss, self._enter, self._record, alarms, self._workers)
        for worker in self._workers:
            worker.start()

    def run(self, stages: int, count: int) -> None:
        """Run `count` stages in one native call."""
        with self._lock:
            try:
                self._working[0] = 1
                self._enter(0, stages, count)
            finally:
                self._working[0] = 0

    def release(self, _schedule: object) -> None:
        """Hold a schedule until no worker can be reading it, as one that prefetches does after the step has ended."""
        rounds = self._members.view(np.int64)[ROUNDS // 8 :: MEMBER_BYTES // 8][1:]
        for index, (worker, begun) in enumerate(zip(self._workers, rounds.tolist(), strict=True)):
            while begun % 2 and rounds[index] == begun and worker.is_alive():
                time.sleep(0)

    def time(self, stages: int, count: int) -> float:
        start = time.perf_counter()
        self.run(stages, count)
        return time.perf_counter() - start


def _held_lock() -> int:
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


def _dismiss(enter: Callable[..., int], team: np.ndarray, alarms: np.ndarray, workers: list[threading.Thread]) -> None:
    """It holds the memory that the workers read. They never run Python, so the garbage collector never runs on one."""
    team["stopping"] = 1
    enter(0, 0, 0)
    for worker in filter(threading.Thread.is_alive, workers):
        worker.join()
    for lock in alarms.tolist():
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))(lock)
