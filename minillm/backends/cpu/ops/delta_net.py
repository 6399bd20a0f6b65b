"""DeltaNet. Each call takes one token for one head, and tokens come in order."""

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Variable, loop, strips
from minillm.backends.cpu.codegen.vector import F32, Int, constant
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples


def delta_net(
    isa: Isa,
    *,
    out: FloatPointer,
    queries: FloatPointer,
    keys: FloatPointer,
    values: FloatPointer,
    decays: FloatPointer,
    strengths: FloatPointer,
    decay_rates: FloatPointer,
    before: FloatPointer,
    after: FloatPointer,
    key_heads: Int,
    key_run: Int,
    key_size: Int,
    value_size: Int,
    part: Int,
) -> None:
    """One head. Its memory is stored strip by strip, so that both passes over a strip stay in the L1 cache."""
    query, key = (x.after(part // key_run % key_heads * key_size) for x in (queries, keys))
    kept = maths.exp(isa, decay_rates[part] * maths.softplus(isa, decays[part]))
    strength = maths.sigmoid(isa, strengths[part])
    for strip in strips(value_size, 4 * isa.lanes):
        at = strip.after(part * value_size)
        old, new = (memory.after(at.start * key_size) for memory in (before, after))
        recalled, answer = (Variable(constant(0, F32, at.lanes)) for _ in range(2))
        for i in loop(key_size):
            recalled.set(isa.fma(old[at._replace(start=i * at.lanes)], key[i], recalled.get()))
        surprise = (values[at] - recalled.get() * kept) * strength
        for i in loop(key_size):
            row = at._replace(start=i * at.lanes)
            updated = isa.fma(surprise, key[i], old[row] * kept)
            new[row] = updated
            answer.set(isa.fma(updated, query[i], answer.get()))
        out[at] = answer.get()


def lower(plan: Plan, op: ops.DeltaNet, *inputs: Buffer) -> Buffer:
    heads, key_size, value_size = op.memory_shape
    arguments: dict = dict(zip(("queries", "keys", "values", "decays", "strengths"), inputs, strict=True))
    arguments |= {"key_heads": op.key_heads, "key_run": op.key_run, "key_size": key_size, "value_size": value_size}
    arguments |= {"decay_rates": as_floats(op.decay_rate), **plan.in_memory(op)}
    return plan.by_row(op, delta_net, parts=heads, **arguments)


def probe(op: ops.DeltaNet, samples: Samples) -> ops.Op:
    queries, keys = (ops.Affine(samples.rows(24), 0.2) for _ in range(2))
    return ops.DeltaNet(
        queries, keys, samples.rows(420), samples.rows(6), -abs(samples.floats(6)), 2, 2, samples.rows(6)
    )
