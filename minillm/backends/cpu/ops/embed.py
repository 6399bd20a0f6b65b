"""Embed: each token's row of a table, dequantised."""

from itertools import chain

import numpy as np

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, loop, strips
from minillm.backends.cpu.codegen.vector import F32, I8, Int, constant
from minillm.backends.cpu.matrices.blocks import Block
from minillm.backends.cpu.matrices.layout import layout_of
from minillm.backends.cpu.matrices.tiles import load_floats
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples
from minillm.quant.random import random_weights

_RUN = 16  # weights at a time: the smallest group, and the smallest vector of bytes


def embed(isa: Isa, type_name: str, *, out: FloatPointer, row: Pointer, width: Int) -> None:
    """One row, as the file has it. The products are taken in the gguf package's order, so the bits are the same."""
    layout = layout_of(isa, type_name)
    if layout.block_size == 1:
        for at in strips(width, isa.lanes):
            out[at] = load_floats(isa, type_name, row + at.start * layout.block_bytes, at.lanes)
        return
    form, size = layout.form, layout.form.group_size
    codes = Pointer.to_stack(layout.block_size)
    factors = FloatPointer(Pointer.to_stack(2 * layout.groups * F32.size).value)
    for index in loop(width // layout.block_size):
        block = Block(layout.filed, row + index * layout.block_bytes, lanes=1)
        block.write_codes(codes)
        for place, factor in enumerate(chain(block.scales(), block.mins())):
            factors[place] = factor
        for group in loop(layout.groups):
            for first in range(0, size, _RUN):
                values = (codes + group * size + first).load(I8, _RUN) - form.codes.zero
                if form.table:
                    whole = values.pick([*range(_RUN)] * (isa.vector_bytes // _RUN))
                    values = isa.look_up(constant(form.table, I8), whole).pick(range(_RUN))
                weights = values.to(F32) * (factors[group] if form.scales else block.d(group))
                if layout.has_mins:
                    weights += factors[layout.groups + group] if form.mins else block.dmin()
                out[Strip(index * layout.block_size + group * size + first, _RUN)] = weights


def lower(plan: Plan, op: ops.Embed) -> Buffer:
    table = op.table
    by_row = plan.input_indices(op.by)
    row = Operand(table.data, table.data.shape[1], by_row)
    # A table of tokens may be too large to copy, and its file may be overwritten.
    if op.by == "token" and (file := table.mapping):
        row = Operand(np.zeros((plan.step.batch, row.stride), np.uint8), row.stride)
        start, out = file.offset_of(table.data), row.base
        plan.step.readers.append(lambda count: file.read_rows(start, by_row[:count].tolist(), out))
    return plan.by_row(op, embed, table.type.name, row=row)


def probe(op: ops.Embed, samples: Samples) -> ops.Op:
    return ops.Embed(random_weights(op.table.type.name, samples.TOKENS, 512, samples.rng))
