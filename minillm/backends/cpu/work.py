"""The pieces of work that operations are made of, and the jobs that call kernels row by row."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel, Record, checked, declaration
from minillm.backends.cpu.codegen.flow import Pointer, call_words, loop
from minillm.backends.cpu.codegen.vector import Int, minimum
from minillm.backends.cpu.memory import address

_TASKS_A_THREAD = 4  # enough for a fast thread to relieve a slow one


@dataclass(eq=False)
class Buffer:
    """A row of `stride` bytes for each token."""

    stride: int
    written: int = 0  # in this stage
    last_read: int = 0
    extent: np.ndarray | None = None  # of the work that writes it
    over: "Buffer | None" = None  # its input, which nothing else reads, so that it may take the same memory
    data: np.ndarray = field(init=False)

    @cached_property
    def address(self) -> int:
        return address(self.data)

    def floats(self, width: int) -> np.ndarray:
        return self.data.reshape(-1, self.stride).view(np.float32)[:, :width]


class Extent(Record):
    """What a job covers in this step."""

    first: Int
    stop: Int


class Place(Record):
    """Where a token of a product is read and written: its row, and which of its experts this is."""

    row: Int
    slot: Int


@dataclass(eq=False)
class Work:
    label: str  # for profiles
    out: Buffer | None
    tasks: tuple[Kernel, Kernel]  # a Job's `count` and `run`
    arguments: Any  # the job's Record, or a row kernel's arguments by name. A Buffer stands for its address.
    extent: np.ndarray | None = None  # where a kernel is called row by row
    kernel: Kernel | None = None
    parts: int = 0
    after: Buffer | None = None  # not an argument, but must be written first
    alone: bool = False  # it uses the step's working memory, so no other such work may share its stage
    also: tuple[Kernel, ...] = ()  # others that it relies on
    prefetch: Kernel | None = None  # a Job's

    @property
    def by_rows(self) -> bool:
        return self.tasks is _BY_ROWS

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in (self.kernel, *self.tasks, self.prefetch, *self.also) if kernel]


def tasks(count: Callable[..., Int], run: Callable[..., None], *settings: Any) -> tuple[Kernel, Kernel]:
    assert list(declaration(count)) == ["job", "threads"]
    assert list(declaration(run)) == ["job", "task", "tasks", "thread"]
    return Kernel(count, direct=True), Kernel(run, settings, direct=True)


def row_work(kernel: Kernel, extent: np.ndarray, out: Buffer | None, values: dict[str, Any], parts: int = 0) -> Work:
    """Call a kernel for each row of an extent; with `parts`, for each part of each span's rows in order."""
    fields = {name: kind for name, kind in declaration(kernel.function).items() if name != "part"}
    name, arguments = kernel.function.__name__, checked(fields, values)
    return Work(name, out, _BY_PARTS if parts else _BY_ROWS, arguments, extent, kernel, parts)


class Call(Record):
    kernel: Pointer
    table: Pointer


class Calls(Record):
    """Row kernels to call in order."""

    extent: Pointer  # an Extent; with parts, one for each span follows
    calls: Pointer
    call_count: Int
    parts: Int


def count_rows(isa: Isa, *, job: Calls, threads: Int) -> Int:
    rows = Extent.read(job.extent)
    return minimum(rows.stop - rows.first, _TASKS_A_THREAD * threads)


def run_rows(isa: Isa, *, job: Calls, task: Int, tasks: Int, thread: Int) -> None:
    rows = Extent.read(job.extent)
    first, stop = (rows.first + (rows.stop - rows.first) * edge // tasks for edge in (task, task + 1))
    _call_rows(job, first, stop, part=0)


def count_parts(isa: Isa, *, job: Calls, threads: Int) -> Int:
    return Extent.read(job.extent).stop * job.parts


def run_parts(isa: Isa, *, job: Calls, task: Int, tasks: Int, thread: Int) -> None:
    span = Extent.read(job.extent, 1 + task // job.parts)
    _call_rows(job, span.first, span.stop, part=task % job.parts)


def _call_rows(job: Calls, first: Int, stop: Int, part: Int | int) -> None:
    for row in loop(stop, start=first):
        for index in loop(job.call_count):
            entry = Call.read(job.calls, index)
            call_words(entry.kernel, entry.table, row, part)


_BY_ROWS, _BY_PARTS = tasks(count_rows, run_rows), tasks(count_parts, run_parts)
