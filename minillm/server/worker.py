"""The thread that runs the models for every request."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from minillm.runtime.request import Request
from minillm.runtime.scheduler import Scheduler
from minillm.server.errors import ApiError

_STOPPING = "the server is shutting down"


class Worker:
    """Steps the oldest `parallel` requests, each model's together. One joins as soon as another leaves."""

    def __init__(self, parallel: int) -> None:
        self._parallel = parallel
        self._jobs: dict[Request, tuple[Scheduler, Callable[[], None]]] = {}  # oldest first; what to call after a step
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="minillm-server", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, requests: Sequence[Request], scheduler: Scheduler, wake: Callable[[], None]) -> None:
        scheduler.capacity = self._parallel
        with self._changed:
            if self._closed:
                raise ApiError(503, _STOPPING)
            self._jobs.update(dict.fromkeys(requests, (scheduler, wake)))
            self._changed.notify()

    def cancel(self, requests: Sequence[Request]) -> None:
        with self._changed:
            for request in requests:
                request.cancel()
                self._jobs.pop(request, None)

    def close(self) -> None:
        """End every answer with an error, and wait for the step under way."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for request, (_, wake) in list(self._jobs.items()):
            request.cancel(ApiError(503, _STOPPING))
            wake()

    def _work(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        groups = defaultdict[Scheduler, dict[Request, Callable[[], None]]](dict)
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if self._closed:
                return False
            for request, (scheduler, wake) in islice(self._jobs.items(), self._parallel):
                groups[scheduler][request] = wake
        for scheduler, running in groups.items():
            try:
                scheduler.step(list(running), crowded=len(self._jobs) > 1)
            except Exception:  # the step has handed it to each request, and later ones may fare better
                logging.getLogger(__name__).exception("a step failed")
            self.cancel([request for request in running if request.finish_reason])
            for wake in set(running.values()):
                wake()
        return True
