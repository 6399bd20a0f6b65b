"""Norm: RMS normalisation of a row, or of each head, about zero or about the mean."""

from collections.abc import Callable

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, Variable, loop, strips
from minillm.backends.cpu.codegen.vector import F32, Float, Int, Vector, constant
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples

_LANES = 32  # on every instruction set, since they fix the order of the sums


def norm(
    isa: Isa,
    centred: bool,
    *,
    out: FloatPointer,
    x: FloatPointer,
    gain: FloatPointer,
    width: Int,
    size: Int,
    gains: Int,
    epsilon: Float,
) -> None:
    def mean(add: Callable[[Strip, Vector], Vector]) -> Vector:
        totals = {lanes: Variable(constant(0, F32, lanes)) for lanes in (_LANES, 1)}
        for at in strips(size, _LANES):
            totals[at.lanes].set(add(at.after(first), totals[at.lanes].get()))
        return (totals[_LANES].get().fold() + totals[1].get()) / size.to(F32)

    def value(at: Strip) -> Vector:
        return x[at] if centre is None else x[at] - centre

    for first in loop(width, size):
        centre = mean(lambda at, total: total + x[at]) if centred else None
        inverse = 1 / maths.sqrt(mean(lambda at, total: isa.fma(each := value(at), each, total)) + epsilon)
        own_gain = gain.after(first % gains)
        for at in strips(size, isa.lanes):
            out[at.after(first)] = value(at.after(first)) * inverse * own_gain[at]


def lower(plan: Plan, op: ops.Norm, x: Buffer) -> Buffer:
    out, gain = plan.in_place(op), as_floats(op.gain)
    return plan.by_row(op, norm, op.centred, out=out, x=x, gain=gain, size=op.size, gains=len(gain), epsilon=op.epsilon)


def probe(op: ops.Norm, samples: Samples) -> ops.Op:
    return ops.Norm(samples.rows(), samples.floats(140), 0.1, op.centred, groups=2)
