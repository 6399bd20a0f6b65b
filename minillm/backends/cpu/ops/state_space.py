"""StateSpace. Each call of the scan takes one token for one strip of a head's columns, and tokens come in order."""

from math import gcd

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, Variable, loop, strips
from minillm.backends.cpu.codegen.vector import F32, Int, maximum
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples
from minillm.rounding import round_up

_MOST_COLUMNS = 32  # with keys of 128, a strip's memory is 16 KiB, and stays in the L1 cache for a whole prompt
_LEAST_EXPONENT = -60  # nothing is left of the memory by then, and subnormals are slow on some CPUs


def discretise(isa: Isa, *, out: FloatPointer, steps: FloatPointer, decay_rates: FloatPointer, heads: Int) -> None:
    """Each head's step, and then the share of its memory that each keeps."""
    for at in strips(heads, isa.lanes):
        out[at] = step = maths.softplus(isa, steps[at])
        out[at.after(heads)] = maths.exp(isa, maximum(decay_rates[at] * step, _LEAST_EXPONENT))


def scan(
    isa: Isa,
    columns: int,
    *,
    out: FloatPointer,
    queries: FloatPointer,
    keys: FloatPointer,
    values: FloatPointer,
    steps: FloatPointer,
    skips: FloatPointer,
    before: FloatPointer,
    after: FloatPointer,
    heads: Int,
    head_parts: Int,
    key_heads: Int,
    key_run: Int,
    key_size: Int,
    part: Int,
) -> None:
    """Each column owns a lane, so no sum crosses lanes. The memory is stored strip by strip."""
    at, head = Strip(part * columns, columns), part // head_parts
    query, key = (x.after(head // key_run % key_heads * key_size) for x in (queries, keys))
    old, new = (memory.after(at.start * key_size) for memory in (before, after))
    written, kept = values[at] * steps[head], steps[heads + head].splat(columns)
    answer = Variable(values[at] * skips[head])
    for i in loop(key_size):
        row = Strip(i * columns, columns)
        new[row] = updated = isa.fma(old[row], kept, written * key[i])
        answer.set(isa.fma(updated, query[i], answer.get()))
    out[at] = answer.get()


def _columns(op: ops.StateSpace) -> int:
    return gcd(op.memory_shape[2], _MOST_COLUMNS)


def lower(plan: Plan, op: ops.StateSpace, queries: Buffer, keys: Buffer, values: Buffer, steps: Buffer) -> Buffer:
    (heads, key_size, _), parts = op.memory_shape, op.width // _columns(op)
    both = Buffer(round_up(2 * heads * F32.size, LINE))
    plan.by_row(op, discretise, out=both, steps=steps, decay_rates=as_floats(op.decay_rate), heads=heads)
    arguments: dict = {"queries": queries, "keys": keys, "values": values, "steps": both, "skips": as_floats(op.skip)}
    arguments |= {"heads": heads, "head_parts": parts // heads, "key_heads": op.key_heads, "key_run": op.key_run}
    return plan.by_row(op, scan, _columns(op), parts=parts, key_size=key_size, **arguments, **plan.in_memory(op))


def probe(op: ops.StateSpace, samples: Samples, heads: int = 18) -> ops.Op:
    queries, keys, values, decay = map(samples.rows, (26, 26, heads * 3 * _columns(op), heads))
    return ops.StateSpace(queries, keys, values, decay, -abs(samples.floats(heads)), 2, 9, samples.floats(heads))
