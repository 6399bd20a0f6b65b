"""KVCache: keys and values as integers, in pages.

A head's key or value is 16-bit codes and one f32 step, which is finer than the f16 that it is first rounded to. As
q8_0, each 32 codes are bytes, and share a number that multiplies them back to 16 bits.

A latent cache's keys and values differ in size, so each has a layout of its own. Both lie as keys do.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand, Record, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop
from minillm.backends.cpu.codegen.vector import F32, I8, I16, I32, I64, Int, Vector, constant, maximum, minimum, select
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.state import PAGE
from minillm.backends.cpu.work import Buffer
from minillm.backends.harness import Samples
from minillm.rounding import round_up

BLOCK = 32
KEYS, VALUES = 0, 1
CODE_BYTES = {"f16": 2, "q8_0": 1}
# By Cauchy-Schwarz, a query and a key no longer than this have a product within 31 bits, even after q8_0's rounding.
LONGEST = 45_000
LARGEST = {KEYS: 252 * 127, VALUES: 126 * 127}  # a value leaves a bit to the softmax weights that multiply it
_F16_MAX = 65504


class Half(NamedTuple):
    """A head's keys, or its values, in one page."""

    steps: FloatPointer  # one a position
    multipliers: Pointer  # q8_0's: an I16 for each block and position
    codes: Pointer


class CacheLayout(Record):
    """One layer's place in every page of a pool.

    Keys are a (PAGE, padded size) matrix and values a (padded size, PAGE) one. Both lie in panels of `lanes` rows, in
    which each row's pair of columns is followed by the next row's. So a load brings a pair for each lane.
    """

    pool: Int
    offset: Int
    heads: Int
    head_size: Int
    padded_size: Int
    half_bytes: Int

    def half(self, entry: Pointer, head: Int | int, side: int, cache_type: str) -> Half:
        """`entry` is a page's addresses, one in each pool."""
        start = Pointer.at(entry.word(self.pool)) + self.offset + (2 * head + side) * self.half_bytes
        codes = start + (self.half_bytes - self.padded_size * (PAGE * CODE_BYTES[cache_type]))
        return Half(FloatPointer(start.value), start + PAGE * F32.size, codes)

    def place(self, isa: Isa, side: int, position: Int, column: Int) -> Int:
        """Counted in codes."""
        row, column, columns = (position, column, self.padded_size) if side == KEYS else (column, position, PAGE)
        return (row & -isa.lanes) * columns + (column & -2) * isa.lanes + (row & isa.lanes - 1) * 2 + (column & 1)


def scaled_blocks(
    isa: Isa, read: Callable[[Strip], Vector], size: Int, side: int, mix: float, step: FloatPointer, largest: int = 0
) -> Iterator[tuple[Int, Vector]]:
    """A loop over one head's blocks, in steps that are as fine as its length allows. Writes the step.

    With `mix`, each whole block is first multiplied by that times a Hadamard matrix.
    """

    def block(start: Int) -> Vector:
        mixed = x = select(constant(range(BLOCK), I32) < (size - start).to(I32), read(Strip(start, BLOCK)), 0)
        for bit in (1, 2, 4, 8, 16) if mix else ():
            signs = constant([-1.0 if lane & bit else 1.0 for lane in range(BLOCK)], F32)
            mixed = mixed * signs + mixed.pick([lane ^ bit for lane in range(BLOCK)])
        return select(size - start >= BLOCK, mixed * mix, x) if mix else x

    peaks, squares = Variable(constant(0, I32, BLOCK)), Variable(constant(0, F32, BLOCK))
    for start in loop(size, BLOCK):
        x = block(start)
        peaks.set(maximum(peaks.get(), abs(x).view(I32)))  # as integers, NaN is the largest
        squares.set(squares.get() + x * x)
    # The peak becomes a multiple of 127, so that q8_0 wastes nothing on its block.
    peak, top = peaks.get().fold(maximum).view(F32), constant(largest or LARGEST[side], F32)
    if side == KEYS:
        fitting = maths.nearest(peak * (LONGEST / 127) / maths.sqrt(squares.get().fold()) - 0.5).to(F32) * 127
        top = select(peak > 1e-18, minimum(fitting, top), top)
    step[0], per_step = peak / top, select(peak > 1e-18, top / peak, 0)
    for start in loop(size, BLOCK):
        yield start, block(start) * per_step


def store(
    isa: Isa,
    cache_type: str,
    *,
    entry: Pointer,
    slot: Int,
    cache: CacheLayout,
    keys: FloatPointer,
    values: FloatPointer,
) -> None:
    for head in loop(cache.heads):
        halves, size = [cache.half(entry, head, side, cache_type) for side in (KEYS, VALUES)], CODE_BYTES[cache_type]
        # A key is spread over many lines, which are cold. They arrive while the value is stored.
        first = halves[KEYS].codes + cache.place(isa, KEYS, slot, constant(0, I64)) * size
        for line in loop(cache.padded_size * isa.lanes * size, LINE):
            (first + line).prefetch()
        for side, x in ((VALUES, values), (KEYS, keys)):
            _store_head(isa, cache_type, cache, halves[side], side, slot, x.after(head * cache.head_size), side)


def store_latent(
    isa: Isa,
    cache_type: str,
    *,
    entry: Pointer,
    slot: Int,
    of_keys: CacheLayout,
    of_values: CacheLayout,
    keys: FloatPointer,
    values: FloatPointer,
) -> None:
    for side, (cache, x) in enumerate([(of_keys, keys), (of_values, values)]):
        _store_head(isa, cache_type, cache, cache.half(entry, 0, KEYS, cache_type), KEYS, slot, x, side)


def _store_head(
    isa: Isa, cache_type: str, cache: CacheLayout, half: Half, side: int, slot: Int, x: FloatPointer, serves_as: int
) -> None:
    def read(at: Strip) -> Vector:
        return isa.from_half(isa.to_half(minimum(maximum(x[at], -_F16_MAX), _F16_MAX)))

    mix, size = 1 / 4 * (cache_type == "q8_0" and serves_as == KEYS), CODE_BYTES[cache_type]  # queries take 1 / 8
    for start, block in scaled_blocks(
        isa, read, cache.head_size, side, mix, half.steps.after(slot), LARGEST[serves_as]
    ):
        if cache_type == "q8_0":
            multiplier = maths.multiplier_for(abs(block).view(I32).fold(maximum).view(F32))
            (half.multipliers + (start // BLOCK * PAGE + slot) * I16.size).store(multiplier.to(I16))
            block *= 1 / multiplier.to(F32)
        # A neighbouring position may be another thread's, so each store holds only this one's codes.
        codes, run = maths.nearest(block).to(I8 if size == 1 else I16), 2 if side == KEYS else 1
        first = half.codes + cache.place(isa, side, slot, start) * size
        for column in range(0, BLOCK, run):
            lane = column % isa.lanes
            offset = column * isa.lanes if side == KEYS else (column - lane) * PAGE + 2 * lane
            (first + offset * size).store(codes.pick(range(column, column + run)))


def pairs(
    isa: Isa, cache_type: str, cache: CacheLayout, half: Half, side: int, row: Int, column: Int
) -> Callable[[int], Vector]:
    """Reads a panel as I16s, from a column on: the function gives each row's nth pair, within one block."""
    columns = cache.padded_size if side == KEYS else PAGE
    codes = half.codes + (row * columns + column * isa.lanes) * CODE_BYTES[cache_type]
    if cache_type == "f16":
        return lambda pair: (codes + pair * isa.vector_bytes).load(I16, 2 * isa.lanes)
    position, dimension = (row, column) if side == KEYS else (column, row)
    at = half.multipliers + (dimension // BLOCK * PAGE + position) * I16.size
    of_rows = at.load(I16, isa.lanes).pick([lane // 2 for lane in range(2 * isa.lanes)])

    def widened(pair: int) -> Vector:
        multipliers = of_rows if side == KEYS else (at + pair * I32.size).load(I32).splat(isa.lanes).view(I16)
        return (codes + pair * 2 * isa.lanes).load(I8, 2 * isa.lanes).to(I16) * multipliers

    return widened


def sides(op: ops.KVCache) -> tuple[int, ...]:
    """The halves that a head has in each of the cache's layouts."""
    return (KEYS,) if op.latent else (KEYS, VALUES)


def _layouts(plan: Plan, op: ops.KVCache) -> Iterator[CacheLayout]:
    for part, head_size in enumerate([op.head_size, op.value_size] if op.latent else [op.head_size]):
        padded, pool = round_up(head_size, BLOCK), plan.pools.index(plan.program.windows[op])
        size = PAGE * (F32.size + padded * CODE_BYTES[op.type] + padded // BLOCK * I16.size * (op.type == "q8_0"))
        whole = len(sides(op)) * op.heads * size
        # Where no later step reads a cache, each layer writes over the last one's.
        room = (pool, whole, part) if plan.program.pooled and len(plan.program.readers[op]) == 1 else (op, "room", part)
        if room not in plan.shared:
            plan.shared[room] = plan.in_page(whole, pool)
        place = {"pool": pool, "offset": plan.shared[room], "half_bytes": size}
        yield CacheLayout(heads=op.heads, head_size=head_size, padded_size=padded, **place)


def lower(plan: Plan, op: ops.KVCache | ops.SharedCache, *inputs: Buffer) -> Buffer:
    if isinstance(op, ops.SharedCache):
        owner = Plan(op.program, plan.step, plan.weights, plan.choose)
        plan.shared[op] = [[*_layouts(owner, each)] for each in op.program.windows][op.index]
        return Buffer(0)
    layouts = plan.shared[op] = [*_layouts(plan, op)]
    given: dict[str, Any] = dict(zip(("keys", "values"), inputs, strict=True))
    given |= {"entry": Operand(0, 1, plan.step.entries), "slot": Operand(0, 1, plan.step.slots)}
    if op.latent:
        return plan.by_row(op, store_latent, op.type, of_keys=layouts[0], of_values=layouts[1], **given)
    return plan.by_row(op, store, op.type, cache=layouts[0], **given)


def probe(op: ops.KVCache | ops.SharedCache, samples: Samples, softcap: float = 0) -> ops.Op:
    """Only attention can read a cache."""
    heads, size = (1, 38) if op.latent else (2, 70)
    keys, values = samples.exact_heads(heads, size, q8_0_keys=op.type == "q8_0"), samples.exact_heads(heads, 70)
    cache, queries = ops.KVCache(keys, values, size, op.type, op.latent), samples.exact_heads(6, size)
    settings = queries, cache, 0.1, PAGE - 3, softcap, as_floats([-20, 0, 2, 4, 6, -20])
    if op.latent:
        return ops.LatentAttention(*settings, latent_queries=samples.exact_heads(6, 70))
    return ops.Attention(*settings)
