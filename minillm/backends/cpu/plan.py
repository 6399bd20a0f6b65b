"""From a program's operations to work for kernels."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from minillm import program as ops
from minillm.backends.cpu import records
from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import Kernel, attention, convert, recurrent, rows
from minillm.backends.cpu.kernels.layout import layout_of
from minillm.backends.cpu.matmuls import Matmuls
from minillm.backends.cpu.records import FLOAT, HALF, LINE, PAGE
from minillm.backends.cpu.schedule import Buffer, Operand, Work
from minillm.backends.cpu.step import Step
from minillm.program import Op, Program, Rotation
from minillm.quant.formats import FLOAT_TYPES
from minillm.rounding import ceil_div, round_up


class Plan:
    """The work of one step, and the layout of what a sequence keeps between steps."""

    def __init__(self, program: Program, isa: Isa, step: Step, matmuls: Matmuls) -> None:
        self._program, self._isa, self._step, self._matmuls = program, isa, step, matmuls
        self.work: list[Work] = []
        self.page_bytes = 0  # a page holds PAGE positions of every layer's keys and values, and their RoPE tables
        self.rope_tables: dict[Rotation, int] = {}  # offsets in a page
        self.memory_bytes = 0  # a sequence's recurrent memory
        self.slices: list[Buffer] = []  # the partial sums of the last matmul whose k was split
        self.results: dict[Op, Buffer] = {}
        self._caches: dict[Op, dict[str, int]] = {}
        self._quantised: dict[tuple[Op, str], Buffer] = {}
        # What no cache or memory depends on serves only the wanted rows. That is over half of a small Gemma 4.
        self._remembered: set[Op] = set()
        for op in reversed(program.ops):
            if op in self._remembered or isinstance(op, ops.Remember | ops.ShortConv | ops.DeltaNet):
                self._remembered.update([op, *op.inputs])
        for op in program.ops:
            self.results[op] = self._lower(op, *(self.results[source] for source in op.inputs))

    def _lower(self, op: Op, *inputs: Buffer) -> Buffer:
        step = self._step
        if isinstance(op, ops.Embed):
            table = op.table.in_fast_type()
            row = Operand(table.data, table.data.shape[1], step.tokens)
            return self._rows(op, convert.dequantise, table.type.name, row=row)
        x = inputs[0]
        match op:
            case ops.Matmul():
                return self._matmul(op, x)
            case ops.Norm():
                return self._rows(
                    op, rows.norm, x=x, gain=_floats(op.gain), size=len(op.gain), epsilon=float(op.epsilon)
                )
            case ops.Affine() if op.bias is not None:
                return self._rows(op, rows.add, x=x, y=_floats(op.bias), factor=float(op.scale))
            case ops.Affine():
                return self._rows(op, rows.scale, x=x, factor=float(op.scale))
            case ops.Add():
                return self._rows(op, rows.add, x=x, y=inputs[1], factor=1.0)
            case ops.Gate():
                return self._rows(op, rows.gate, op.activation, gates=x, x=inputs[1])
            case ops.Softcap():
                return self._rows(op, rows.softcap, x=x, cap=float(op.cap))
            case ops.Slice():
                return self._rows(op, rows.scale, x=Operand(x, x.stride, offset=op.start * FLOAT), factor=1.0)
            case ops.Wanted():
                return self._rows(op, rows.scale, x=Operand(x, x.stride, step.wanted_rows), factor=1.0)
            case ops.Rope():
                return self._rope(op, x)
            case ops.Remember():
                return self._remember(op, *inputs)
            case ops.Attention():
                return self._attention(op, *inputs)
            case ops.ShortConv():
                past, parts = len(op.taps) - 1, ceil_div(op.width, recurrent.CONV_PART)
                arguments: dict[str, Any] = {"x": x, "taps": _floats(op.taps), "past": past}
                arguments["history"] = self._memory(past * op.width)
                return self._rows(op, recurrent.short_conv, op.activation, parts=parts, **arguments)
            case ops.DeltaNet():
                heads, key_size, value_size = op.memory_shape
                arguments = dict(zip(("queries", "keys", "values", "decays", "strengths"), inputs, strict=True))
                arguments |= {"key_heads": op.key_heads, "key_size": key_size, "value_size": value_size}
                arguments |= {"decay_rates": _floats(op.decay_rate), "memories": self._memory(op.width * key_size)}
                return self._rows(op, recurrent.delta_net, parts=heads, **arguments)
        raise NotImplementedError(type(op))

    def _buffer(self, op: Op) -> Buffer:
        # The extra line keeps rows of a power-of-two width out of one cache set.
        return Buffer(round_up(op.width, self._isa.row_multiple) * FLOAT + LINE)

    def _extent(self, op: Op) -> np.ndarray:
        if op in self._program.narrowed:
            return self._step.narrowed_rows
        return self._step.all_rows if op in self._remembered else self._step.late_rows

    def _rows(self, op: Op, function: Callable[..., None], *settings: Any, parts: int = 0, **arguments: Any) -> Buffer:
        """Call a kernel for each row; with `parts`, for each part of each sequence's rows in order."""
        kind, extent = (records.SEQUENCES, self._step.spans) if parts else (records.ROWS, self._extent(op))
        out = arguments.setdefault("out", self._buffer(op))
        arguments["width"] = op.width
        label = "embed" if function is convert.dequantise else function.__name__
        self.work.append(Work(kind, label, extent, out, arguments, Kernel(function, settings), parts or 1))
        return out

    def _matmul(self, op: ops.Matmul, x: Buffer) -> Buffer:
        matrix = self._matmuls.matrices[op.weights]
        layout = layout_of(self._isa, matrix.type)
        if matrix.type not in FLOAT_TYPES:
            if (op.x, matrix.type) not in self._quantised:
                out = Buffer(round_up(matrix.blocks * layout.input_block_bytes, LINE))
                self._rows(op.x, convert.quantise, matrix.type, out=out, x=x)
                self._quantised[op.x, matrix.type] = out
            x = self._quantised[op.x, matrix.type]

        count = self._matmuls.slice_count(matrix)
        slices = [self._buffer(op) for _ in range(count)]
        edges = [matrix.blocks * index // count for index in range(count + 1)]
        for out, (first, stop) in zip(slices, pairwise(edges), strict=True):
            fields = matrix.product(layout, out, x, first, stop) | {"choices": self._matmuls.choices(matrix)}
            self.work.append(Work(records.MATMUL, f"matmul {matrix.type}", self._extent(op), out, fields))
        total = slices[0]
        for partial in slices[1:]:
            total, self.slices = self._rows(op, rows.add, x=total, y=partial, factor=1.0), slices
        return total

    def _in_page(self, size: int) -> int:
        offset = self.page_bytes
        self.page_bytes += round_up(size, LINE)
        return offset

    def _memory(self, floats: int) -> Operand:
        offset = self.memory_bytes
        self.memory_bytes += round_up(floats * FLOAT, LINE)
        return Operand(offset, 1, self._step.memories)

    def _rope(self, op: ops.Rope, x: Buffer) -> Buffer:
        pairs = len(op.rotation.frequencies)
        if op.rotation not in self.rope_tables:
            self.rope_tables[op.rotation] = self._in_page(PAGE * 2 * pairs * FLOAT)
        table, slot = Operand(self.rope_tables[op.rotation], 1, self._step.pages), Operand(0, 1, self._step.slots)
        return self._rows(
            op, rows.rope, op.rotation.neox, x=x, table=table, slot=slot, head_size=op.head_size, pairs=pairs
        )

    def _remember(self, op: ops.Remember, keys: Buffer, values: Buffer) -> Buffer:
        # A head's values follow its keys, so that attention reads one stream.
        padded_size = round_up(op.head_size, self._isa.row_multiple)
        key_bytes = PAGE * op.head_size * HALF
        shape = {"head_size": op.head_size, "head_stride": key_bytes + PAGE * padded_size * HALF}
        keys_at = self._in_page(op.heads * shape["head_stride"])
        self._caches[op] = shape | {"keys_at": keys_at, "values_at": keys_at + key_bytes, "padded_size": padded_size}
        key_page, value_page = (Operand(at, 1, self._step.pages) for at in (keys_at, keys_at + key_bytes))
        places = {"key_page": key_page, "value_page": value_page, "slot": Operand(0, 1, self._step.slots)}
        arguments: dict[str, Any] = {"keys": keys, "values": values, "heads": op.heads, **places, **shape}
        return self._rows(op, attention.remember, out=Buffer(0), **arguments)

    def _attention(self, op: ops.Attention, queries: Buffer, remembered: Buffer) -> Buffer:
        out = self._buffer(op)
        fields: dict[str, Any] = {
            "out": out,
            "queries": queries,
            "stride": out.stride,
            "kv_heads": op.cache.heads,
            "group": op.group,
            "window": op.window or 2**31 - 1,
            "scale": float(op.scale),
            "cap": float(op.softcap),
            "softmax": Kernel(attention.softmax, (op.softcap > 0,), direct=True),
            "merge": Kernel(attention.merge, direct=True),
            **self._caches[op.cache],
            **self._matmuls.attention_tiles,
        }
        self._step.make_room_for(op.group, fields["padded_size"], fields["most_queries"])
        runs = self._step.all_runs if op in self._remembered else self._step.late_runs
        self.work.append(Work(records.ATTENTION, "attention", runs, out, fields, after=remembered))
        return out


def _floats(values: np.ndarray) -> np.ndarray:
    return np.require(values, np.float32, ("C", "A"))
