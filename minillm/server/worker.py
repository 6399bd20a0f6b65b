"""The thread that runs the model for every request."""

import logging
import threading
from collections.abc import Callable, Sequence
from itertools import islice

from minillm import Generation, Model
from minillm.server.requests import ApiError


class Worker:
    """Steps the oldest `parallel` generations together. One joins as soon as another leaves. Idle, it sleeps."""

    def __init__(self, model: Model, parallel: int) -> None:
        self.parallel = model._scheduler.capacity = parallel
        self._scheduler = model._scheduler
        self._jobs: dict[Generation, Callable[[], None]] = {}  # oldest first, with what to call after a step
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="minillm-server", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, generations: Sequence[Generation], wake: Callable[[], None]) -> None:
        with self._changed:
            if self._closed:
                raise _stopping()
            self._jobs.update(dict.fromkeys(generations, wake))
            self._changed.notify()

    def cancel(self, generations: Sequence[Generation]) -> None:
        with self._changed:
            for generation in generations:
                generation.close()
                self._jobs.pop(generation, None)

    def close(self) -> None:
        """End every answer with an error, and wait for the step under way."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for generation, wake in list(self._jobs.items()):
            generation._fail(_stopping())
            wake()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                running = dict(islice(self._jobs.items(), self.parallel))
            try:
                self._scheduler.step(list(running))
            except Exception:  # the step has handed it to each generation, and later ones may fare better
                logging.getLogger(__name__).exception("a step failed")
            self.cancel([generation for generation in running if generation.finish_reason])
            for wake in set(running.values()):
                wake()


def _stopping() -> ApiError:
    return ApiError(503, "the server is shutting down")
