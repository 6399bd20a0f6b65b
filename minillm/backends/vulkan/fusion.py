"""Groups a program's operations into tasks that one kernel can do.

A token's time goes mostly on barriers and on the first wait for memory after each, so fewer levels is what counts.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TypeVar

from minillm import program as ops
from minillm.program import Op, Program

T = TypeVar("T", bound=Op)


@dataclass(eq=False, kw_only=True)
class _Chain:
    x: Op
    outputs: list[Op]
    norm: ops.Norm | None = None
    residual: Op | None = None

    @property
    def inputs(self) -> list[Op]:
        return [self.x, self.residual] if self.residual else [self.x]


@dataclass(eq=False, kw_only=True)
class Product(_Chain):
    """Matmuls of one input, after its norm: several side by side, or one with a residual, or a gated pair."""

    matmuls: list[ops.Matmul]
    gate: ops.Gate | None = None


@dataclass(eq=False, kw_only=True)
class ExpertProduct(_Chain):
    """An expert matmul after its norm, or a gated pair of them."""

    matmuls: list[ops.ExpertMatmul]
    gate: ops.Gate | None = None
    limit: float = 0.0  # if there is one, the gate stays below it, and what is gated stays within it and gains 1

    @property
    def inputs(self) -> list[Op]:
        return [self.x, self.matmuls[0].route]


@dataclass(eq=False, kw_only=True)
class Mixture(_Chain):
    """A Combine, and then an affine map and a residual, each optional."""

    route: ops.Route
    affine: ops.Affine | None = None

    @property
    def inputs(self) -> list[Op]:
        return [*super().inputs, self.route]


@dataclass(eq=False, kw_only=True)
class Heads(_Chain):
    """An affine map, a norm and RoPE over runs of `size` columns, each optional; then a residual or a cache store."""

    size: int
    affine: ops.Affine | None = None
    rope: ops.Rope | None = None
    cache_side: int | None = None  # 0 for keys and 1 for values, where the output is a KVCache


@dataclass(eq=False)
class Single:
    op: Op

    @property
    def inputs(self) -> list[Op]:
        return self.op.inputs

    @property
    def outputs(self) -> list[Op]:
        return [self.op]


Task = Product | ExpertProduct | Mixture | Heads | Single


def fuse(program: Program) -> list[list[Task]]:
    """Levels of tasks. A task needs only what earlier levels made."""
    tasks = _Fuser(program).tasks
    order = {op: index for index, op in enumerate(program.ops)}
    ready: dict[Op, int] = defaultdict(int)  # the first level that can read a result
    levels: dict[int, list[Task]] = defaultdict(list)
    for task in sorted(tasks, key=lambda task: min(order[op] for op in task.outputs)):
        level = max((ready[op] for op in task.inputs), default=0)
        levels[level].append(task)
        for op in task.outputs:
            ready[op] = max(ready[op], level + 1)
    return [levels[level] for level in sorted(levels)]


class _Fuser:
    """Walks back from the output. Each task absorbs the operations before it that nothing else reads."""

    def __init__(self, program: Program) -> None:
        self._readers = program.readers
        self._absorbed: set[Op] = set()
        self._stacks: dict[tuple[Op, str], Product] = {}
        self.tasks: list[Task] = []
        for op in reversed(program.ops):
            if op not in self._absorbed:
                self.tasks += self._tasks_ending_in(op)

    def _private(self, op: Op, kind: type[T]) -> T | None:
        return op if isinstance(op, kind) and len(self._readers[op]) == 1 else None

    def _tasks_ending_in(self, op: Op) -> list[Task]:
        match op:
            case ops.Matmul():
                return self._stacked(op)
            case ops.ExpertMatmul():
                return [self._expert_product([op], op)]
            case ops.Combine():
                return [Mixture(x=op.x, route=op.route, outputs=[op])]
            case ops.Gate() if experts := self._gated_experts(op):
                return [experts]
            case ops.Gate():
                gate, x = (self._private(source, ops.Matmul) for source in op.inputs)
                if gate and x and gate.x is x.x and gate.weights.type == x.weights.type:
                    return [replace(self._product([gate, x], op), gate=op)]
            case ops.Add() if mixture := self._mixture(op.x, op.y, op) or self._mixture(op.y, op.x, op):
                return [mixture]
            case ops.Add():
                for source, residual in ((op.y, op.x), (op.x, op.y)):
                    if matmul := self._private(source, ops.Matmul):
                        return [replace(self._product([matmul], op), residual=residual)]
                    if norm := self._private(source, ops.Norm):
                        return [replace(self._heads(norm, norm.size, op), residual=residual)]
            case ops.Norm():
                return [self._heads(op, op.size, op)]
            case ops.Rope():
                return [self._heads(op, op.head_size, op)]
            case ops.KVCache():
                sides = enumerate(op.inputs)
                return [replace(self._heads(x, x.width // op.heads, op), cache_side=side) for side, x in sides]
        return [Single(op)]

    def _input_and_norm(self, x: Op) -> tuple[Op, ops.Norm | None]:
        """An RMS norm of whole rows is left to its readers, if they all multiply whole rows."""

        def multiplies(op: Op) -> bool:
            return isinstance(op, ops.Matmul) or (isinstance(op, ops.ExpertMatmul) and op.experts[0].columns == x.width)

        read_whole = all(map(multiplies, self._readers[x]))
        if isinstance(x, ops.Norm) and not x.centred and x.size == x.width and read_whole:
            self._absorbed.add(x)
            return x.x, x
        return x, None

    def _product(self, matmuls: list[ops.Matmul], output: Op) -> Product:
        self._absorbed.update(matmuls)
        x, norm = self._input_and_norm(matmuls[0].x)
        return Product(x=x, norm=norm, matmuls=matmuls, outputs=[output])

    def _expert_product(self, matmuls: list[ops.ExpertMatmul], output: Op) -> ExpertProduct:
        self._absorbed.update(matmuls)
        x, norm = self._input_and_norm(matmuls[0].x)
        return ExpertProduct(x=x, norm=norm, matmuls=matmuls, outputs=[output])

    def _gated_experts(self, op: ops.Gate) -> ExpertProduct | None:
        sources, limit, between = op.inputs, 0.0, set[Op]()
        capped, raised = self._private(op.gate, ops.Clamp), self._private(op.x, ops.Affine)
        if capped and raised and (bounded := self._private(raised.x, ops.Clamp)):
            limit, adds_one = capped.high, raised.scale == 1 and raised.bias is not None and (raised.bias == 1).all()
            if adds_one and limit > 0 and (capped.low, bounded.low, bounded.high) == (-math.inf, -limit, limit):
                sources, between = [capped.x, bounded.x], {capped, raised, bounded}
        gate, x = (self._private(source, ops.ExpertMatmul) for source in sources)
        if not (gate and x and gate.inputs == x.inputs):
            return None
        if len({(each.experts[0].type, each.experts[0].columns) for each in (gate, x)}) > 1:
            return None
        self._absorbed |= between
        return replace(self._expert_product([gate, x], op), gate=op, limit=float(limit))

    def _mixture(self, source: Op, residual: Op, output: Op) -> Mixture | None:
        affine = self._private(source, ops.Affine)
        if not (combine := self._private(affine.x if affine else source, ops.Combine)):
            return None
        self._absorbed |= {source, combine}
        return Mixture(x=combine.x, route=combine.route, affine=affine, residual=residual, outputs=[output])

    def _stacked(self, op: ops.Matmul) -> list[Task]:
        if op.width % 4:  # the rows below it would not start on a quad
            return [self._product([op], op)]
        key = (op.x, op.weights.type.name)
        if key not in self._stacks:
            self._stacks[key] = self._product([op], op)
            return [self._stacks[key]]
        self._stacks[key].matmuls.insert(0, op)
        self._stacks[key].outputs.insert(0, op)
        return []

    def _heads(self, x: Op, size: int, output: Op) -> Heads:
        task = Heads(x=x, size=size, outputs=[output])

        def absorb(kind: type[T]) -> T | None:
            op = task.x
            if not isinstance(op, kind) or (op is not output and not self._private(op, kind)):
                return None
            run = op.head_size if isinstance(op, ops.Rope) else op.size if isinstance(op, ops.Norm) else size
            if run != size:
                return None
            self._absorbed.add(op)
            task.x = op.inputs[0]
            return op

        task.rope, task.norm, task.affine = absorb(ops.Rope), absorb(ops.Norm), absorb(ops.Affine)
        return task
