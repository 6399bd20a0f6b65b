"""Work arranged into stages that share buffers, and written out as records for the walker.

Row work runs in even stages and everything else in odd ones, each piece as early as its inputs allow. A stage's row
work is fused: one thread takes a token through all of it. Other work in a stage, such as the Q, K and V matmuls, is
independent, and shares one barrier.
"""

import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minillm.backends.cpu.codegen import Kernel, Library, Operand, Record, RowArgument
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.native.stages import Job, Stage
from minillm.backends.cpu.native.team import Team
from minillm.backends.cpu.work import Buffer, Call, Calls, Extent, Work, row_work

_MOST_WORDS_A_PIECE = 256
_NOTHING = Operand(0)  # a null pointer


class Schedule:
    """Keeps alive everything that its records point to."""

    def __init__(self, work: Sequence[Work], library: Library, capacity: int, *, reuse: bool = True) -> None:
        self._library, self._work, self._all = library, work, np.arange(capacity)
        self.buffers: list[np.ndarray] = []
        # One block in the order of use, since the weights flush the records from the caches at every step.
        self._words = allocate(8 * _MOST_WORDS_A_PIECE * len(work)).view(np.int64)
        self._words_address, self._used = address(self._words), 0
        # By id: the address, and the object, so that the id stays its own.
        self._placed: dict[int, tuple[int, Any]] = {}
        stages = _into_stages(work)
        self._place(stages, capacity, reuse)
        reading = [index for index, stage in enumerate(stages.values()) if any(piece.prefetch for piece in stage)]
        upcoming = (
            reading[bisect_right(reading, at) % len(reading)] - at if reading else 0 for at in range(len(stages))
        )
        self.stages = self._word([*map(self._stage, stages.values(), upcoming)])  # the first one's address
        self.labels = [" + ".join(dict.fromkeys(piece.label for piece in stage)) for stage in stages.values()]

    def written(self, record: Record) -> np.ndarray:
        """A record's words, to change in place."""
        first = (self._word(record) - self._words_address) // 8
        return self._words[first : first + len(vars(record))].view(record.dtype())

    def _place(self, stages: dict[int, list[Work]], capacity: int, reuse: bool) -> None:
        by_stride: dict[int, list[Buffer]] = defaultdict(list)
        for number, stage in stages.items():
            for buffer in (piece.out for piece in stage if piece.out):
                peers = by_stride[buffer.stride]
                free = (peer for peer in peers if peer.written <= peer.last_read < number)
                dead = (buffer.over if buffer.over in peers else next(free, None)) if reuse else None
                if dead:
                    peers.remove(dead)
                else:
                    self.buffers.append(allocate(capacity * buffer.stride))
                buffer.data = dead.data if dead else self.buffers[-1]
                peers.append(buffer)

    def _stage(self, stage: list[Work], upcoming: int) -> Stage:
        chains: dict[int, list[Work]] = defaultdict(list)
        for piece in stage:
            chains[id(piece.extent if piece.by_rows else piece)].append(piece)
        return Stage(
            jobs=[*map(self._job, chains.values())], job_count=len(chains), upcoming=upcoming * Stage.dtype().itemsize
        )

    def _job(self, chain: list[Work]) -> Job:
        first, job = chain[0], chain[0].arguments
        if first.kernel:
            calls = [Call(kernel=piece.kernel, table=[*map(_by_row, piece.arguments.values())]) for piece in chain]
            job = Calls(extent=first.extent, calls=calls, call_count=len(calls), parts=first.parts)
        return Job(count=first.tasks[0], run=first.tasks[1], prefetch=first.prefetch or _NOTHING, job=job, tasks=0)

    def _word(self, value: Any) -> int:
        if (kind := type(value)) is int:
            return value
        if kind is Operand:
            return self._word(value.base) + value.offset
        if kind is Buffer:
            return value.address
        if kind is float:
            return int.from_bytes(struct.pack("<f", value), "little")
        if id(value) not in self._placed:
            self._placed[id(value)] = self._address(value), value
        return self._placed[id(value)][0]

    def _address(self, value: np.ndarray | Kernel | Record | list) -> int:
        if isinstance(value, np.ndarray):
            return address(value)
        if isinstance(value, Kernel):
            return self._library.address(value)
        words = [self._word(x) for each in (value if type(value) is list else [value]) for x in self._fields(each)]
        first, self._used = self._used, self._used + len(words)
        self._words[first : self._used] = words
        return self._words_address + 8 * first

    def _fields(self, item: Any) -> Iterable[Any]:
        if isinstance(item, Operand):  # as a RowArgument. There are too many to check each one again.
            fields = {"base": item, "stride": item.stride, "by_row": self._all if item.by_row is None else item.by_row}
            return map(fields.get, RowArgument.__annotations__)
        return vars(item).values() if isinstance(item, Record) else [item]


def _by_row(value: Any) -> Operand:
    return value if isinstance(value, Operand) else Operand(value, value.stride if isinstance(value, Buffer) else 0)


def _buffers(values: Iterable[Any]) -> Iterator[Buffer]:
    for value in values:
        if isinstance(value, dict | Record):
            yield from _buffers((value if isinstance(value, dict) else vars(value)).values())
        elif isinstance(base := value.base if isinstance(value, Operand) else value, Buffer):
            yield base


def _into_stages(work: Sequence[Work]) -> dict[int, list[Work]]:
    stages: dict[int, list[Work]] = defaultdict(list)
    for piece in work:
        sources = [each for each in _buffers([piece.arguments, piece.after]) if each is not piece.out]
        # Only row work over the same rows is sure to find its input written by its own thread.
        number = max((x.written + (not piece.by_rows or x.extent is not piece.extent) for x in sources), default=0)
        number += number % 2 == piece.by_rows
        while piece.alone and any(other.alone for other in stages[number]):
            number += 2
        stages[number].append(piece)
        for source in sources:
            source.last_read = max(source.last_read, number)
        if piece.out:
            piece.out.extent = piece.extent
            piece.out.written, piece.out.last_read = number, -1  # never reused unless something reads it
    return dict(sorted(stages.items()))


def for_rows(team: Team, count: int, kernel: Kernel, /, **arguments: Any) -> float:
    """Call one kernel for `count` rows, outside any program. Returns the seconds it took."""
    work = row_work(kernel, np.array([(0, count)], Extent.dtype()), None, arguments)
    schedule = Schedule([work], team.library, count)
    return team.time(schedule.stages, 1)
