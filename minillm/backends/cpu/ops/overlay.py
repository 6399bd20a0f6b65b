"""Overlay: a row that came with the step, in place of one that was computed."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand
from minillm.backends.cpu.codegen.flow import FloatPointer, strips, when
from minillm.backends.cpu.codegen.vector import Int
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def overlay(isa: Isa, *, out: FloatPointer, x: FloatPointer, given: FloatPointer, chosen: Int, width: Int) -> None:
    for source, wanted in ((given, chosen > 0), (x, chosen < 1)):
        with when(wanted):
            for at in strips(width, isa.lanes):
                out[at] = source[at]


def lower(plan: Plan, op: ops.Overlay, x: Buffer) -> Buffer:
    given, chosen = plan.input_rows(op.name, op.width), Operand(0, 1, plan.input_indices(op.by))
    return plan.by_row(op, overlay, out=plan.in_place(op), x=x, given=given, chosen=chosen)


def probe(op: ops.Overlay, samples: Samples) -> ops.Op:
    return ops.Overlay(samples.rows(), "rows", by="token")
