"""A program bound to the CPU."""

import weakref
from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import product

import numpy as np

from minillm.backends.base import Engine, Outputs, TrialEngine
from minillm.backends.cpu.codegen import Kernel
from minillm.backends.cpu.matrices.choice import TileChooser
from minillm.backends.cpu.matrices.store import WeightStore
from minillm.backends.cpu.native.stages import Stage
from minillm.backends.cpu.native.team import WALKER, Team
from minillm.backends.cpu.ops import OPERATIONS
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.schedule import Schedule
from minillm.backends.cpu.state import CpuState, StateLayout
from minillm.backends.cpu.step import PART_TOKENS, Step
from minillm.backends.spans import Span
from minillm.program import ExpertMatmul, Op, Program
from minillm.quant.weights import Floats
from minillm.rounding import ceil_div

# Ctrl-C and a server's other answers wait for the step, so it is kept to about a second of a thread's work.
_MULTIPLY_ADDS_A_THREAD = 8e10  # and twice that with 512-bit vectors
_BATCHES = (32, 64, 128, 256, 512)
# Each guess takes a recurrent memory. Together they may have this share of the weights' size, or else these bytes.
_GUESS_SHARE, _GUESS_BYTES = 1 / 8, 256 << 20


def guess_bytes(program: Program) -> float:
    return max(_GUESS_BYTES, _GUESS_SHARE * sum(each.data.nbytes for each in program.matrices))


class CpuEngine(Engine):
    reuses_outputs = True

    def __init__(self, program: Program, context: int, team: Team, choose: TileChooser) -> None:
        program = program.with_hidden() if program.feeds_head else program
        work = team.threads * _MULTIPLY_ADDS_A_THREAD * ceil_div(team.library.isa.lanes, 8)
        affordable = work / max(1, sum(w.rows * w.columns for _, w in program.active))
        super().__init__(program, context, max(size for size in _BATCHES if size <= max(affordable, _BATCHES[0])))
        self._team = team
        # A file has one entry on disk, and that is the model's and not its prediction head's.
        weights = WeightStore(team, program.matrices, saved="hidden" not in program.rows)
        self.plan = plan = Plan(program, Step(self.capacity, team.threads), weights, choose)
        self.kernels: dict[Kernel, Op] = {}  # each with an operation whose probe will run it
        for op in program.ops:
            done = len(plan.work)
            plan.results[op] = OPERATIONS[type(op)].lower(plan, op, *(plan.results[source] for source in op.inputs))
            self.kernels |= {kernel: op for piece in plan.work[done:] for kernel in (WALKER, *piece.kernels)}
        self._schedule = Schedule(plan.work, team.library, self.capacity, reuse=self.reuses_buffers)
        weakref.finalize(self, team.release, self._schedule)
        self._outputs = {name: plan.results[op].floats(op.width) for name, op in program.outputs.items()}
        self.most_guesses = int(guess_bytes(program) // max(1, plan.memory_bytes))

    def new_state(self) -> CpuState:
        return CpuState(StateLayout(self.plan.pools, self.plan.page_bytes, self.plan.memory_bytes))

    def _fill(self, spans: Sequence[Span]) -> int:
        self.inputs.write(spans, self.plan.step.inputs)
        return self.plan.step.fill(spans, self.program.pooled, self.program.run)

    def _run(self, spans: Sequence[Span]) -> Outputs:
        count = self._fill(spans)
        self._team.run(self._schedule.stages, len(self._schedule.labels))
        outputs = {name: rows[:count] for name, rows in self._outputs.items()}
        if "hidden" in outputs and (hidden := self.plan.step.hidden_rows["stop"][0]) > count:
            outputs["hidden"] = self._outputs["hidden"][self.plan.step.output_sources[:hidden].argsort()]
        return outputs

    def run_gradually(self, spans: Sequence[Span]) -> Generator[float, None, Outputs]:
        self._check(spans)
        count, stages = self._fill(spans), len(self._schedule.labels)
        # One stage of a large picture takes a second, but within a stage its patches are independent.
        parts = ceil_div(len(spans[0].tokens), PART_TOKENS) if self.program.run and len(spans) == 1 else 1
        for done, (index, part) in enumerate(product(range(stages), range(parts))):
            yield done / (stages * parts)
            if parts > 1:
                self.plan.step.narrow(part, len(spans[0].tokens), count)
            self._team.run(self._schedule.stages + index * Stage.dtype().itemsize, 1)
        return {name: rows[:count].copy() for name, rows in self._outputs.items()}

    def take_back(self, state: CpuState, position: int) -> None:
        self.plan.step.take_back(state, position)

    def predicted_seconds(self, most: int) -> list[float]:
        """By the matmuls alone. Tokens share the read of an expert only where they happen to choose the same one."""
        tokens, total = np.arange(most + 1), np.zeros(most + 1)
        for op, weights in self.program.active:
            seconds = self.plan.choose(weights.type.name, weights.rows, weights.columns, self.capacity).seconds
            share = op.route.used / op.route.experts if isinstance(op, ExpertMatmul) else 1
            reads = np.maximum((1 - (1 - share) ** tokens) / share, 1)
            total += reads * np.interp(tokens / reads, tokens, seconds[: most + 1])
        return total.tolist()

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        self._fill(spans)
        seconds: dict[str, float] = defaultdict(float)
        for index, label in enumerate(self._schedule.labels):
            seconds[label] += self._team.time(self._schedule.stages + index * Stage.dtype().itemsize, 1)
        return dict(seconds)


class CpuTrial(TrialEngine, CpuEngine):
    def _run(self, spans: Sequence[Span]) -> Outputs:
        for buffer in self._schedule.buffers:
            buffer[:] = 0xFF  # NaN
        return super()._run(spans)

    def partials(self) -> Floats | None:
        slices = [piece.out for piece in self.plan.work if piece.out and not piece.kernel]
        rows, width = self.plan.step.all_rows["stop"][0], self.program.output.width
        return np.array([part.floats(width)[:rows] for part in slices]) if len(slices) > 1 else None
