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
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop, strips, when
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

_MOST_QUERIES, _PANELS = 5, 2  # in a tile
_LANES = 16  # of the softmax, on every instruction set, since they fix the order of its sums
# A query's result is its columns, and then these.
_PEAK, _SUM, _STEP, _SUMMARY = 0, 1, 2, 16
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
    causal: Int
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
    work, split, unit, piece = job.workspace, job.pieces() > 1, task // job.pieces(), task % job.pieces()
    groups = job.cache.heads * job.parts()
    run = Run.read(work.runs, job.runs.first + unit // groups)
    head = _Head(isa, cache_type, capped, job, run, unit % groups, thread)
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


class _Head:
    """One task's queries, and the thread's working memory for them."""

    def __init__(self, isa: Isa, cache_type: str, capped: bool, job: Heads, run: Run, index: Int, thread: Int) -> None:
        self.isa, self.cache_type, self.capped = isa, cache_type, capped
        self.job, self.run, self.index = job, run, index // job.parts()
        self.group, self.first_head = job.group // job.parts(), index * (job.group // job.parts())
        self.cache, self.size, self.floats = job.cache, job.cache.padded_size, job.cache.padded_size + _SUMMARY
        self.count = run.rows * self.group
        self.ahead = select(job.causal * run.causal < 1, job.window - 1, 0)  # later positions that a query sees
        self.first_page = maximum(run.position + 1 - job.window, 0) // PAGE
        self.stop_page = ceil_div(minimum(run.position + run.rows + self.ahead, run.stop), PAGE)
        # `_scratch_floats` adds these up.
        self.scores = job.workspace.scratch.after(thread * job.workspace.scratch_stride)
        self.weights = self.scores.after(_MOST_QUERIES * PAGE)
        self.results = self.weights.after(_MOST_QUERIES * PAGE // 2)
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
            for start, block in kv_cache.scaled_blocks(
                self.isa,
                x.__getitem__,
                self.cache.head_size,
                KEYS,
                1 / 8 * (self.cache_type == "q8_0"),
                summary.after(_STEP),
            ):
                (self.codes + (query * self.size + start) * I16.size).store(maths.nearest(block).to(I16))
                self.results[Strip(query * self.floats + start, block.lanes)] = constant(0, F32)
            summary[_PEAK], summary[_SUM] = self.job.sinks[self._head(query)], constant(1, F32)
            summary[_STEP] *= self.job.scale

    def attend(self, page: Int, partials: FloatPointer) -> None:
        """Each query's partial result for one page, a tile of queries at a time."""
        isa, cache, last = self.isa, self.cache, page + 1 >= self.stop_page

        def halves(page: Int, head: Int) -> list[Half]:
            entry = self.run.pages + page * self.run.entry_bytes
            return [cache.half(entry, head, side, self.cache_type) for side in (KEYS, VALUES)]

        here = halves(page, self.index)
        following = halves(select(last, self.first_page, page + 1), select(last, self.index + 1, self.index))[KEYS]
        done = Variable(self.count & 0)
        # The next page is prefetched as four streams, evenly over the time that this one takes.
        turns, start, cursor = ceil_div(self.count, _MOST_QUERIES), following.steps, Variable(self.count & 0)
        quarter, stream_bytes = cache.half_bytes // 2, isa.lanes * _LANES * kv_cache.CODE_BYTES[self.cache_type] // 2
        advance = ceil_div(quarter * isa.lanes, self.size * _LANES * turns)

        def ahead() -> list[Pointer]:
            cursor.set((at := cursor.get()) + advance)
            lines = range(0, stream_bytes, LINE)
            return [start + at + stream * quarter + line for line in lines for stream in range(4)]

        for turn in loop(turns):  # of equal size, since a narrow tile is slow
            first = done.get()
            done.set(first + (taken := ceil_div(self.count - first, turns - turn)))
            seen = maximum(self._visible(first + taken - 1, page)[1], 0) + (_LANES - 1) & -_LANES
            codes = self.codes + first * self.size * I16.size
            self._products(KEYS, here[KEYS], taken, codes, seen, self.scores, ahead)
            for query in loop(taken):
                self._softmax(first + query, query, here, seen, self._visible(first + query, page), partials)
            out = partials.after(first * self.floats)
            self._products(VALUES, here[VALUES], taken, self.weights, seen, out, ahead)

    def _products(
        self, side: int, half: Half, count: Int, x: Pointer, seen: Int, out: Pointer, ahead: Callable[[], list[Pointer]]
    ) -> None:
        """`count` queries times the keys that they see, or their weights times the values."""
        isa = self.isa
        rows, used = (seen, self.size) if side == KEYS else (self.size, seen)
        columns, stride = (self.size, PAGE) if side == KEYS else (PAGE, self.floats)
        for queries in range(1, _MOST_QUERIES + 1):
            with when((count >= queries) & (count <= queries)):
                for row in loop(rows, _PANELS * isa.lanes):
                    sums = {cell: Variable(isa.start_halves()) for cell in product(range(queries), range(_PANELS))}
                    for first in loop(used, _LANES):
                        read = partial(kv_cache.pairs, isa, self.cache_type, self.cache, half, side, column=first)
                        readers, lines = [read(row + p * isa.lanes) for p in range(_PANELS)], ahead()
                        for pair in range(_LANES // 2):
                            for line in lines[pair * len(lines) // 8 : (pair + 1) * len(lines) // 8]:
                                line.prefetch(level=2)
                            panels = [reader(pair) for reader in readers]
                            for q in range(queries):
                                two = (x + (first + q * columns) * I16.size + 4 * pair).load(I32).splat(isa.lanes)
                                running = [sums[q, p].get() for p in range(_PANELS)]
                                for p, total in enumerate(isa.add_halves(running, panels, two.view(I16))):
                                    sums[q, p].set(total)
                    for (q, p), variable in sums.items():
                        (out + (row + q * stride + p * isa.lanes) * I32.size).store(isa.finish_halves(variable.get()))

    def _softmax(
        self, query: Int, row: Int, halves: list[Half], seen: Int, visible: tuple[Int, Int], partials: FloatPointer
    ) -> None:
        """From a row of integer scores to one of integer weights, which include the values' steps. In powers of 2."""
        isa, cap, scores = self.isa, self.job.cap, self.scores.after(row * PAGE)
        step = self._summary(self.results, query)[_STEP]
        factor = constant(1 / math.log(2), F32) if self.capped else step * (1 / math.log(2))
        peaks = Variable(constant(_LOWEST, F32, _LANES))
        for at, masked in _masked_strips(seen, *visible):
            score = scores[at].view(I32).to(F32) * halves[KEYS].steps[at]
            scores[at] = score = masked(maths.tanh(isa, score * (step / cap)) * cap if self.capped else score, _LOWEST)
            peaks.set(maximum(peaks.get(), score))
        peak = peaks.get().fold(maximum)
        shares, weights, heaviest = (Variable(constant(0, F32, _LANES)) for _ in range(3))
        for at, masked in _masked_strips(seen, *visible):
            share = maths.rough_exp2(isa, (scores[at] - peak) * factor)
            scores[at] = weight = masked(share * halves[VALUES].steps[at], 0)
            shares.set(shares.get() + masked(share, 0))
            weights.set(weights.get() + weight)
            heaviest.set(maximum(heaviest.get(), weight))
        weight_step = maximum(weights.get().fold() * (1 / _MOST_WEIGHT), heaviest.get().fold(maximum) * (1 / MOST_CODE))
        per_step = select(weight_step > 1e-36, 1 / weight_step, 0)
        for start in loop(seen, _LANES):
            rounded = isa.fma(scores[Strip(start, _LANES)], per_step, maths.ROUNDER).view(I32)
            (self.weights + (row * PAGE + start) * I16.size).store(rounded.to(I16))
        summary = self._summary(partials, query)
        summary[_PEAK], summary[_SUM], summary[_STEP] = peak * factor, shares.get().fold(), weight_step

    def fold(self, page: Int, partials: FloatPointer) -> None:
        for query in loop(self.count):
            low, high = self._visible(query, page)
            with when(low < high):
                old, new = self._summary(self.results, query), self._summary(partials, query)
                peak = maximum(new[_PEAK], old[_PEAK])
                both = maths.rough_exp2(self.isa, old[_PEAK].interleave(new[_PEAK]) - peak)
                kept, added = both.pick([0]), both.pick([1])
                old[_PEAK], old[_SUM], step = peak, old[_SUM] * kept + new[_SUM] * added, new[_STEP] * added
                for start in loop(self.size, kv_cache.BLOCK):
                    at = Strip(query * self.floats + start, kv_cache.BLOCK)
                    self.results[at] = self.isa.fma(partials[at].view(I32).to(F32), step, self.results[at] * kept)

    def write(self) -> None:
        for query in loop(self.count):
            out, inverse = self.job.out.after(self._home(query)), 1 / self._summary(self.results, query)[_SUM]
            for at in strips(self.cache.head_size, self.isa.lanes):
                out[at] = self.results[at.after(query * self.floats)] * inverse


def _masked_strips(seen: Int, low: Int, high: Int) -> Iterator[tuple[Strip, Callable[[Vector, float], Vector]]]:
    """Loops over a row of scores, with a function that replaces those outside low to high. Only edges pay for it."""

    def masked(start: Int, x: Vector, otherwise: float) -> Vector:
        slots = constant(range(_LANES), I32) + start.to(I32)
        return select((slots >= low.to(I32)) & (slots < high.to(I32)), x, otherwise)

    first = minimum(low + (_LANES - 1) & -_LANES, seen)
    edges: tuple[Int | int, ...] = (0, first, maximum(high & -_LANES, first), seen)
    for part, (start, stop) in enumerate(pairwise(edges)):
        for at in loop(stop, _LANES, start):
            yield Strip(at, _LANES), (lambda x, _: x) if part == 1 else partial(masked, at)


def _scratch_floats(size: int, queries: int) -> int:
    return _MOST_QUERIES * PAGE * 3 // 2 + queries * (size + _SUMMARY + size // 2)


def lower(plan: Plan, op: ops.Attention, queries: Buffer, stored: Buffer) -> Buffer:
    step, out, cache, most = plan.step, plan.buffer(op), plan.shared[op.cache], RUN_TOKENS * op.group
    step.reserve(_scratch_floats(cache.padded_size, most), most * (cache.padded_size + _SUMMARY))
    heads = Heads(
        runs=step.all_runs if op in plan.for_all_rows else step.tail_runs,
        workspace=step.workspace,
        cache=cache,
        out=out,
        queries=queries,
        stride=out.stride // F32.size,
        group=op.group,
        window=op.window or 2**31 - 1,
        causal=int(op.causal),
        scale=op.scale,
        cap=op.softcap,
        sinks=as_floats([_LOWEST] * (cache.heads * op.group) if op.sinks is None else op.sinks / math.log(2)),
    )
    kernels = tasks(count_heads, attend, op.cache.type, op.softcap > 0)
    plan.work.append(Work("attention", out, kernels, heads, after=stored, alone=True))
    return out


def probe(op: ops.Attention, samples: Samples) -> ops.Op:
    return kv_cache.probe(op.cache, samples, softcap=2 * (op.softcap > 0))
