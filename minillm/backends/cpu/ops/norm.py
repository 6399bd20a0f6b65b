"""Norm: RMS normalisation of a row, or of each head."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Variable, loop, strips
from minillm.backends.cpu.codegen.vector import F32, Float, Int, constant
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def norm(
    isa: Isa, *, out: FloatPointer, x: FloatPointer, gain: FloatPointer, width: Int, size: Int, epsilon: Float
) -> None:
    wide = 32  # on every instruction set, since it fixes the order of the sum
    for first in loop(width, size):
        squares = {lanes: Variable(constant(0, F32, lanes)) for lanes in (wide, 1)}
        for at in strips(size, wide):
            value = x[at.after(first)]
            squares[at.lanes].set(isa.fma(value, value, squares[at.lanes].get()))
        mean = (squares[wide].get().fold() + squares[1].get()) / size.to(F32)
        inverse = 1 / maths.sqrt(mean + epsilon)
        for at in strips(size, isa.lanes):
            out[at.after(first)] = x[at.after(first)] * inverse * gain[at]


def lower(plan: Plan, op: ops.Norm, x: Buffer) -> Buffer:
    return plan.by_row(op, norm, x=x, gain=as_floats(op.gain), size=len(op.gain), epsilon=op.epsilon)


def probe(op: ops.Norm, samples: Samples) -> ops.Op:
    return ops.Norm(samples.rows(), samples.floats(70), 0.1)
