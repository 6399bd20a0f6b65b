"""Answers that asyncio tasks wait for. One thread takes turns at the worker for all of them, while there are any."""

import asyncio
import threading
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

from minillm.backends.base import REWIND
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime

_AHEAD = 2  # unread pieces. Without any, a task that is busy with its last piece would miss every other step.
_FEWEST, _MOST, _BYTES = 8, 64, 1 << 30  # of answers under way, since one `gather` may bring thousands


class _Waiter(NamedTuple):
    future: "asyncio.Future[None]"
    whole: bool


def _has_enough(request: Request, whole: bool) -> bool:
    return bool(request.finish_reason or (request.unread and not whole))


class _Driver:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[Request, list[_Waiter]] = {}  # oldest first
        self._running = self._arrived = False

    async def wait(self, runtime: Runtime, request: Request, whole: bool) -> None:
        """Until the request has finished or, unless the `whole` is wanted, has text to read."""
        while not _has_enough(request, whole):  # another reader may take the text first
            future = asyncio.get_running_loop().create_future()
            with self._lock:
                self._requests.setdefault(request, []).append(_Waiter(future, whole))
                self._arrived = True
                if not self._running:
                    threading.Thread(target=self._run, args=[runtime], name="minillm-tasks", daemon=True).start()
                    self._running = True
            await future

    def _run(self, runtime: Runtime) -> None:
        runner = runtime.runner
        least_bytes = REWIND * runner.position_bytes + runner.memory_bytes  # of a slot
        parallel = min(max(_FEWEST, int(_BYTES // max(1, least_bytes))), _MOST)
        while lengths := {request: len(request.history) for request in self._next(parallel)}:
            runtime.worker.run(runtime.scheduler, list(lengths), lambda: self._has_news(lengths))

    def _has_news(self, lengths: dict[Request, int]) -> bool:
        return self._arrived or any(
            each.finish_reason or len(each.history) > length for each, length in lengths.items()
        )

    def _next(self, parallel: int) -> Collection[Request]:
        """Wake the tasks that have enough, and return the requests to go on with."""
        with self._lock:
            for request, waiters in list(self._requests.items()):
                for waiter in [each for each in waiters if _has_enough(request, each.whole)]:
                    waiters.remove(waiter)
                    with suppress(RuntimeError):  # its loop is closed
                        waiter.future.get_loop().call_soon_threadsafe(_wake, waiter.future)
                if not waiters and (request.finish_reason or len(request.unread) >= _AHEAD):
                    del self._requests[request]
            self._running, self._arrived = bool(self._requests), False
            return list(islice(self._requests, parallel))


def _wake(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class _Answer(Protocol):
    def close(self) -> None: ...


_drivers = WeakKeyDictionary[Runtime, _Driver]()
_read_by: "WeakKeyDictionary[asyncio.Task[object], WeakSet[_Answer]]" = WeakKeyDictionary()


async def wait(runtime: Runtime, request: Request, whole: bool) -> None:
    await (_drivers.get(runtime) or _drivers.setdefault(runtime, _Driver())).wait(runtime, request, whole)


def close_with_task(answer: _Answer) -> None:
    """A task may be cancelled between two reads, where the answer would not hear of it."""
    if task := asyncio.current_task():
        if task not in _read_by:
            _read_by[task] = WeakSet()
            task.add_done_callback(_close_if_cancelled)
        _read_by[task].add(answer)


def _close_if_cancelled(task: "asyncio.Task[object]") -> None:
    for answer in _read_by.pop(task) if task.cancelled() else ():
        answer.close()
