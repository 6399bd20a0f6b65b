"""Operations on each value alone: Affine, Add, Activate, Gate, Clamp and Softcap, and the copies Slice and Input."""

from functools import partial

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, strips
from minillm.backends.cpu.codegen.vector import F32, Float, Int, maximum, minimum
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def softcap(isa: Isa, *, out: FloatPointer, x: FloatPointer, width: Int, cap: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = maths.tanh(isa, x[at] * (1 / cap)) * cap


def clamp(isa: Isa, *, out: FloatPointer, x: FloatPointer, width: Int, low: Float, high: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = minimum(maximum(x[at], low), high)


def activate(isa: Isa, activation: str, *, out: FloatPointer, x: FloatPointer, width: Int) -> None:
    for at in strips(width, 2 * isa.lanes):
        out[at] = maths.activate(isa, activation, x[at])


def gate(isa: Isa, activation: str, *, out: FloatPointer, gates: FloatPointer, x: FloatPointer, width: Int) -> None:
    for at in strips(width, 2 * isa.lanes):
        out[at] = maths.activate(isa, activation, gates[at]) * x[at]


def scale(isa: Isa, *, out: FloatPointer, x: FloatPointer, width: Int, factor: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = x[at] * factor


def add(isa: Isa, *, out: FloatPointer, x: FloatPointer, y: FloatPointer, width: Int, factor: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = isa.fma(x[at], factor, y[at])


def lower(plan: Plan, op: ops.Op, *inputs: Buffer) -> Buffer:
    if isinstance(op, ops.Input):
        return plan.by_row(op, scale, x=plan.input_rows(op.name, op.width), factor=1)
    x, y = inputs[0], inputs[-1]
    in_place = partial(plan.by_row, op, out=plan.in_place(op))
    match op:
        case ops.Affine() if op.bias is not None:
            return in_place(add, x=x, y=as_floats(op.bias), factor=op.scale)
        case ops.Affine():
            return in_place(scale, x=x, factor=op.scale)
        case ops.Gate():
            return in_place(gate, op.activation, gates=x, x=y)
        case ops.Activate():
            return in_place(activate, op.activation, x=x)
        case ops.Clamp():
            return in_place(clamp, x=x, low=op.low, high=op.high)
        case ops.Softcap():
            return in_place(softcap, x=x, cap=op.cap)
        case ops.Slice():
            return plan.by_row(op, scale, x=Operand(x, x.stride, offset=op.start * F32.size), factor=1)
    return in_place(add, x=x, y=y, factor=1)


def probe(op: ops.Op, samples: Samples) -> ops.Op:
    if isinstance(op, ops.Gate):
        return ops.Gate(ops.Affine(samples.rows(), 4), samples.rows(), op.activation)
    if isinstance(op, ops.Activate):
        return ops.Activate(ops.Affine(samples.rows(), 2), op.activation)
    if isinstance(op, ops.Clamp):
        return ops.Clamp(samples.rows(), -0.5, 1)
    x = ops.Affine(ops.Affine(samples.rows(), 0.7), 0.3, samples.floats(140))
    return ops.Softcap(x, 0.7) if isinstance(op, ops.Softcap) else x
