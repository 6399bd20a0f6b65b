"""Attention, a page of the cache at a time: scores, softmax and mixed values, with both products in exact integers.

A page gives a query a partial result. Pages start at fixed positions and are folded together in order, so batching and
threads cannot change a bit.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Record, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, even_runs, loop, strips, when
from minillm.backends.cpu.codegen.vector import F32, I16, I32, Float, Int, Vector, constant, maximum, minimum, select
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.native.stages import SHARE_BYTES
from minillm.backends.cpu.ops import kv_cache
from minillm.backends.cpu.ops.kv_cache import KEYS, VALUES, CacheLayout, Half
from minillm.backends.cpu.plan import Plan, as_floats
from minillm.backends.cpu.state import PAGE
from minillm.backends.cpu.step import RUN_TOKENS, Run, Workspace
from minillm.backends.cpu.work import Buffer, Extent, Work, tasks
from minillm.backends.harness import Samples
from minillm.rounding import ceil_div

MOST_QUERIES, PANELS = 5, 2  # in a tile
LANES = 16  # of the softmax, on every instruction set, since they fix the order of its sums
# A query's result is its columns, and then these.
_PEAK, _SUM, STEP, SUMMARY = 0, 1, 2, 16
MOST_CODE = 32766  # of a softmax weight
TOLERANCE = PAGE**0.5 / MOST_CODE  # of its probe: a page's weights are rounded, each by half a step at most
_MOST_WEIGHT = (2**31 - 1) // kv_cache.LARGEST[VALUES] - PAGE  # of a page's rounded weights together
_LOWEST = -1e38


class Heads(Record):
    runs: Extent
    workspace: Workspace
    cache: CacheLayout
    out: FloatPointer
    queries: FloatPointer
    stride: Int  # floats, of both
    group: Int
    window: Int
    causal: Int  # 2 for always, and 1 in a run that is
    scale: Float
    cap: Float
    sinks: FloatPointer  # in powers of 2

    def pieces(self) -> Int:
        """With too few heads and runs to occupy the threads, as when generating, the pages are shared out too."""
        few = (self.runs.stop - self.runs.first) * self.cache.heads <= self.workspace.partials_count
        return select(few, self.workspace.page_count, 1)

    def parts(self) -> Int:
        """Where there is only one page to share out, and fewer KV heads than threads, so are a group's query heads."""
        units = (self.runs.stop - self.runs.first) * self.cache.heads
        idle = (self.workspace.page_count < 2) & (2 * units < self.workspace.partials_count)
        return select(idle, self.group, 1)


def count_heads(isa: Isa, *, job: Heads, threads: Int) -> Int:
    return (job.runs.stop - job.runs.first) * job.cache.heads * job.pieces() * job.parts()


def attend(isa: Isa, cache_type: str, capped: bool, *, job: Heads, task: Int, tasks: Int, thread: Int) -> None:
    """One KV head against a run's queries, over all its pages or just one."""
    unit, groups = task // job.pieces(), job.cache.heads * job.parts()
    run = Run.read(job.workspace.runs, job.runs.first + unit // groups)
    head = Head(isa, cache_type, capped, job, run, unit % groups, job.parts(), thread)
    walk_pages(head, job.pieces() > 1, unit, task % job.pieces(), thread)


def walk_pages(head: "Head", split: Int, unit: Int, piece: Int, thread: Int) -> None:
    """If the pages are `split` among tasks, this one takes only the page `piece` of its unit of work."""
    work = head.job.workspace
    first = select(split, maximum(piece, head.first_page), head.first_page)
    stop = select(split, minimum(piece + 1, head.stop_page), head.stop_page)
    partials = work.partials.after(select(split, unit, thread) * work.partials_stride)
    with when(first < stop):
        head.round_queries()
        for page in loop(stop, start=first):
            page_floats = select(split, head.count * head.floats, 0)
            head.attend(page, partials.after((page - head.first_page) * page_floats))
            # A thread that has every page folds each as it comes. Otherwise whichever finishes last folds them all.
            folded = Variable(page)
            with when(split):
                pages, counter = head.stop_page - head.first_page, work.finished + unit * SHARE_BYTES
                folded.set(head.stop_page)
                with when(counter.fetch_add(1) + 1 >= pages):
                    counter.fetch_add(-pages)
                    folded.set(head.first_page)
            for each in loop(select(split, head.stop_page, page + 1), start=folded.get()):
                head.fold(each, partials.after((each - head.first_page) * page_floats))
                with when(each + 1 >= head.stop_page):
                    head.write()


class Head:
    """One task's queries, and the thread's working memory for them."""

    def __init__(
        self, isa: Isa, cache_type: str, capped: bool, job: Heads, run: Run, index: Int, parts: Int, thread: Int
    ) -> None:
        self.isa, self.cache_type, self.capped, self.mixed = isa, cache_type, capped, cache_type == "q8_0"
        self.job, self.run, self.index = job, run, index // parts
        self.group, self.first_head = job.group // parts, index * (job.group // parts)
        self.cache, self.size, self.floats = job.cache, job.cache.padded_size, job.cache.padded_size + SUMMARY
        self.count = run.rows * self.group
        self.ahead = select(job.causal + run.causal < 2, job.window - 1, 0)  # later positions that a query sees
        self.first_page = maximum(run.position + 1 - job.window, 0) // PAGE
        self.stop_page = ceil_div(minimum(run.position + run.rows + self.ahead, run.stop), PAGE)
        # `scratch_floats` adds these up.
        self.scores = job.workspace.scratch.after(thread * job.workspace.scratch_stride)
        self.weights = self.scores.after(MOST_QUERIES * PAGE)
        self.results = self.weights.after(MOST_QUERIES * PAGE // 2)
        self.codes = self.results.after(self.count * self.floats)

    def _head(self, query: Int) -> Int:
        return self.first_head + query % self.group

    def _home(self, query: Int) -> Int:
        row = self.run.first_row + query // self.group
        return row * self.job.stride + self._head(query) * self.cache.head_size

    def _visible(self, query: Int, page: Int) -> tuple[Int, Int]:
        """The slots of a page that a query sees."""
        after = self.run.position + query // self.group + 1
        first, stop = after - self.job.window, minimum(after + self.ahead, self.run.stop)
        return maximum(first - page * PAGE, 0), minimum(stop - page * PAGE, PAGE)

    def _summary(self, results: FloatPointer, query: Int) -> FloatPointer:
        return results.after(query * self.floats + self.size)

    def round_queries(self) -> None:
        for query in loop(self.count):
            x, summary = self.job.queries.after(self._home(query)), self._summary(self.results, query)
            self._round(x, self.cache, self.mixed, self.codes, query, summary.after(STEP))
            for start in loop(self.size, kv_cache.BLOCK):
                self.results[Strip(query * self.floats + start, kv_cache.BLOCK)] = constant(0, F32)
            summary[_PEAK], summary[_SUM] = self.job.sinks[self._head(query)], constant(1, F32)

    def _round(
        self, x: FloatPointer, cache: CacheLayout, mixed: bool, codes: Pointer, query: Int, step: FloatPointer
    ) -> None:
        for start, block in kv_cache.scaled_blocks(self.isa, x.__getitem__, cache.head_size, KEYS, mixed / 8, step):
            (codes + (query * cache.padded_size + start) * I16.size).store(maths.nearest(block).to(I16))
        step[0] *= self.job.scale

    def _seen(self, query: Int, page: Int) -> Int:
        """How many of a page's slots are computed for a tile that ends with this query."""
        return maximum(self._visible(query, page)[1], 0) + (LANES - 1) & -LANES

    def attend(self, page: Int, partials: FloatPointer) -> None:
        """Each query's partial result for one page, a tile of queries at a time."""
        isa, cache, last = self.isa, self.cache, page + 1 >= self.stop_page

        def halves(page: Int, head: Int) -> list[Half]:
            entry = self.run.pages + page * self.run.entry_bytes
            return [cache.half(entry, head, side, self.cache_type) for side in (KEYS, VALUES)]

        here = halves(page, self.index)
        following = halves(select(last, self.first_page, page + 1), select(last, self.index + 1, self.index))[KEYS]
        ahead = self._prefetches(following.steps, 2 * cache.half_bytes)
        keys, values = (
            partial(kv_cache.pairs, isa, self.cache_type, cache, here[side], side) for side in (KEYS, VALUES)
        )
        for first, taken in even_runs(self.count, MOST_QUERIES):
            seen, codes = self._seen(first + taken - 1, page), self.codes + first * self.size * I16.size
            products(isa, keys, seen, self.size, taken, (codes, self.size), (self.scores, PAGE), ahead)
            for row in loop(taken):
                scores, step = self.scores.after(row * PAGE), self._summary(self.results, first + row)[STEP]

                def score(at: Strip, scores: FloatPointer = scores) -> Vector:
                    return scores[at].view(I32).to(F32) * here[KEYS].steps[at]

                weights = self.weights + row * PAGE * I16.size
                self._softmax(first + row, page, seen, score, step, scores, here[VALUES], weights, partials)
            out = partials.after(first * self.floats)
            products(isa, values, self.size, seen, taken, (self.weights, PAGE), (out, self.floats), ahead)

    def _prefetches(self, start: Pointer, size: Int) -> Callable[[], list[Pointer]]:
        """The next page is prefetched as four streams, evenly over the time that this one's products take."""
        turns, cursor = ceil_div(self.count, MOST_QUERIES), Variable(self.count & 0)
        quarter, stream_bytes = size // 4, self.isa.lanes * LANES * kv_cache.CODE_BYTES[self.cache_type] // 2
        advance = ceil_div(quarter * self.isa.lanes, self.size * LANES * turns)

        def ahead() -> list[Pointer]:
            cursor.set((at := cursor.get()) + advance)
            lines = range(0, stream_bytes, LINE)
            return [start + at + stream * quarter + line for line in lines for stream in range(4)]

        return ahead

    def _softmax(
        self,
        query: Int,
        page: Int,
        seen: Int,
        read: Callable[[Strip], Vector],
        step: Vector,
        scores: FloatPointer,
        values: Half,
        out: Pointer,
        partials: FloatPointer,
    ) -> None:
        """From scores that count in steps to integer weights, which include the values' steps. In powers of 2."""
        isa, cap, visible = self.isa, self.job.cap, self._visible(query, page)
        factor = constant(1 / math.log(2), F32) if self.capped else step * (1 / math.log(2))
        peaks = Variable(constant(_LOWEST, F32, LANES))
        for at, masked in _masked_strips(seen, *visible):
            score = read(at)
            scores[at] = score = masked(maths.tanh(isa, score * (step / cap)) * cap if self.capped else score, _LOWEST)
            peaks.set(maximum(peaks.get(), score))
        peak = peaks.get().fold(maximum)
        shares, weights, heaviest = (Variable(constant(0, F32, LANES)) for _ in range(3))
        for at, masked in _masked_strips(seen, *visible):
            share = maths.rough_exp2(isa, (scores[at] - peak) * factor)
            scores[at] = weight = masked(share * values.steps[at], 0)
            shares.set(shares.get() + masked(share, 0))
            weights.set(weights.get() + weight)
            heaviest.set(maximum(heaviest.get(), weight))
        weight_step = maximum(weights.get().fold() * (1 / _MOST_WEIGHT), heaviest.get().fold(maximum) * (1 / MOST_CODE))
        per_step = select(weight_step > 1e-36, 1 / weight_step, 0)
        for start in loop(seen, LANES):
            rounded = isa.fma(scores[Strip(start, LANES)], per_step, maths.ROUNDER).view(I32)
            (out + start * I16.size).store(rounded.to(I16))
        summary = self._summary(partials, query)
        summary[_PEAK], summary[_SUM], summary[STEP] = peak * factor, shares.get().fold(), weight_step

    def fold(self, page: Int, partials: FloatPointer) -> None:
        for query in loop(self.count):
            low, high = self._visible(query, page)
            with when(low < high):
                old, new = self._summary(self.results, query), self._summary(partials, query)
                peak = maximum(new[_PEAK], old[_PEAK])
                both = maths.rough_exp2(self.isa, old[_PEAK].interleave(new[_PEAK]) - peak)
                kept, added = both.pick([0]), both.pick([1])
                old[_PEAK], old[_SUM], step = peak, old[_SUM] * kept + new[_SUM] * added, new[STEP] * added
                for start in loop(self.size, kv_cache.BLOCK):
                    at = Strip(query * self.floats + start, kv_cache.BLOCK)
                    self.results[at] = self.isa.fma(partials[at].view(I32).to(F32), step, self.results[at] * kept)

    def write(self) -> None:
        for query in loop(self.count):
            out, inverse = self.job.out.after(self._home(query)), 1 / self._summary(self.results, query)[_SUM]
            for at in strips(self.cache.head_size, self.isa.lanes):
                out[at] = self.results[at.after(query * self.floats)] * inverse


def products(
    isa: Isa,
    read: Callable[[Int, Int], Callable[[int], Vector]],
    rows: Int | int,
    columns: Int,
    count: Int,
    x: tuple[Pointer, Int | int],
    out: tuple[Pointer, Int | int],
    ahead: Callable[[], list[Pointer]],
) -> None:
    """`count` queries times the keys that they see, or their weights times the values.

    `read` is `kv_cache.pairs` of a row and a column. `x` and `out` come with their strides, in elements.
    """
    for queries in range(1, MOST_QUERIES + 1):
        with when((count >= queries) & (count <= queries)):
            for row in loop(rows, PANELS * isa.lanes):
                sums = {cell: Variable(isa.start_halves()) for cell in product(range(queries), range(PANELS))}
                for first in loop(columns, LANES):
                    readers, lines = [read(row + p * isa.lanes, first) for p in range(PANELS)], ahead()
                    for pair in range(LANES // 2):
                        for line in lines[pair * len(lines) // 8 : (pair + 1) * len(lines) // 8]:
                            line.prefetch(level=2)
                        panels = [reader(pair) for reader in readers]
                        for q in range(queries):
                            two = (x[0] + (first + q * x[1]) * I16.size + 4 * pair).load(I32).splat(isa.lanes)
                            running = [sums[q, p].get() for p in range(PANELS)]
                            for p, total in enumerate(isa.add_halves(running, panels, two.view(I16))):
                                sums[q, p].set(total)
                for (q, p), variable in sums.items():
                    (out[0] + (row + q * out[1] + p * isa.lanes) * I32.size).store(isa.finish_halves(variable.get()))


def _masked_strips(seen: Int, low: Int, high: Int) -> Iterator[tuple[Strip, Callable[[Vector, float], Vector]]]:
    """Loops over a row of scores, with a function that replaces those outside low to high. Only edges pay for it."""

    def masked(start: Int, x: Vector, otherwise: float) -> Vector:
        slots = constant(range(LANES), I32) + start.to(I32)
        return select((slots >= low.to(I32)) & (slots < high.to(I32)), x, otherwise)

    first = minimum(low + (LANES - 1) & -LANES, seen)
    edges: tuple[Int | int, ...] = (0, first, maximum(high & -LANES, first), seen)
    for part, (start, stop) in enumerate(pairwise(edges)):
        for at in loop(stop, LANES, start):
            yield Strip(at, LANES), (lambda x, _: x) if part == 1 else partial(masked, at)


def scratch_floats(size: int, queries: int) -> int:
    return MOST_QUERIES * PAGE * 3 // 2 + queries * (size + SUMMARY + size // 2)


def heads_of(plan: Plan, op: ops.Attention, cache: CacheLayout, queries: Buffer, out: Buffer) -> Heads:
    step = plan.step
    return Heads(
        runs=step.all_runs if op in plan.for_all_rows else step.tail_runs,
        workspace=step.workspace,
        cache=cache,
        out=out,
        queries=queries,
        stride=out.stride // F32.size,
        group=op.group,
        window=op.window or 2**31 - 1,
        causal=op.causal * (1 + op.always_causal),
        scale=op.scale,
        cap=op.softcap,
        sinks=as_floats([_LOWEST] * op.heads if op.sinks is None else op.sinks / math.log(2)),
    )


def lower(plan: Plan, op: ops.Attention, queries: Buffer, stored: Buffer) -> Buffer:
    out, (cache,), most = plan.buffer(op), plan.shared[op.cache], RUN_TOKENS * op.group
    plan.step.reserve(scratch_floats(cache.padded_size, most), most * (cache.padded_size + SUMMARY))
    heads = heads_of(plan, op, cache, queries, out)
    kernels = tasks(count_heads, attend, op.cache.type, op.softcap > 0)
    plan.work.append(Work("attention", out, kernels, heads, after=stored, alone=True))
    return out


def probe(op: ops.Attention, samples: Samples) -> ops.Op:
    return kv_cache.probe(op.cache, samples, softcap=2 * (op.softcap > 0))
