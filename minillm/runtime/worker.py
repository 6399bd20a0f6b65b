"""The one loop that drives the engine, for the server, batches, threads and a lone caller alike.

It has no thread of its own. A caller that needs progress takes a turn, and runs a step for everyone who is waiting. So
a lone caller computes on its own thread, and only as much as it asks for. The server lends one more thread to `serve`.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

_RETURN_SECONDS = 0.002  # that a step waits for other threads to take their last piece and ask for the next


class Job(Protocol):
    """An answer to generate, or texts to embed."""

    @property
    def finish_reason(self) -> str | None: ...

    def cancel(self, error: Exception | None = None) -> None: ...


class Stepper(Protocol):
    def step(self, jobs: list[Any], others_wait: bool, /) -> None: ...


@dataclass(eq=False)
class Call:
    """One caller's jobs. It either waits on a thread until it has enough, or is told after each step."""

    stepper: Stepper
    jobs: Sequence[Job]
    has_enough: Callable[[], object] = lambda: False
    notify: Callable[[], None] | None = None
    thread: int = 0


class Worker:
    def __init__(self, parallel: int | None = None) -> None:
        """Of the jobs that are submitted, only the oldest `parallel` run."""
        self.parallel = parallel
        self._calls: list[Call] = []  # oldest first
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._turn: int | None = None  # the thread that is running a step
        self._in_step: list[Call] = []
        self._returning: dict[int, int] = {}  # the id of each job that is likely to be read again at once: its thread
        self._closed: Exception | None = None

    def run(self, stepper: Stepper, jobs: Sequence[Job], until: Callable[[], object]) -> None:
        """Advance the jobs until the caller has enough, which it must once they finish. An interrupt cancels them."""
        try:
            self._run_alone(stepper, jobs, until)
            if not until():
                self._run_in_company(Call(stepper, jobs, until, thread=threading.get_ident()))
        except BaseException:
            for job in jobs:
                job.cancel()
            raise

    def _run_alone(self, stepper: Stepper, jobs: Sequence[Job], until: Callable[[], object]) -> None:
        """For as long as nobody else comes. A step leaves the caches cold, so bookkeeping would show in the speed."""
        me = threading.get_ident()
        try:
            with self._lock:
                if self._calls or self._returning or self._turn or self._closed:
                    return
                self._turn = me
            while not (self._calls or self._closed or until()):
                _step_or_cancel(stepper, list(jobs), False)
        finally:
            if self._turn == me:
                with self._lock:
                    self._turn = None
                    if self._calls or self._closed:
                        self._returning = {id(job): me for job in jobs if not job.finish_reason}
                        self._changed.notify_all()

    def _run_in_company(self, call: Call) -> None:
        try:
            with self._changed:
                own, expected = {*map(id, call.jobs)}, self._returning.items()
                self._returning = {job: by for job, by in expected if by != call.thread and job not in own}
                self.submit(call)
            self._work(lambda: call not in self._in_step and call.has_enough())
        finally:
            self.withdraw(call)

    def submit(self, call: Call) -> None:
        with self._changed:
            if self._closed:
                raise self._closed
            self._calls.append(call)
            self._changed.notify_all()

    def withdraw(self, call: Call) -> None:
        with self._changed:
            self._calls = [each for each in self._calls if each is not call]

    def queued(self) -> list[Job]:
        """The jobs that were submitted and have not finished."""
        return [job for call in self._calls if call.notify for job in call.jobs if not job.finish_reason]

    def serve(self) -> None:
        """Run steps for submitted calls, until the worker is closed."""
        self._work(lambda: self._closed)

    def close(self, error: Exception) -> None:
        """Wait for the step under way, and end every job with this error."""
        with self._changed:
            self._closed = error
            self._changed.wait_for(lambda: self._turn is None)
            for call in self._calls:
                for job in call.jobs:
                    job.cancel(error)
                if call.notify:
                    call.notify()
            self._changed.notify_all()

    def _wanted(self) -> list[Call]:
        return [each for each in self._calls if not (each.has_enough() or all(job.finish_reason for job in each.jobs))]

    def _may_step(self) -> bool:
        return self._turn is None and not self._closed and bool(self._wanted())

    def _work(self, until: Callable[[], object]) -> None:
        me = threading.get_ident()
        while not until():
            try:
                with self._changed:
                    self._changed.wait_for(lambda: until() or self._may_step())
                    if until():
                        return
                    self._turn = me
                    self._changed.wait_for(lambda: not self._returning, _RETURN_SECONDS)
                    self._in_step, waiting = self._wanted(), self.queued()[self.parallel :] if self.parallel else []
                self._step(self._in_step, {*waiting})
            finally:
                if self._turn == me:
                    self._end_turn()

    def _step(self, calls: list[Call], waiting: set[Job]) -> None:
        """Each model's jobs together."""
        groups = defaultdict[Stepper, dict[Job, Call]](dict)
        for call in calls:
            groups[call.stepper] |= {job: call for job in call.jobs if not job.finish_reason and job not in waiting}
        for stepper, jobs in groups.items():
            if jobs:
                _step_or_cancel(stepper, list(jobs), len(calls) > 1)
            for notify in {call.notify for call in jobs.values() if call.notify}:
                notify()

    def _end_turn(self) -> None:
        with self._changed:
            served, self._turn, self._in_step = self._in_step, None, []
            self._changed.notify_all()
            leaving = (call for call in served if call.has_enough() and len(self._calls) > 1)
            self._returning = {id(job): call.thread for call in leaving for job in call.jobs if not job.finish_reason}


def _step_or_cancel(stepper: Stepper, jobs: list[Job], others_wait: bool) -> None:
    try:
        stepper.step(jobs, others_wait)
    except Exception as error:  # each caller raises it, and later steps may fare better
        for job in jobs:
            job.cancel(error)
