"""Input: rows that come with the step, copied to where other kernels expect them."""

from minillm import program as ops
from minillm.backends.cpu.ops.pointwise import scale
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def lower(plan: Plan, op: ops.Input) -> Buffer:
    return plan.by_row(op, scale, x=plan.input_rows(op.name, op.width), factor=1)


def probe(op: ops.Input, samples: Samples) -> ops.Op:
    return ops.Affine(ops.Input("rows", 140), 0.7)
