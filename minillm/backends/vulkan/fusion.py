"""Groups a program's operations into tasks that one kernel can do.

A token's time goes mostly on barriers and on the first wait for memory after each, so fewer levels is what counts.
"""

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


Task = Product | Heads | Single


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
            case ops.Gate():
                gate, x = (self._private(source, ops.Matmul) for source in op.inputs)
                if gate and x and gate.x is x.x and gate.weights.type == x.weights.type:
                    return [replace(self._product([gate, x], op), gate=op)]
            case ops.Add():
                for source, residual in ((op.y, op.x), (op.x, op.y)):
                    if matmul := self._private(source, ops.Matmul):
                        return [replace(self._product([matmul], op), residual=residual)]
                    if norm := self._private(source, ops.Norm):
                        return [replace(self._heads(norm, len(norm.gain), op), residual=residual)]
            case ops.Norm():
                return [self._heads(op, len(op.gain), op)]
            case ops.Rope():
                return [self._heads(op, op.head_size, op)]
            case ops.KVCache():
                return [replace(self._heads(x, op.head_size, op), cache_side=side) for side, x in enumerate(op.inputs)]
        return [Single(op)]

    def _product(self, matmuls: list[ops.Matmul], output: Op) -> Product:
        self._absorbed.update(matmuls)
        x = matmuls[0].x
        whole_row = isinstance(x, ops.Norm) and len(x.gain) == x.width
        if isinstance(x, ops.Norm) and whole_row and all(isinstance(op, ops.Matmul) for op in self._readers[x]):
            self._absorbed.add(x)
            return Product(x=x.x, norm=x, matmuls=matmuls, outputs=[output])
        return Product(x=x, matmuls=matmuls, outputs=[output])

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
            run = op.head_size if isinstance(op, ops.Rope) else len(op.gain) if isinstance(op, ops.Norm) else size
            if run != size:
                return None
            self._absorbed.add(op)
            task.x = op.inputs[0]
            return op

        task.rope, task.norm, task.affine = absorb(ops.Rope), absorb(ops.Norm), absorb(ops.Affine)
        return task
