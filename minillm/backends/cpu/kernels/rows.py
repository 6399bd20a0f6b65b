"""Operations on one token's row."""

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import maths
from minillm.backends.cpu.vector import F32, Float, Floats, Int, Strip, Variable, constant, float_function, loop, strips


def scale(isa: Isa, *, out: Floats, x: Floats, width: Int, factor: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = x[at] * factor


def add(isa: Isa, *, out: Floats, x: Floats, y: Floats, width: Int, factor: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = isa.fma(x[at], factor, y[at])


def gate(isa: Isa, activation: str, *, out: Floats, gates: Floats, x: Floats, width: Int) -> None:
    for at in strips(width, isa.lanes):
        out[at] = maths.activate(isa, activation, gates[at]) * x[at]


def softcap(isa: Isa, *, out: Floats, x: Floats, width: Int, cap: Float) -> None:
    for at in strips(width, isa.lanes):
        out[at] = maths.tanh(isa, x[at] * (1 / cap)) * cap


def exp(isa: Isa, *, out: Floats, x: Floats, width: Int) -> None:
    """No model calls this directly. It lets `selftest` measure the exp inside the other kernels."""
    for at in strips(width, isa.lanes):
        out[at] = maths.exp(isa, x[at])


def norm(isa: Isa, *, out: Floats, x: Floats, gain: Floats, width: Int, size: Int, epsilon: Float) -> None:
    wide = 4 * isa.lanes  # four sums at once hide the latency of each
    for first in loop(width, size):
        squares = {lanes: Variable(constant(0, F32, lanes)) for lanes in (wide, 1)}
        for at in strips(size, wide):
            value = x[at.after(first)]
            squares[at.lanes].set(isa.fma(value, value, squares[at.lanes].get()))
        mean = (squares[wide].get().fold() + squares[1].get()) / size.to(F32)
        inverse = 1 / float_function("sqrt", mean + epsilon)
        for at in strips(size, isa.lanes):
            out[at.after(first)] = x[at.after(first)] * inverse * gain[at]


def rope(
    isa: Isa, neox: bool, *, out: Floats, x: Floats, table: Floats, slot: Int, width: Int, head_size: Int, pairs: Int
) -> None:
    """`table` has a row of cosines and sines for each slot of the token's page."""
    cosines = table.after(slot * pairs * 2)
    sines = cosines.after(pairs)
    for head in loop(width, head_size):
        source, target = x.after(head), out.after(head)
        for at in strips(pairs, isa.lanes):
            if neox:
                left, right = source[at], source[at.after(pairs)]
            else:
                both = Strip(at.start * 2, at.lanes * 2)
                left, right = (source[both].pick(range(side, both.lanes, 2)) for side in (0, 1))
            left, right = left * cosines[at] - right * sines[at], left * sines[at] + right * cosines[at]
            if neox:
                target[at], target[at.after(pairs)] = left, right
            else:
                target[both] = left.interleave(right)
        for at in strips(head_size - pairs * 2, isa.lanes):
            target[at.after(pairs * 2)] = source[at.after(pairs * 2)]
