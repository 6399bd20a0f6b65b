"""Cuts a step into submissions that each end soon, by the speed that each kernel has been seen to have.

Systems reset a GPU that is busy for two seconds on end, and Ctrl-C acts only between submissions.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from time import perf_counter

from minillm.backends.vulkan.device import Device
from minillm.backends.vulkan.dispatch import Command, Dispatch, Recording, Stage, kernels_in
from minillm.backends.vulkan.spirv import Kernel

SECONDS = 0.25  # for one submission
_UNMEASURED_RATE = 1e9  # multiply-adds a second; slower than any GPU
Work = dict[Kernel, int]  # multiply-adds


class Submissions:
    """A step's stages. They are recorded as they first run, and again if the cuts turn out too many or too few."""

    def __init__(self, device: Device, stages: Sequence[Stage], timed: bool = False) -> None:
        device.compile(kernels_in(stages))
        self._device, self._rates, self.stages, self._timed = device, device.rates, stages, timed
        self.recordings: list[tuple[Recording, Work]] = []
        self._well_cut = False

    def run(self, filled: float) -> None:
        """Attention's work is counted for the longest past that the stages serve, and `filled` is today's share."""
        done, longest = [], 0.0
        for recording, work in self.recordings if self._well_cut else self._record():
            start = perf_counter()
            recording.run()
            seconds = perf_counter() - start
            self._learn(work, seconds, filled)
            done.append((recording, work))
            longest = max(longest, seconds)
        total = sum(self._seconds(work) for _, work in done) if len(done) > 1 else 0
        self.recordings, self._well_cut = done, longest <= 2 * SECONDS and len(done) // 2 <= total / SECONDS

    def _seconds(self, work: Work) -> float:
        return sum(amount / self._rates.get(kernel, _UNMEASURED_RATE) for kernel, amount in work.items())

    def _learn(self, work: Work, seconds: float, filled: float) -> None:
        """No kernel took longer than the whole submission, so the rates err on the slow side."""
        slowdown = max(1, seconds / self._seconds(work)) if work and seconds > SECONDS else 1
        for kernel, amount in work.items():
            least = amount * (filled if kernel.shader == "attention" else 1) / seconds
            self._rates[kernel] = max(self._rates.get(kernel, _UNMEASURED_RATE) / slowdown, least)

    def _record(self) -> Iterator[tuple[Recording, Work]]:
        """Lazily, so that each cut knows how long the submissions before it took."""
        waiting = [(stage, command) for stage in reversed(self.stages) for command in reversed(stage.commands)]
        while waiting:
            taken, work = self._take(waiting)
            stamps = range(len(taken) + 1) if self._timed else ()
            yield Recording(self._device, taken, stamps=stamps), work

    def _take(self, waiting: list[tuple[Stage, Command]]) -> tuple[list[Stage], Work]:
        """One submission's commands, from the end of the list. A dispatch too long for any is halved."""
        taken: dict[int, tuple[str, list[Command]]] = {}
        work: Work = defaultdict(int)
        room = SECONDS
        while waiting:
            stage, command = waiting.pop()
            if isinstance(command, Dispatch) and command.group_work:
                amount = command.group_work * math.prod(command.grid)
                seconds = self._seconds({command.kernel: amount})
                if seconds > room and work:
                    waiting.append((stage, command))
                    break
                if seconds > room and max(command.grid[:2]) > 1:
                    waiting += [(stage, half) for half in reversed(command.halves())]
                    continue
                room -= seconds
                work[command.kernel] += amount
            taken.setdefault(id(stage), (stage.kind, []))[1].append(command)
        return [Stage(*stage) for stage in taken.values()], work
