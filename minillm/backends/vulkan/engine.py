"""A program on a device. A step writes its tokens to a buffer, and replays the commands recorded for its shape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minillm.backends.base import Engine, Span, TrialEngine
from minillm.backends.vulkan.attention import SHALLOW, AttentionShape
from minillm.backends.vulkan.constants import Constants
from minillm.backends.vulkan.device import Buffer, Device
from minillm.backends.vulkan.dispatch import Copy, Dispatch, Poison, Stage, download, kernels_in
from minillm.backends.vulkan.fusion import Product, fuse
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.lowering import TOKEN_BYTES, Chooser, Lowering, Setup, StepShape
from minillm.backends.vulkan.pacing import Submissions
from minillm.backends.vulkan.products import ADD_SLICES
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.state import BATCH, StatePlan, VulkanState
from minillm.program import Input, Program
from minillm.quant.weights import Floats
from minillm.rounding import round_up

_KEPT_STEPS = 32


class _Step(NamedTuple):
    submissions: Submissions
    output: Floats  # lies in host memory that the last stage writes


class VulkanEngine(Engine):
    def __init__(
        self,
        device: Device,
        program: Program,
        context: int,
        choose: Chooser,
        admit: Callable[[list[Kernel]], None],
        attention: AttentionShape | None = None,
    ) -> None:
        """`admit` is shown the kernels of each step before it is recorded, and raises if one must not run."""
        levels, plan = fuse(program), StatePlan(program)
        tasks = [task for level in levels for task in level]
        widest = max(sum(op.width for op in (t.matmuls if isinstance(t, Product) else t.outputs)) for t in tasks)
        super().__init__(program, context, batch=max(1, min(BATCH, device.info.buffer_bytes // (4 * padded(widest)))))
        # Rows that come with a step lie after its tables.
        self._given_at = round_up(self.batch * (TOKEN_BYTES + 8 * len(plan)), 256)
        self._given_stride = sum(padded(op.width) for op in program.ops if isinstance(op, Input))
        size = self._given_at + 4 * self.batch * self._given_stride
        self._inputs = Buffer(device, size, host=True).whole()
        self._outputs = Buffer(device, 4 * padded(program.output.width), host=True).whole()
        constants, inputs = Constants(device, program), Buffer(device, size).whole()
        self._setup = Setup(
            device,
            program,
            levels,
            constants,
            plan,
            choose,
            inputs,
            inputs.part(self._given_at),
            [],
            self.reuses_buffers,
            attention,
        )
        # Pooled texts keep nothing, so those of a step lie end to end in one cache.
        self._shared = VulkanState(device, plan, self.batch) if program.pooled else None
        self._admit = admit
        self.steps: dict[StepShape, _Step] = {}  # least recently used first
        first = Lowering(self._setup, StepShape(1, 1, 1, SHALLOW))  # uploads everything, so that a failure comes now
        if self.reuses_buffers:
            admit(kernels_in(first.stages))

    def new_state(self) -> VulkanState:
        return VulkanState(self._setup.device, self._setup.plan, self.context)

    def _run(self, spans: Sequence[Span]) -> Floats:
        shape = self._write_inputs(spans)
        step = self.steps[shape] = self.steps.pop(shape) if shape in self.steps else self._record(shape)
        if len(self.steps) > _KEPT_STEPS:
            del self.steps[next(iter(self.steps))]
        step.submissions.run(_filled(spans, shape))
        return step.output.copy()

    def _write_inputs(self, spans: Sequence[Span]) -> StepShape:
        ids: list[int] = []
        positions: list[int] = []
        segments: list[bool] = []
        ends: list[int] = []
        output_rows: list[int] = []
        span_starts = []
        if self._shared:
            self._shared.reserve(sum(len(span.tokens) for span in spans))
        for state, start, tokens, outputs, second, _ in spans:
            stop = start + len(tokens)
            if self._shared:
                state.share_of(self._shared, len(ids))
            else:
                state.prepare(start, stop)
            span_starts.append(len(ids))
            ids.extend(tokens)
            positions.extend(range(start, stop))
            segments.extend(position >= second for position in range(start, stop))
            ends.extend([stop] * len(tokens))
            output_rows.extend(range(len(ids) - outputs, len(ids)))
        mapped = self._inputs.mapped
        table = mapped[: TOKEN_BYTES * len(ids)].view(np.uint32).reshape(len(ids), -1)
        fields: list[Sequence[int]] = [ids, positions, segments, ends, output_rows, span_starts]
        for field, values in enumerate(fields):
            table[: len(values), field] = values
        addresses = spans[0].state.addresses
        if len(spans) > 1:
            addresses = np.stack([span.state.addresses for span in spans for _ in span.tokens], axis=1).ravel()
        mapped[table.nbytes : table.nbytes + addresses.nbytes] = addresses.view(np.uint8)
        if self._given_stride:
            given = np.concatenate([span.given for span in spans if span.given is not None])
            rows = mapped[self._given_at :].view(np.float32).reshape(self.batch, -1)[: len(ids)]
            rows[:, : given.shape[1]], rows[:, given.shape[1] :] = given, 0
        return StepShape(len(ids), len(output_rows), len(spans), max(SHALLOW, 1 << max(positions).bit_length()))

    def _record(self, shape: StepShape, timed: bool = False) -> _Step:
        setup, width = self._setup, self.program.output.width
        lowering = Lowering(setup, shape)
        used = TOKEN_BYTES * shape.tokens + 8 * len(setup.plan) * (shape.tokens if shape.spans > 1 else 1)
        stages = [Stage("transfer", self._opening(used, lowering)), *lowering.stages]
        if size := 4 * shape.tokens * self._given_stride:
            stages.insert(0, Stage("transfer", [Copy(self._inputs.part(self._given_at, size), setup.given)]))
        output = np.empty((0, width), np.float32)
        if shape.outputs:
            region, stride = lowering.results[self.program.output]
            size = 4 * ((shape.outputs - 1) * stride + width)
            if size > self._outputs.size:
                self.steps.clear()  # so that the smaller buffer is freed
                self._outputs = Buffer(setup.device, size, host=True).whole()
            stages.append(Stage("transfer", [Copy(region.part(0, size), self._outputs)]))
            output = np.ndarray((shape.outputs, width), np.float32, self._outputs.mapped, strides=(4 * stride, 4))
        self._admit(kernels_in(stages))
        return _Step(Submissions(setup.device, stages, timed), output)

    def _opening(self, used: int, lowering: Lowering) -> list[Copy | Poison]:
        return [Copy(self._inputs.part(0, used), self._setup.inputs)]

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        shape = self._write_inputs(spans)
        submissions = self._record(shape, timed=True).submissions
        submissions.run(_filled(spans, shape))
        for recording, _ in submissions.recordings:
            for stage, seconds in zip(recording.stages, recording.seconds(), strict=True):
                totals[stage.kind] += float(seconds)
        return dict(totals)

    def close(self) -> None:
        for holder in ("steps", "_setup", "_shared", "_inputs", "_outputs"):
            vars(self).pop(holder, None)


def _filled(spans: Sequence[Span], shape: StepShape) -> float:
    """The tokens' mean past, as a share of the depth."""
    return sum(len(span.tokens) * (span.start + len(span.tokens) / 2) for span in spans) / (shape.tokens * shape.depth)


class VulkanTrial(TrialEngine, VulkanEngine):
    def _opening(self, used: int, lowering: Lowering) -> list[Copy | Poison]:
        return [*super()._opening(used, lowering), *(Poison(buffer.whole()) for buffer in lowering.taken)]

    def partials(self) -> Floats | None:
        *_, step = self.steps.values()
        parts = []
        for command in (each for stage in step.submissions.stages for each in stage.commands):
            if isinstance(command, Dispatch) and command.kernel == ADD_SLICES and (sums := command.addresses[-3]):
                _, tokens, _, slices = map(int, command.numbers[4:8])
                parts.append(download(self._setup.device, sums).view(np.float32).reshape(slices, tokens, -1))
        return np.concatenate(parts, axis=2)[..., : self.program.output.width] if parts else None
