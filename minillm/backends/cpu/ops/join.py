"""Join: two rows, copied side by side."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import FloatPointer, strips
from minillm.backends.cpu.codegen.vector import Int
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def join(isa: Isa, *, out: FloatPointer, x: FloatPointer, y: FloatPointer, width: Int, x_width: Int) -> None:
    for at in strips(x_width, isa.lanes):
        out[at] = x[at]
    for at in strips(width - x_width, isa.lanes):
        out[at.after(x_width)] = y[at]


def lower(plan: Plan, op: ops.Join, x: Buffer, y: Buffer) -> Buffer:
    return plan.by_row(op, join, x=x, y=y, x_width=op.x.width)


def probe(op: ops.Join, samples: Samples) -> ops.Op:
    return ops.Join(samples.rows(37), samples.rows())
