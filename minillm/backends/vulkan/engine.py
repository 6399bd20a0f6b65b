"""A program on a device. A step writes its tokens to a buffer, and replays the commands recorded for its shape."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minillm.backends.base import Engine, Outputs, TrialEngine
from minillm.backends.spans import Span
from minillm.backends.vulkan.attention import SHALLOW, AttentionShape
from minillm.backends.vulkan.device import Buffer, Device
from minillm.backends.vulkan.dispatch import Copy, Dispatch, Poison, Stage, download, kernels_in
from minillm.backends.vulkan.fusion import Product, fuse
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.lowering import TOKEN_BYTES, Chooser, Lowering, Setup, StepShape
from minillm.backends.vulkan.matrix import Constants
from minillm.backends.vulkan.pacing import Submissions
from minillm.backends.vulkan.products import ADD_SLICES
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.state import BATCH, StatePlan, VulkanState
from minillm.program import Program, Rotation
from minillm.quant.weights import Floats

_KEPT_STEPS = 32


class _Step(NamedTuple):
    submissions: Submissions
    outputs: Outputs  # lie in host memory that the last stage writes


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
        words: dict[str | Rotation, int] = {name: padded(width) for name, width in program.rows.items()}
        words |= {each: 2 * len(each.frequencies) for each in program.rotations} | dict.fromkeys(program.indices, 1)
        self.capacity = max(self.batch, min(self.capacity, device.info.buffer_bytes // (4 * max(words.values()))))
        # The host writes these, and a step begins by copying them to the device.
        self._tokens = Buffer(device, self.capacity * (TOKEN_BYTES + 8 * len(plan)), host=True).whole()
        self._inputs = {
            key: Buffer(device, 4 * self.capacity * count, host=True).whole() for key, count in words.items()
        }
        self._input_arrays = {key: self._as_array(key, region.mapped) for key, region in self._inputs.items()}
        self._outputs = {name: Buffer(device, 4, host=True).whole() for name in program.outputs}
        tokens, *inputs = (Buffer(device, each.size).whole() for each in (self._tokens, *self._inputs.values()))
        constants, named = Constants(device, program), dict(zip(words, inputs, strict=True))
        self._setup = Setup(
            device, program, levels, constants, plan, choose, tokens, named, [], self.reuses_buffers, attention
        )
        # Pooled texts keep nothing, so those of a step lie end to end in one cache.
        self._shared = VulkanState(device, plan, self.capacity) if program.pooled else None
        self._admit = admit
        self.steps: dict[StepShape, _Step] = {}  # least recently used first
        # This uploads everything, so that a failure comes now.
        first = Lowering(self._setup, StepShape(program.run or 1, 1, 1, SHALLOW))
        if self.reuses_buffers:
            admit(kernels_in(first.stages))

    def _as_array(self, key: str | Rotation, memory: np.ndarray) -> np.ndarray:
        memory[:] = 0  # shaders read a row's padding
        if key in self.program.indices:
            return memory.view(np.uint32)
        rows = memory.view(np.float32).reshape(self.capacity, -1)
        return rows if isinstance(key, Rotation) else rows[:, : self.program.rows[key]]

    def new_state(self) -> VulkanState:
        return VulkanState(self._setup.device, self._setup.plan, self.context)

    def _run(self, spans: Sequence[Span]) -> Outputs:
        shape = self._write_inputs(spans)
        step = self.steps[shape] = self.steps.pop(shape) if shape in self.steps else self._record(shape)
        if len(self.steps) > _KEPT_STEPS:
            del self.steps[next(iter(self.steps))]
        step.submissions.run(_filled(spans, shape))
        return {name: rows.copy() for name, rows in step.outputs.items()}

    def _write_inputs(self, spans: Sequence[Span]) -> StepShape:
        self.inputs.write(spans, self._input_arrays)
        fields: list[list[int]] = [[] for _ in range(TOKEN_BYTES // 4)]
        positions, ends, causal, output_rows, pooled, span_starts = fields
        if self._shared:
            self._shared.reserve(sum(len(span.tokens) for span in spans))
        for span in spans:
            if self._shared:
                span.state.share_of(self._shared, len(positions))
            else:
                span.state.prepare(span.start, span.stop)
            span_starts.append(len(positions))
            positions += range(span.start, span.stop)
            ends += [span.stop] * len(span.tokens)
            causal += [span.causal] * len(span.tokens)
            size = (self.program.run or span.outputs) if self._shared else 1  # of the rows that become one
            output_rows += range(len(positions) - span.outputs + size - 1, len(positions), size)
            pooled += [size] * (span.outputs // size)
        mapped = self._tokens.mapped
        table = mapped[: TOKEN_BYTES * len(positions)].view(np.uint32).reshape(len(positions), -1)
        for field, values in enumerate(fields):
            table[: len(values), field] = values
        addresses = spans[0].state.addresses
        if len(spans) > 1:
            addresses = np.stack([span.state.addresses for span in spans for _ in span.tokens], axis=1).ravel()
        mapped[table.nbytes : table.nbytes + addresses.nbytes] = addresses.view(np.uint8)
        depth = max(SHALLOW, 1 << max(positions).bit_length())
        overlaid = any(name in span.inputs for name in self.program.overlaid for span in spans)
        return StepShape(len(positions), len(output_rows), len(spans), depth, overlaid)

    def _record(self, shape: StepShape, timed: bool = False) -> _Step:
        setup, lowering = self._setup, Lowering(self._setup, shape)
        stages = [Stage("transfer", self._opening(shape, lowering)), *lowering.stages]
        outputs, copies = {name: np.empty((0, op.width), np.float32) for name, op in self.program.outputs.items()}, []
        for name, op in self.program.outputs.items() if shape.outputs else ():
            region, stride = lowering.results[op]
            size = 4 * ((shape.outputs - 1) * stride + op.width)
            if size > self._outputs[name].size:
                self.steps.clear()  # so that the smaller buffer is freed
                self._outputs[name] = Buffer(setup.device, size, host=True).whole()
            copies.append(Copy(region.part(0, size), target := self._outputs[name]))
            outputs[name] = np.ndarray((shape.outputs, op.width), np.float32, target.mapped, strides=(4 * stride, 4))
        stages += [Stage("transfer", copies)] * bool(copies)
        self._admit(kernels_in(stages))
        return _Step(Submissions(setup.device, stages, timed), outputs)

    def _opening(self, shape: StepShape, lowering: Lowering) -> list[Copy | Poison]:
        setup, count = self._setup, shape.tokens
        used = TOKEN_BYTES * count + 8 * len(setup.plan) * (count if shape.spans > 1 else 1)
        read = {key: x for key, x in self._inputs.items() if shape.overlaid or key not in self.program.overlaid}
        rows = [Copy(x.part(0, x.size // self.capacity * count), setup.inputs[key]) for key, x in read.items()]
        return [Copy(self._tokens.part(0, used), setup.tokens), *rows]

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
        for holder in ("steps", "_setup", "_shared", "_input_arrays", "_tokens", "_inputs", "_outputs"):
            vars(self).pop(holder, None)


def _filled(spans: Sequence[Span], shape: StepShape) -> float:
    """The tokens' mean past, as a share of the depth."""
    return sum(len(span.tokens) * (span.start + len(span.tokens) / 2) for span in spans) / (shape.tokens * shape.depth)


class VulkanTrial(TrialEngine, VulkanEngine):
    def _opening(self, shape: StepShape, lowering: Lowering) -> list[Copy | Poison]:
        return [*super()._opening(shape, lowering), *(Poison(buffer.whole()) for buffer in lowering.taken)]

    def partials(self) -> Floats | None:
        *_, step = self.steps.values()
        parts = []
        for command in (each for stage in step.submissions.stages for each in stage.commands):
            if isinstance(command, Dispatch) and command.kernel == ADD_SLICES and (sums := command.addresses[-3]):
                _, tokens, _, slices = map(int, command.numbers[4:8])
                parts.append(download(self._setup.device, sums).view(np.float32).reshape(slices, tokens, -1))
        return np.concatenate(parts, axis=2)[..., : self.program.output.width] if parts else None
