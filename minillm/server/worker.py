"""The thread that runs the model for every request."""

import logging
import threading
from collections.abc import Callable, Sequence
from itertools import islice

from minillm.runtime.request import Request
from minillm.runtime.scheduler import Scheduler
from minillm.server.protocol import ApiError

_STOPPING = "the server is shutting down"


class Worker:
    """Steps the oldest `parallel` requests together. One joins as soon as another leaves. Idle, it sleeps."""

    def __init__(self, scheduler: Scheduler, parallel: int) -> None:
        self._parallel = scheduler.capacity = parallel
        self._scheduler = scheduler
        self._jobs: dict[Request, Callable[[], None]] = {}  # oldest first, with what to call after a step
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="minillm-server", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, requests: Sequence[Request], wake: Callable[[], None]) -> None:
        with self._changed:
            if self._closed:
                raise ApiError(503, _STOPPING)
            self._jobs.update(dict.fromkeys(requests, wake))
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
        for request, wake in list(self._jobs.items()):
            request.cancel(ApiError(503, _STOPPING))
            wake()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                running = dict(islice(self._jobs.items(), self._parallel))
            try:
                self._scheduler.step(list(running))
            except Exception:  # the step has handed it to each request, and later ones may fare better
                logging.getLogger(__name__).exception("a step failed")
            self.cancel([request for request in running if request.finish_reason])
            for wake in set(running.values()):
                wake()
