"""OutputRows: the rows that were asked for, moved together; or one row for each text, or each run of patches."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand
from minillm.backends.cpu.codegen.flow import FloatPointer, Variable, loop, strips
from minillm.backends.cpu.codegen.vector import F32, Int, constant
from minillm.backends.cpu.ops.pointwise import scale
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def mean(isa: Isa, *, out: FloatPointer, x: FloatPointer, width: Int, stride: Int, first: Int, last: Int) -> None:
    for at in strips(width, 4 * isa.lanes):
        total = Variable(constant(0, F32, at.lanes))
        for row in loop(last + 1, start=first):
            total.set(total.get() + x[at.after(row * stride)])
        out[at] = total.get() / (last + 1 - first).to(F32)


def join(isa: Isa, *, out: FloatPointer, x: FloatPointer, width: Int, size: Int, stride: Int) -> None:
    for row in loop(width // size):
        for at in strips(size, isa.lanes):
            out[at.after(row * size)] = x[at.after(row * stride)]


def lower(plan: Plan, op: ops.OutputRows, x: Buffer) -> Buffer:
    firsts, lasts = plan.step.first_rows, plan.step.output_sources
    if op.pooling == "joined":
        return plan.by_row(op, join, x=Operand(x, x.stride, firsts), size=op.x.width, stride=x.stride // F32.size)
    if op.pooling == "mean":
        first, last = Operand(0, 1, firsts), Operand(0, 1, lasts)
        return plan.by_row(op, mean, x=Operand(x), stride=x.stride // F32.size, first=first, last=last)
    return plan.by_row(op, scale, x=Operand(x, x.stride, firsts if op.pooling == "first" else lasts), factor=1)


def probe(op: ops.OutputRows, samples: Samples) -> ops.Op:
    return ops.OutputRows(ops.Affine(samples.rows(), 0.7), op.pooling, run=5 * (op.run > 0))
