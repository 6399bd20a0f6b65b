"""Rope: each pair of a head's columns, turned by its position's angle."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, loop, strips
from minillm.backends.cpu.codegen.vector import Int
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def rope(
    isa: Isa,
    neox: bool,
    *,
    out: FloatPointer,
    x: FloatPointer,
    cosines: FloatPointer,
    width: Int,
    head_size: Int,
    pairs: Int,
) -> None:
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


def lower(plan: Plan, op: ops.Rope, x: Buffer) -> Buffer:
    pairs = len(op.rotation.frequencies)
    cosines = plan.input_rows(op.rotation, 2 * pairs)
    return plan.by_row(op, rope, op.rotation.neox, x=x, cosines=cosines, head_size=op.head_size, pairs=pairs)


def probe(op: ops.Rope, samples: Samples) -> ops.Op:
    return ops.Rope(samples.rows(), 70, ops.Rotation(tuple(samples.rng.random(19)), op.rotation.neox))
