"""Turns fused tasks into dispatches, for steps of one shape."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from minillm import program as ops
from minillm.backends.vulkan import products
from minillm.backends.vulkan.attention import AttentionShape, attention_shape
from minillm.backends.vulkan.device import Buffer, Device, Region
from minillm.backends.vulkan.dispatch import Dispatch, Stage
from minillm.backends.vulkan.fusion import ExpertProduct, Heads, Mixture, Product, Single, Task
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.matrix import Constants
from minillm.backends.vulkan.pointwise import Pointwise
from minillm.backends.vulkan.products import ACTIVATIONS, ROUTE, THREADS, Operands, Rows, expert_stages, product_stages
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.state import StatePlan
from minillm.backends.vulkan.variants import Variant
from minillm.errors import BackendError
from minillm.picker.cost import Shape
from minillm.program import Op, Program
from minillm.rounding import ceil_div

TOKEN_BYTES = 24  # a Token of common.glsl
Chooser = Callable[[Shape, bool], tuple[Variant, int]]  # a product, and if it is routed -> a variant, and slices of k


class StepShape(NamedTuple):
    """All that a recording depends on. Tokens, positions and states come from a buffer."""

    tokens: int
    outputs: int
    spans: int
    depth: int  # positions are below this
    overlaid: bool = False  # some span brings rows for an Overlay

    @property
    def outputs_are_last(self) -> bool:
        return self.spans == 1 or self.outputs == self.tokens


class Setup(NamedTuple):
    """What every recording of an engine shares."""

    device: Device
    program: Program
    levels: list[list[Task]]
    constants: Constants
    plan: StatePlan
    choose: Chooser
    tokens: Region  # each token's Token; then, for each of a state's buffers, its address for each token
    inputs: dict[str | ops.Rotation, Region]  # each has an entry a token
    pool: list[Buffer]  # for results; recordings run one at a time, so all can use it
    reuse: bool  # whether a buffer may hold several results in turn
    attention: AttentionShape | None  # in place of the one that would be chosen


class Lowering:
    def __init__(self, setup: Setup, shape: StepShape) -> None:
        self._setup, self._shape, self._info = setup, shape, setup.device.info
        self._constants, self._tokens = setup.constants, setup.tokens
        self._free = sorted(setup.pool, key=lambda buffer: buffer.size)
        self.taken: set[Buffer] = set()
        self.results: dict[Op, Rows] = {}
        self.stages: list[Stage] = []

        last_read = {op: index for index, level in enumerate(setup.levels) for task in level for op in task.inputs}
        for index, level in enumerate(setup.levels):
            self._add_level([task for task in level if self._row_count(task.outputs[0])])
            self.results = {op: rows for op, rows in self.results.items() if last_read.get(op, index + 1) > index}
            if setup.reuse:
                self.taken = {rows.region.buffer for rows in self.results.values()}

    def _add_level(self, tasks: Sequence[Task]) -> None:
        """The tasks' first stages run together, then their second ones, and so on."""
        for together in zip_longest(*map(self._lower, tasks)):
            stages = [stage for stage in together if stage]
            self.stages.append(Stage(stages[0].kind, [command for stage in stages for command in stage.commands]))

    def _lower(self, task: Task) -> list[Stage]:
        match task:
            case Product():
                return self._product(task)
            case ExpertProduct():
                return self._expert_product(task)
            case Mixture():
                return [Stage("pointwise", [self._mixture(task)])]
            case Single(ops.Route() as op):
                return [Stage("route", [self._route(op)])]
            case Heads():
                return [Stage("norm and rope", [self._heads(task)])]
            case Single(ops.Input() as op):
                self.results[op] = Rows(self._setup.inputs[op.name], padded(op.width))
                return []
            case Single(ops.Embed() as op):
                return [Stage("embed", self._embed(op))]
            case Single(ops.Overlay() as op) if self._shape.overlaid:
                return [Stage("embed", [self._overlay(op)])]
            case Single(ops.Overlay() as op):
                self.results[op] = self.results[op.x]
                return []
            case Single(ops.OutputRows(pooling="joined") as op):
                return [Stage("pointwise", self._join(op))]
            case Single(ops.Attention() as op):
                return [Stage("attention", [dispatch]) for dispatch in self._attention(op)]
            case Single(ops.ShortConv() as op):
                return [Stage("recurrent", [self._short_conv(op)])]
            case Single(ops.Recurrence() as op):
                return [Stage("recurrent", [self._recurrence(op)])]
            case Single(ops.Slice() as op) if op.start % 4 == 0:
                self.results[op] = self.results[op.x].skip(columns=op.start)
                return []
            case Single(ops.OutputRows(pooling=None | "last", run=0) as op) if self._shape.outputs_are_last:
                self.results[op] = self.results[op.x].skip(rows=self._shape.tokens - self._shape.outputs)
                return []
        return [Stage("pointwise", [self._single(task.op)])]

    def _row_count(self, op: Op) -> int:
        return self._shape.outputs if op in self._setup.program.output_only else self._shape.tokens

    def _scratch(self, size: int) -> Region:
        """A buffer that is free until this level ends, or for as long as a result lies in it."""
        buffer = next((buffer for buffer in self._free if buffer.size >= size and buffer not in self.taken), None)
        if buffer is None:  # powers of two keep the pool small when shapes vary
            rounded = min(max(1 << 16, 1 << (size - 1).bit_length()), self._info.buffer_bytes)
            buffer = Buffer(self._setup.device, max(size, rounded))
            self._setup.pool.append(buffer)
            self._free = sorted(self._setup.pool, key=lambda buffer: buffer.size)
        self.taken.add(buffer)
        return Region(buffer, 0, size)

    def _allocate(self, *outputs: Op) -> Rows:
        """Room for results that lie side by side."""
        stride = padded(sum(op.width for op in outputs))
        whole = Rows(self._scratch(4 * stride * self._row_count(outputs[0])), stride)
        column = 0
        for op in outputs:
            self.results[op] = whole.skip(columns=column)
            column += op.width
        return whole

    def _addresses(self, op: Op, side: int = 0) -> Region:
        """Where a step lists one of a state's buffers: for each token, or just once if there is one span."""
        entries = self._shape.tokens if self._shape.spans > 1 else 1
        return self._tokens.part(TOKEN_BYTES * self._shape.tokens + 8 * entries * (self._setup.plan.slots[op] + side))

    def _cache_places(self, cache: Op) -> tuple[int, int]:
        """How far apart tokens' entries are in a table of addresses, and the mask of positions."""
        return self._shape.spans > 1, self._setup.plan.rings.get(cache, 2**32) - 1

    def _product(self, task: Product) -> list[Stage]:
        matrix = self._constants.matrix([op.weights for op in task.matmuls], interleaved=task.gate is not None)
        operands = Operands(
            matrix,
            self.results[task.x],
            self._allocate(*task.outputs),
            self._row_count(task.outputs[0]),
            *self._norm(task.norm),
            activation=task.gate.activation if task.gate else None,
            residual=self.results[task.residual] if task.residual else None,
        )
        shape = Shape(matrix.type, matrix.rows, operands.tokens, matrix.columns)
        return product_stages(operands, *self._setup.choose(shape, False), self._scratch)

    def _expert_product(self, task: ExpertProduct) -> list[Stage]:
        op, (stack, affine) = task.matmuls[0], self._constants.stack(*task.matmuls)
        x, y, tokens = self.results[task.x], self._allocate(*task.outputs), self._row_count(op)
        operands = Operands(stack, x, y, tokens, *self._norm(task.norm), task.gate.activation if task.gate else None)
        variant, _ = self._setup.choose(products.typical_shape(stack, tokens, op.route.used), True)
        return expert_stages(op, operands, self.results[op.route].region, affine, task.limit, variant, self._scratch)

    def _route(self, op: ops.Route) -> Dispatch:
        logits = self.results[op.logits]
        regions = (logits.region, self._constants.vector(op.bias), self._allocate(op).region)
        numbers = (op.experts, op.used, logits.stride, op.gating == "softmax", op.normalised, op.groups, op.groups_used)
        return Dispatch(ROUTE, (1, self._row_count(op), 1), regions, numbers)

    def _norm(self, op: ops.Norm | None) -> tuple[Region | None, float]:
        return (self._constants.vector(op.gain), float(op.epsilon)) if op else (None, 0.0)

    def _embed(self, op: ops.Embed) -> list[Dispatch]:
        table, y = self._constants.matrix([op.table]), self._allocate(op)
        kernel = Kernel("embed", (THREADS, *table.layout.constants))
        grid = (ceil_div(table.octets, THREADS), self._shape.tokens, 1)
        rows = self._setup.inputs[op.by]
        return [
            Dispatch(kernel, grid, (region, rows, y.region), (*table.arguments, first, quads, table.octets))
            for first, quads, region in table.parts
        ]

    def _overlay(self, op: ops.Overlay) -> Dispatch:
        x, y, inputs = self.results[op.x], self._allocate(op), self._setup.inputs
        regions, grid = (x.region, inputs[op.name], inputs[op.by], y.region), ceil_div(op.width, THREADS)
        return Dispatch(
            Kernel("overlay", (THREADS,)), (grid, self._shape.tokens, 1), regions, (op.width, x.stride, y.stride)
        )

    def _join(self, op: ops.OutputRows) -> list[Dispatch]:
        """Runs are evenly spaced, so each one's nth row is copied by one dispatch."""
        x, y, size = self.results[op.x], self._allocate(op), op.x.width
        parts = (Rows(x.skip(rows=row).region, x.stride * op.run) for row in range(op.run))
        copies = (
            Pointwise(part, y.skip(columns=row * size), self._shape.outputs, size) for row, part in enumerate(parts)
        )
        return [copy.dispatch() for copy in copies]

    def _single(self, op: Op) -> Dispatch:
        x, y, rows = self.results[op.inputs[0]], self._allocate(op), self._row_count(op)
        plain = Pointwise(x, y, rows, op.width)
        match op:
            case ops.Gate():
                return plain._replace(x=self.results[op.x], gate=x, activation=op.activation).dispatch()
            case ops.Activate():
                return plain._replace(activation=op.activation).dispatch()
            case ops.Affine():
                return self._with_affine(plain, op).dispatch()
            case ops.Add():
                return plain._replace(residual=self.results[op.y]).dispatch()
            case ops.Clamp():
                return plain._replace(low=op.low, high=op.high).dispatch()
            case ops.Softcap():
                return plain._replace(cap=op.cap).dispatch()
            case ops.Slice():
                return plain._replace(x=x.skip(columns=op.start)).dispatch()
            case ops.OutputRows():
                return plain._replace(tokens=self._tokens, pooling=op.pooling or "last").dispatch()
        raise NotImplementedError(type(op))

    def _with_affine(self, work: Pointwise, op: ops.Affine | None) -> Pointwise:
        return work._replace(scale=op.scale, bias=self._constants.vector(op.bias)) if op else work

    def _mixture(self, task: Mixture) -> Dispatch:
        op, route = task.outputs[0], self.results[task.route].region
        x, residual = self.results[task.x], self.results[task.residual] if task.residual else None
        work = Pointwise(x, self._allocate(op), self._row_count(op), op.width, route=route, used=task.route.used)
        return self._with_affine(work._replace(residual=residual), task.affine).dispatch()

    def _heads(self, task: Heads) -> Dispatch:
        op, x, runs = task.outputs[0], self.results[task.x], task.x.width // task.size
        caches = None if task.cache_side is None else self._addresses(op, task.cache_side)
        y, y_stride = (None, 0) if caches else self._allocate(op)
        bias, scale = None, 1.0
        if task.affine:
            bias, scale = self._constants.vector(task.affine.bias), float(task.affine.scale)
        gain, epsilon = self._norm(task.norm)
        added, added_stride = self.results[task.residual] if task.residual else (None, 0)
        angles, pairs, neox = None, 0, False
        if task.rope:
            rotation = task.rope.rotation
            angles, pairs, neox = self._setup.inputs[rotation], len(rotation.frequencies), rotation.neox
        rounded = isinstance(op, ops.KVCache) and op.type == "q8_0"
        threads = 32 if task.size <= 64 else 128 if task.size <= 256 else min(512, self._info.most_threads)
        shape = (task.size, runs, pairs, neox, *((task.norm.centred, task.norm.groups) if task.norm else (False, 1)))
        return Dispatch(
            Kernel("heads", (threads, task.size * rounded, rounded and task.cache_side == 0)),
            (runs, self._row_count(op), 1),
            (x.region, bias, gain, angles, added, self._tokens, caches, y),
            (*shape, x.stride, added_stride, y_stride, *self._cache_places(op), scale, epsilon),
        )

    def _attention(self, op: ops.Attention) -> list[Dispatch]:
        shape, size = self._shape, op.cache.value_size
        heads, past = op.heads, min(op.window or shape.depth, shape.depth)
        cut = self._setup.attention or attention_shape(self._info, op, shape.tokens, shape.spans, past)
        part_bytes = 4 * shape.tokens * heads * (size + 2)
        cut = cut._replace(parts=(parts := max(1, min(cut.parts, self._info.buffer_bytes // part_bytes))))
        x, y = self.results[op.queries], self._allocate(op)
        partials = self._scratch(parts * part_bytes) if parts > 1 else None
        caches = self._addresses(op.cache), self._addresses(op.cache, 1)
        latent, latent_stride = self.results[op.latent_queries] if isinstance(op, ops.LatentAttention) else (None, 0)
        regions = (x.region, self._constants.vector(op.sinks), latent, self._tokens, *caches, partials, y.region)
        reach = (op.window or 2**31) - 1
        numbers = (
            *(shape.tokens, heads, op.cache.heads, parts, reach, op.causal * (1 + op.always_causal)),
            *(x.stride, latent_stride, y.stride, *self._cache_places(op.cache), float(op.scale), float(op.softcap)),
        )
        work = 2 * cut.heads * cut.tokens * size * (past if op.causal else min(2 * past, shape.depth)) // parts
        attend = Dispatch(cut.kernel, cut.grid(heads, shape.tokens), regions, numbers, work)
        join = Dispatch(Kernel("join_parts", (THREADS, size)), (heads, shape.tokens, 1), regions, numbers)
        return [attend, join] if partials else [attend]

    def _short_conv(self, op: ops.ShortConv) -> Dispatch:
        x, y, shape, columns = self.results[op.x], self._allocate(op), self._shape, 32
        return Dispatch(
            Kernel("short_conv", (min(256, self._info.most_threads), columns)),
            (ceil_div(op.width, columns), shape.spans, 1),
            (x.region, *map(self._constants.vector, (op.taps, op.bias)), self._tokens, self._addresses(op), y.region),
            (shape.tokens, shape.spans, op.width, len(op.taps), x.stride, y.stride, ACTIVATIONS.index(op.activation)),
        )

    def _recurrence(self, op: ops.Recurrence) -> Dispatch:
        (heads, key_size, value_size), threads = op.memory_shape, 32
        batch = min(8, self._info.shared_bytes // (8 * padded(key_size) + 4 * threads + 8))
        if batch < 1:
            raise BackendError(f"recurrent heads of {key_size} are too large for {self._info.name}; use --backend cpu")
        regions, strides = zip(*(self.results[source] for source in op.inputs), strict=True)
        y, shader, vectors = self._allocate(op), "delta_net", [op.decay_rate]
        if isinstance(op, ops.StateSpace):
            shader, vectors = "state_space", [op.decay_rate, op.skip]
        return Dispatch(
            Kernel(shader, (threads, key_size, batch)),
            (heads * ceil_div(value_size, threads), self._shape.spans, 1),
            (*regions, *map(self._constants.vector, vectors), self._tokens, self._addresses(op), y.region),
            (self._shape.tokens, self._shape.spans, op.key_heads, op.key_run, value_size, *strides, y.stride),
            group_work=3 * threads * key_size * self._shape.tokens,
        )
