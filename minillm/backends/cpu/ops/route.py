"""Route and Combine: choosing a token's experts, and adding up what they give."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, Variable, loop, strips, when
from minillm.backends.cpu.codegen.vector import F32, I32, I64, Int, Vector, constant, maximum, minimum, select
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples
from minillm.backends.reference import LEAST_SHARES
from minillm.rounding import round_up

_LANES = 8  # on every instruction set, since they fix the order of the softmax's sum
_TAKEN, _ABSENT = -(2**31), 1 - 2**31  # keys below every expert's


def _key(score: Vector) -> Vector:
    """An integer in the order of the scores. Integers have no NaN, so every pass below finds an expert."""
    bits = select(score >= -3e38, score + 0.0, -3e38).view(I32)
    return select(bits < 0, -(bits & 0x7FFFFFFF), bits)


def route(
    isa: Isa,
    gating: str,
    normalised: bool,
    grouped: bool,
    *,
    out: FloatPointer,
    logits: FloatPointer,
    bias: FloatPointer,
    count: Int,
    used: Int,
    groups: Int,
    groups_used: Int,
) -> None:
    """The row has room after its result for every expert's share and key, and every group's key."""
    padded = round_up(count, _LANES)
    shares, keys = out.after(2 * used), out.after(2 * used + padded)

    def numbers(first: Int) -> Vector:
        return constant(range(_LANES), I32) + first.to(I32)

    def real(first: Int, x: Vector, otherwise: float) -> Vector:
        return select(numbers(first) < count.to(I32), x, otherwise)

    peaks, sums = Variable(constant(-3e38, F32, _LANES)), Variable(constant(0, F32, _LANES))
    for first in loop(padded, _LANES):
        peaks.set(maximum(peaks.get(), real(first, logits[Strip(first, _LANES)], -3e38)))
    peak = peaks.get().fold(maximum)
    for first in loop(padded, _LANES):
        at = Strip(first, _LANES)
        shares[at] = maths.exp(isa, logits[at] - peak) if gating == "softmax" else maths.sigmoid(isa, logits[at])
        sums.set(sums.get() + real(first, shares[at], 0))
    for first in loop(padded, _LANES):
        at = Strip(first, _LANES)
        if gating == "softmax":
            shares[at] /= sums.get().fold()
        keys[at] = real(first, _key(shares[at] + bias[at]), _ABSENT).view(F32)

    if grouped:
        size, group_keys = count // groups, keys.after(padded)
        for group in loop(groups):
            best, second = (Variable(constant(-1e38, F32)) for _ in range(2))
            for expert in loop((group + 1) * size, start=group * size):
                score = shares[expert] + bias[expert]
                second.set(maximum(second.get(), minimum(best.get(), score)))
                best.set(maximum(best.get(), score))
            group_keys[group] = _key(best.get() if gating == "softmax" else best.get() + second.get()).view(F32)
        for group in loop(groups):
            key, rank = group_keys[group].view(I32), Variable(constant(0, I64))
            for other in loop(groups):  # ties go to the lower
                rank.set(rank.get() + (group_keys[other].view(I32) > key - (other < group).to(I32)).to(I64))
            for expert in loop(select(rank.get() >= groups_used, (group + 1) * size, 0), start=group * size):
                keys[expert] = constant(_ABSENT, I32).view(F32)

    for _ in loop(used):
        best, winner = Variable(constant(_ABSENT, I32, _LANES)), Variable(constant(0, I32, _LANES))
        for first in loop(padded, _LANES):
            here = keys[Strip(first, _LANES)].view(I32)
            winner.set(select(here > best.get(), numbers(first), winner.get()))
            best.set(maximum(best.get(), here))
        lowest = select(best.get() >= best.get().fold(maximum), winner.get(), ops.MAX_EXPERTS).fold(minimum)
        keys[lowest.to(I64)] = constant(_TAKEN, I32).view(F32)

    slot, total = Variable(constant(0, I64)), Variable(constant(0, F32))
    for expert in loop(count):
        with when(keys[expert].view(I32) <= _TAKEN):
            out[slot.get()], out[used + slot.get()] = expert.to(F32), shares[expert]
            slot.set(slot.get() + 1)
            total.set(total.get() + shares[expert])
    for each in loop(used) if normalised else ():
        out[used + each] /= maximum(total.get(), LEAST_SHARES)


def combine(isa: Isa, *, out: FloatPointer, x: FloatPointer, route: FloatPointer, width: Int, used: Int) -> None:
    for at in strips(width, 4 * isa.lanes):
        total = Variable(constant(0, F32, at.lanes))
        for slot in loop(used):
            total.set(isa.fma(x[at.after(slot * width)], route[used + slot], total.get()))
        out[at] = total.get()


def lower(plan: Plan, op: ops.Route | ops.Combine, x: Buffer, chosen: Buffer | None = None) -> Buffer:
    if isinstance(op, ops.Combine):
        return plan.by_row(op, combine, x=x, route=chosen, used=op.route.used)
    padded = round_up(op.experts, _LANES)
    out, bias = Buffer(plan.buffer(op).stride + 3 * padded * F32.size), as_floats([0] * padded)
    bias[: op.experts] = 0 if op.bias is None else op.bias
    settings = op.gating, op.normalised, op.groups > op.groups_used
    sizes = {"count": op.experts, "used": op.used, "groups": op.groups, "groups_used": op.groups_used}
    return plan.by_row(op, route, *settings, out=out, logits=x, bias=bias, **sizes)


def probe(op: ops.Route | ops.Combine, samples: Samples) -> ops.Op:
    if isinstance(op, ops.Combine):
        return ops.Combine(samples.rows(3 * 70), ops.Route(samples.rows(5), 3))
    groups = (7, 2) if op.groups > op.groups_used else ()
    return ops.Route(samples.rows(21), 4, op.gating, 0.1 * samples.floats(21), op.normalised, *groups)
