"""Embed: each token's row of a table, dequantised."""

from functools import partial

import numpy as np

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, loop, strips
from minillm.backends.cpu.codegen.vector import F32, I8, I32, Int, constant
from minillm.backends.cpu.matrices.layout import QUAD, Block, layout_of
from minillm.backends.cpu.matrices.tiles import load_floats
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples
from minillm.quant.random import random_weights


def embed(isa: Isa, type_name: str, *, out: FloatPointer, row: Pointer, width: Int) -> None:
    """One row, as the file has it. The products are taken in the gguf package's order, so the bits are the same."""
    layout = layout_of(isa, type_name)
    if layout.block_size == 1:
        for at in strips(width, isa.lanes):
            out[at] = load_floats(isa, type_name, row + at.start * layout.block_bytes, at.lanes)
        return
    form = layout.form
    for index in loop(width // layout.block_size):
        block = Block(layout, row + index * layout.block_bytes, lanes=1)
        for group in range(layout.groups):
            scale, offset = block.half(form.d_at), block.half(form.dmin_at) if form.dmin_at else None
            if form.scales:
                scale *= block.values(form.scales, group // QUAD).pick([group % QUAD]).to(I32).to(F32)
            if form.mins and offset is not None:
                offset *= block.values(form.mins, group // QUAD).pick([group % QUAD]).to(I32).to(F32)
            for first in range(group * form.group_size, (group + 1) * form.group_size, QUAD):
                codes = block.values(form.codes, first // QUAD)
                if form.table:
                    whole = codes.pick([*range(QUAD)] * isa.lanes)
                    codes = isa.look_up(constant(form.table, I8), whole).pick(range(QUAD))
                weights = codes.to(I32).to(F32) * scale
                at = Strip(index * layout.block_size + first, QUAD)
                out[at] = weights if offset is None else weights + offset * form.min_sign


def lower(plan: Plan, op: ops.Embed) -> Buffer:
    table = op.table.in_fast_type()
    by_row = {"token": plan.step.tokens, "position": plan.step.positions, "segment": plan.step.segments}[op.by]
    row = Operand(table.data, table.data.shape[1], by_row)
    if op.by == "token" and (
        file := table.mapping
    ):  # a table may be too large to copy, and its file may be overwritten
        row = Operand(np.zeros((plan.step.batch, row.stride), np.uint8), row.stride)
        plan.step.token_readers.append(partial(file.read_rows, file.offset_of(table.data), out=row.base))
    return plan.by_row(op, embed, table.type.name, row=row)


def probe(op: ops.Embed, samples: Samples) -> ops.Op:
    return ops.Embed(random_weights(op.table.fast_type.name, samples.TOKENS, 512, samples.rng))
