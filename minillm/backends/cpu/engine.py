"""A program bound to the CPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from minillm.backends.base import Engine, Span
from minillm.backends.cpu import records
from minillm.backends.cpu.matmuls import Matmuls
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.schedule import Buffer, Schedule
from minillm.backends.cpu.step import CpuState, Step
from minillm.backends.cpu.team import Team
from minillm.backends.cpu.variants import MOST_TILE_TOKENS, Variant
from minillm.picker.cost import CostModel
from minillm.program import Program
from minillm.quant.weights import Floats

# Ctrl-C and a server's other answers wait for the step, so it is kept to about a second of a thread's work.
_MULTIPLY_ADDS_A_THREAD = 8e10
_BATCHES = (32, 64, 128, 256, 512)


class CpuEngine(Engine):
    def __init__(
        self,
        program: Program,
        context: int,
        team: Team,
        offer: Callable[[str], list[Variant]],
        costs: CostModel,
        *,
        poison: bool = False,
    ) -> None:
        affordable = team.threads * _MULTIPLY_ADDS_A_THREAD / max(1, sum(w.rows * w.columns for w in program.matrices))
        super().__init__(program, context, max(size for size in _BATCHES if size <= max(affordable, _BATCHES[0])))
        self._team, self._poison = team, poison
        self._step = Step(self.batch, team.threads, team.library.isa.lanes)
        matmuls = Matmuls(team, program.matrices, offer, costs, self.batch)
        self._plan = Plan(program, team.library.isa, self._step, matmuls)
        self._schedule = Schedule(self._plan.work, team.library, self.batch + MOST_TILE_TOKENS, reuse=not poison)
        self._stages = self._schedule.stages, len(self._schedule.labels)
        self._output = _matrix(self._plan.results[program.output], program.output.width)
        self.kernels = matmuls.kernels | self._schedule.kernels

    def new_state(self) -> CpuState:
        return CpuState(self._plan.page_bytes, self._plan.rope_tables, self._plan.memory_bytes)

    def _run(self, spans: Sequence[Span]) -> Floats:
        wanted = self._step.fill(spans)
        for buffer in self._schedule.buffers if self._poison else ():
            buffer[:] = 0xFF  # NaN
        self._team.run(self._step.address, *self._stages)
        return self._output[:wanted].copy()

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        self._step.fill(spans)
        seconds: dict[str, float] = defaultdict(float)
        for index, label in enumerate(self._schedule.labels):
            seconds[label] += self._team.time(self._step.address, self._stages[0] + index * records.STAGE.itemsize, 1)
        return dict(seconds)

    def partials(self) -> Floats | None:
        width, rows = self.program.output.width, self._step.all_rows[1]
        return np.array([_matrix(part, width)[:rows] for part in self._plan.slices]) if self._plan.slices else None


def _matrix(buffer: Buffer, width: int) -> Floats:
    return buffer.data.reshape(-1, buffer.stride).view(np.float32)[:, :width]
