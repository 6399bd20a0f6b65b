"""What an operation's module builds on: buffers, work, the weights, and room in what a sequence keeps."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minillm.backends.cpu.codegen import Kernel, Operand, declaration
from minillm.backends.cpu.codegen.vector import F32
from minillm.backends.cpu.matrices.choice import TileChooser
from minillm.backends.cpu.matrices.store import WeightStore
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.step import Step
from minillm.backends.cpu.work import Buffer, Work, row_work
from minillm.program import Op, Program, Rotation
from minillm.rounding import round_up


class Plan:
    """The work of one step, and the layout of what a sequence keeps between steps."""

    def __init__(self, program: Program, step: Step, weights: WeightStore, choose: TileChooser) -> None:
        self.program, self.isa, self.step, self.weights, self.choose = program, weights.isa, step, weights, choose
        self.work: list[Work] = []
        self.results: dict[Op, Buffer] = {}
        self.shared: dict[Any, Any] = {}  # what an operation leaves for later ones, under keys of its own
        self.pools = sorted({0, *program.windows.values()})  # these three make a StateLayout
        self.page_bytes = [0] * len(self.pools)
        self.memory_bytes = 0
        # What no cache or memory depends on serves only the output rows. That is over half of a small Gemma 4.
        self.for_all_rows: set[Op] = set()
        for op in reversed(program.ops):
            if op in self.for_all_rows or op.position_bytes or op.memory_floats or program.pooled:
                self.for_all_rows.update([op, *op.inputs])
        self._for_hidden = {hidden} if (hidden := program.outputs.get("hidden")) else set()
        for op in reversed(program.ops if hidden else ()):
            if op in self._for_hidden:
                self._for_hidden.update(op.inputs)

    def buffer(self, op: Op) -> Buffer:
        # The extra line keeps rows of a power-of-two width out of one cache set.
        return Buffer(round_up(op.width, self.isa.row_multiple) * F32.size + LINE)

    def rows(self, op: Op) -> np.ndarray:
        """The Extent of the rows that an operation computes."""
        if op in self.program.output_only:
            return self.step.hidden_rows if op in self._for_hidden else self.step.output_rows
        return self.step.all_rows if op in self.for_all_rows else self.step.tail_rows

    def by_row(self, op: Op, function: Callable[..., None], *settings: Any, parts: int = 0, **arguments: Any) -> Buffer:
        """Call a kernel for each row; with `parts`, for each part of each sequence's rows in order.

        `out` and `width` are filled in where the kernel takes them.
        """
        out = arguments.get("out", self.buffer(op) if "out" in declaration(function) else Buffer(0))
        usual = {name: value for name, value in (("out", out), ("width", op.width)) if name in declaration(function)}
        extent = self.step.spans if parts else self.rows(op)
        self.work.append(row_work(Kernel(function, settings), extent, out, arguments | usual, parts))
        return out

    def in_place(self, op: Op) -> Buffer:
        """For a kernel that writes each value after its last read of it. A prompt's rows outgrow the L2 cache."""
        out = self.buffer(op)
        spent = (self.results[source] for source in op.inputs if self.program.readers[source] == [op])
        out.over = next((each for each in spent if each.stride == out.stride), None)
        return out

    def input_rows(self, key: str | Rotation, width: int) -> Operand:
        """A row of floats for each token, which comes with the step."""
        rows = self.step.inputs.setdefault(key, np.zeros((self.step.batch, width), np.float32))
        return Operand(rows, rows.strides[0])

    def input_indices(self, name: str) -> np.ndarray:
        """The same, for a whole number."""
        return self.step.inputs.setdefault(name, np.zeros(self.step.batch, np.int64))

    def in_page(self, size: int, pool: int = 0) -> int:
        """The offset of `size` new bytes in every page of a pool."""
        offset = self.page_bytes[pool]
        self.page_bytes[pool] += round_up(size, LINE)
        return offset

    def in_memory(self, op: Op) -> dict[str, Operand]:
        """The operation's recurrent state `before` each row and `after` it, which are one unless a guess follows."""
        offset, self.memory_bytes = self.memory_bytes, self.memory_bytes + round_up(op.memory_floats * F32.size, LINE)
        return {
            "before": Operand(offset, 1, self.step.memories_before),
            "after": Operand(offset, 1, self.step.memories_after),
        }


def as_floats(values: ArrayLike) -> np.ndarray:
    return np.require(values, np.float32, ("C", "A"))
