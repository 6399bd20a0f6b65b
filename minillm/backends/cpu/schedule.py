"""Pieces of work, and their arrangement into stages that share buffers.

Row work runs in even stages and everything else in odd ones, each piece as early as its inputs allow. A stage's row
work is fused: one thread takes a token through all of it. Other work in a stage, such as the Q, K and V matmuls, is
independent, and shares one barrier.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from minillm.backends.cpu import records
from minillm.backends.cpu.kernels import Kernel
from minillm.backends.cpu.library import Library
from minillm.backends.cpu.memory import address, allocate

_MOST_WORDS_A_PIECE = 64


@dataclass(eq=False)
class Buffer:
    """A row of `stride` bytes for each token."""

    stride: int
    written: int = 0  # in this stage
    last_read: int = 0
    extent: np.ndarray | None = None  # of the work that writes it
    data: np.ndarray = field(init=False)

    @cached_property
    def address(self) -> int:
        return address(self.data)


class Operand(NamedTuple):
    """For a row, the address or number `base + offset + stride * by_row[row]`; by default `stride * row`."""

    base: Buffer | np.ndarray | int
    stride: int = 0
    by_row: np.ndarray | None = None
    offset: int = 0


@dataclass(eq=False)
class Work:
    kind: int  # of job
    label: str  # for profiles
    extent: np.ndarray  # an EXTENT, which each step sets
    out: Buffer | None
    # A kernel's arguments by name, or a PRODUCT's or HEADS' fields. A Buffer stands for its address.
    arguments: dict[str, Any]
    kernel: Kernel | None = None
    parts: int = 1
    after: Buffer | None = None  # not an argument, but must be written first


class Schedule:
    """Work as records for the native loops, with everything that they point to kept alive."""

    def __init__(self, work: Sequence[Work], library: Library, capacity: int, *, reuse: bool = True) -> None:
        self._library = library
        identity = np.arange(capacity)
        self._identity_address = address(identity)
        self._kept = work, identity
        self.buffers: list[np.ndarray] = []
        self.kernels: set[Kernel] = set()
        # One block in the order of use, since the weights flush the records from the caches at every step.
        self._words = np.zeros(_MOST_WORDS_A_PIECE * len(work), np.int64)
        self._words_address, self._used = address(self._words), 0
        self._starts: dict[np.dtype, list[int]] = defaultdict(list)
        stages = _into_stages(work)
        self._place(stages, capacity, reuse)
        self.stages = self._store(records.STAGE, *map(self._stage, stages.values()))  # the first one's address
        self.labels = [" + ".join(dict.fromkeys(piece.label for piece in stage)) for stage in stages.values()]

    def details(self, kind: np.dtype) -> list[np.ndarray]:
        """The records of one kind, to change in place."""
        return [self._words[at : at + kind.itemsize // 8].view(kind) for at in self._starts[kind]]

    def _place(self, stages: dict[int, list[Work]], capacity: int, reuse: bool) -> None:
        by_stride: dict[int, list[Buffer]] = defaultdict(list)
        for number, stage in stages.items():
            for buffer in (piece.out for piece in stage if piece.out):
                peers = by_stride[buffer.stride]
                dead = next((peer for peer in peers if reuse and peer.written <= peer.last_read < number), None)
                if dead:
                    peers.remove(dead)
                else:
                    self.buffers.append(allocate(capacity * buffer.stride))
                buffer.data = dead.data if dead else self.buffers[-1]
                peers.append(buffer)

    def _stage(self, stage: list[Work]) -> dict[str, int]:
        chains: dict[int, list[Work]] = defaultdict(list)
        for piece in stage:
            chains[id(piece.extent if piece.kind == records.ROWS else piece)].append(piece)
        return {"jobs": self._store(records.JOB, *map(self._job, chains.values())), "job_count": len(chains)}

    def _job(self, chain: list[Work]) -> dict[str, int]:
        first = chain[0]
        if first.kernel:
            calls = self._store(records.CALL, *map(self._call, chain))
            details = self._store(records.CALLS, {"calls": calls, "call_count": len(chain), "parts": first.parts})
        else:
            fields = {name: self._word(value) for name, value in first.arguments.items()}
            details = self._store(records.PRODUCT if first.kind == records.MATMUL else records.HEADS, fields)
        return {"kind": first.kind, "details": details, "extent": address(first.extent)}

    def _call(self, piece: Work) -> dict[str, int]:
        assert piece.kernel
        operands = [piece.arguments[name] for name in piece.kernel.arguments if name != "part"]
        table = self._append([word for value in operands for word in self._operand(value)])
        return {"kernel": self._word(piece.kernel), "operands": table}

    def _operand(self, value: Any) -> tuple[int, int, int]:
        if not isinstance(value, Operand):
            value = Operand(value, value.stride if isinstance(value, Buffer) else 0)
        return (
            self._word(value),
            value.stride,
            self._identity_address if value.by_row is None else address(value.by_row),
        )

    def _store(self, kind: np.dtype, *fields: dict[str, int]) -> int:
        self._starts[kind].append(self._used)
        return self._append([word for record in fields for word in records.words(kind, record)])

    def _append(self, words: list[int]) -> int:
        first, self._used = self._used, self._used + len(words)
        self._words[first : self._used] = words
        return self._words_address + first * self._words.itemsize

    def _word(self, value: Any) -> int:
        match value:
            case int():
                return value
            case Operand():
                return self._word(value.base) + value.offset
            case Buffer():
                return value.address
            case np.ndarray():
                return address(value)
            case Kernel():
                self.kernels.add(value)
                return self._library.address(value)
            case float():
                return int(np.float32(value).view(np.uint32))
        raise TypeError(value)


def _into_stages(work: Sequence[Work]) -> dict[int, list[Work]]:
    stages: dict[int, list[Work]] = defaultdict(list)
    for piece in work:
        values = (value.base if isinstance(value, Operand) else value for value in piece.arguments.values())
        sources = [value for value in (*values, piece.after) if isinstance(value, Buffer) and value is not piece.out]
        by_rows = piece.kind == records.ROWS
        # Only row work over the same rows is sure to find its input written by its own thread.
        number = max((x.written + (not by_rows or x.extent is not piece.extent) for x in sources), default=0)
        number += number % 2 == by_rows
        while piece.kind == records.ATTENTION and any(other.kind == piece.kind for other in stages[number]):
            number += 2  # they would share its working memory
        stages[number].append(piece)
        for source in sources:
            source.last_read = max(source.last_read, number)
        if piece.out:
            piece.out.extent = piece.extent
            piece.out.written, piece.out.last_read = number, -1  # never reused unless something reads it
    return dict(sorted(stages.items()))
