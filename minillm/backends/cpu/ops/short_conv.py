"""ShortConv. Each call takes one token, for one part of the columns, and tokens come in order."""

import numpy as np

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Variable, loop, strips
from minillm.backends.cpu.codegen.vector import Int, minimum
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples
from minillm.rounding import ceil_div

CONV_PART = 512  # columns


def short_conv(
    isa: Isa,
    activation: str,
    *,
    out: FloatPointer,
    x: FloatPointer,
    taps: FloatPointer,
    bias: FloatPointer,
    before: FloatPointer,
    after: FloatPointer,
    width: Int,
    past: Int,
    part: Int,
) -> None:
    """The memory holds the last `past` rows of x, oldest first."""
    first = part * CONV_PART
    for strip in strips(minimum(width - first, CONV_PART), isa.lanes):
        at = strip.after(first)
        total, newer = Variable(x[at] * taps[at.after(past * width)]), Variable(x[at])
        for age in loop(past):
            older_at = at.after((past - 1 - age) * width)
            older = before[older_at]
            total.set(isa.fma(older, taps[older_at], total.get()))
            after[older_at] = newer.get()
            newer.set(older)
        out[at] = maths.activate(isa, activation, total.get() + bias[at])


def lower(plan: Plan, op: ops.ShortConv, x: Buffer) -> Buffer:
    past, parts = len(op.taps) - 1, ceil_div(op.width, CONV_PART)
    taps, memory = as_floats(op.taps), plan.in_memory(op)
    bias = as_floats(np.full(op.width, -0.0) if op.bias is None else op.bias)  # adding -0 changes no bit
    return plan.by_row(op, short_conv, op.activation, parts=parts, x=x, taps=taps, bias=bias, past=past, **memory)


def probe(op: ops.ShortConv, samples: Samples) -> ops.Op:
    return ops.ShortConv(samples.rows(), samples.floats(4, 140), op.activation, samples.floats(140))
