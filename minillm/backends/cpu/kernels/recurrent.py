"""Operations with a memory. Each call takes one token, for one `part` of the columns; tokens come in order."""

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import maths
from minillm.backends.cpu.vector import F32, Floats, Int, Variable, constant, loop, minimum, strips

CONV_PART = 512  # columns


def short_conv(
    isa: Isa,
    activation: str,
    *,
    out: Floats,
    x: Floats,
    taps: Floats,
    history: Floats,
    width: Int,
    past: Int,
    part: Int,
) -> None:
    """`history` holds the last `past` rows of x, oldest first."""
    first = part * CONV_PART
    for strip in strips(minimum(width - first, CONV_PART), isa.lanes):
        at = strip.after(first)
        total, newer = Variable(x[at] * taps[at.after(past * width)]), Variable(x[at])
        for age in loop(past):
            older_at = at.after((past - 1 - age) * width)
            older = history[older_at]
            total.set(isa.fma(older, taps[older_at], total.get()))
            history[older_at] = newer.get()
            newer.set(older)
        out[at] = maths.activate(isa, activation, total.get())


def delta_net(
    isa: Isa,
    *,
    out: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    decays: Floats,
    strengths: Floats,
    decay_rates: Floats,
    memories: Floats,
    key_heads: Int,
    key_size: Int,
    value_size: Int,
    part: Int,
) -> None:
    """One head. Its memory is stored strip by strip, so that both passes over a strip stay in the L1 cache."""
    query, key = (x.after(part % key_heads * key_size) for x in (queries, keys))
    kept = maths.exp(isa, decay_rates[part] * maths.softplus(isa, decays[part]))
    strength = maths.sigmoid(isa, strengths[part])
    for strip in strips(value_size, 4 * isa.lanes):
        at = strip.after(part * value_size)
        memory = memories.after(at.start * key_size)
        recalled, answer = (Variable(constant(0, F32, at.lanes)) for _ in range(2))
        for i in loop(key_size):
            recalled.set(isa.fma(memory[at._replace(start=i * at.lanes)], key[i], recalled.get()))
        surprise = (values[at] - recalled.get() * kept) * strength
        for i in loop(key_size):
            row = at._replace(start=i * at.lanes)
            updated = isa.fma(surprise, key[i], memory[row] * kept)
            memory[row] = updated
            answer.set(isa.fma(updated, query[i], answer.get()))
        out[at] = answer.get()
