"""KVCache and Attention.

Each page of the cache gives a query a partial result. Pages start at fixed positions and are merged in order, so
batching and threads cannot change a bit.
"""

from itertools import pairwise
from typing import NamedTuple

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Operand, Record, maths
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, Strip, Variable, loop, strips, when
from minillm.backends.cpu.codegen.vector import F16, F32, I32, Float, Int, Vector, constant, maximum, minimum, select
from minillm.backends.cpu.matrices.tiles import add_floats, zeros
from minillm.backends.cpu.memory import LINE
from minillm.backends.cpu.native.stages import SHARE_BYTES
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.step import PAGE, RUN_TOKENS, Run, Workspace
from minillm.backends.cpu.work import Buffer, Extent, Work, tasks
from minillm.backends.harness import Samples
from minillm.rounding import ceil_div, round_up

_F16_MAX = 65504
_NEGLIGIBLE = -50  # a score this far below the peak counts as zero, since subnormals are slow on some CPUs
_SUMMARY = 16  # floats after each partial result, for its peak and sum


class CacheLayout(Record):
    """One layer's place in every page. A head's values follow its keys, so that attention reads one stream.

    Keys are a (PAGE, head size) matrix and values a (head size, PAGE) one, both f16, with `lanes` rows interleaved.
    """

    offset: Int
    heads: Int
    head_size: Int
    padded_size: Int  # the values' rows

    def keys(self, page: Pointer, head: Int) -> Pointer:
        return page + self.offset + head * (self.head_size + self.padded_size) * PAGE * F16.size

    def values(self, page: Pointer, head: Int) -> Pointer:
        return self.keys(page, head) + self.head_size * PAGE * F16.size


class Heads(Record):
    runs: Extent
    workspace: Workspace
    cache: CacheLayout
    out: FloatPointer
    queries: FloatPointer
    stride: Int  # floats, of both
    group: Int
    window: Int
    scale: Float
    cap: Float

    def pieces(self) -> Int:
        """With too few heads and runs to occupy the threads, as when generating, the pages are shared out too."""
        few = (self.runs.stop - self.runs.first) * self.cache.heads <= self.workspace.partials_count
        return select(few, self.workspace.page_count, 1)


def store(isa: Isa, *, page: Pointer, slot: Int, cache: CacheLayout, keys: FloatPointer, values: FloatPointer) -> None:
    def half(x: Vector) -> Vector:
        return isa.to_half(minimum(maximum(x, -_F16_MAX), _F16_MAX))

    def place(matrix: Pointer, row: Int, column: Int, columns: Int | int) -> Pointer:
        return matrix + ((row & -isa.lanes) * columns + column * isa.lanes + (row & isa.lanes - 1)) * F16.size

    for head in loop(cache.heads):
        for at in strips(cache.head_size, isa.lanes):
            assert isinstance(at.start, Vector)
            source = at.after(head * cache.head_size)
            place(cache.values(page, head), at.start, slot, PAGE).store(half(values[source]))
            key, first = half(keys[source]), place(cache.keys(page, head), slot, at.start, cache.head_size)
            for lane in range(at.lanes):
                (first + lane * isa.lanes * F16.size).store(key.pick([lane]))


def count_heads(isa: Isa, *, job: Heads, threads: Int) -> Int:
    return (job.runs.stop - job.runs.first) * job.cache.heads * job.pieces()


def attend(isa: Isa, capped: bool, *, job: Heads, task: Int, tasks: Int, thread: Int) -> None:
    """One KV head against a run's queries, over all its pages or just one."""
    work, cache, split, most = job.workspace, job.cache, job.pieces() > 1, isa.float_tiles[-1][1]
    unit, piece = task // job.pieces(), task % job.pieces()
    run, head = Run.read(work.runs, job.runs.first + unit // cache.heads), unit % cache.heads
    first_page, stop_page = maximum(run.position + 1 - job.window, 0) // PAGE, ceil_div(run.position + run.rows, PAGE)
    count, size, query_floats = run.rows * job.group, cache.head_size, cache.padded_size + _SUMMARY
    page_floats = (count + most) * query_floats
    queries = work.scratch.after(thread * work.scratch_stride)
    scores = queries.after((RUN_TOKENS * job.group + most) * size)
    partials = work.partials.after(select(split, unit, thread) * work.partials_stride)

    def home(query: Int) -> Int:
        return (run.first_row + query // job.group) * job.stride + (head * job.group + query % job.group) * size

    def attend_page(page: Pointer, slot: Int, results: FloatPointer) -> None:
        """A tile of queries at a time. `slot` is the run's position within the page."""
        done = Variable(count & 0)
        for passes_done in loop(passes := ceil_div(count, most)):  # of equal size, since a narrow tile is a slow one
            first = done.get()
            done.set(first + (taken := ceil_div(count - first, passes - passes_done)))
            seen = maximum(minimum(slot + (first + taken - 1) // job.group + 1, PAGE), 0)
            inputs, out = queries.after(first * size), results.after(first * query_floats)
            _products(isa, taken, _Rows(scores, PAGE, seen), cache.keys(page, head), _Rows(inputs, size, size))
            for query in loop(taken):
                stop, summary = slot + (first + query) // job.group + 1, out.after(query * query_floats)
                shares = scores.after(query * PAGE)
                summary[cache.padded_size], summary[cache.padded_size + 1] = _softmax(
                    isa, capped, job, shares, stop, seen
                )
            _products(isa, taken, _Rows(out, query_floats, size), cache.values(page, head), _Rows(scores, PAGE, seen))

    first = select(split, maximum(piece, first_page), first_page)
    stop = select(split, minimum(piece + 1, stop_page), stop_page)
    with when(first < stop):
        for query in loop(count):
            for at in strips(size, isa.lanes):
                queries[at.after(query * size)] = job.queries[at.after(home(query))]
        for page in loop(stop, start=first):
            results = partials.after((page - first_page) * page_floats)
            attend_page(Pointer.at(run.pages.word(page)), run.position - page * PAGE, results)
        # Whichever thread finishes last merges.
        pages, counter = stop_page - first_page, work.finished + select(split, unit, thread) * SHARE_BYTES
        with when(counter.fetch_add(stop - first) + stop - first >= pages):
            counter.fetch_add(-pages)
            for query in loop(count):
                _merge(isa, job.out.after(home(query)), partials.after(query * query_floats), pages, page_floats, cache)


class _Rows(NamedTuple):
    start: FloatPointer
    stride: Int | int
    used: Int


def _products(isa: Isa, count: Int, out: _Rows, matrix: Pointer, x: _Rows) -> None:
    """`count` rows of x times a cached matrix, whose rows are as long as x's stride."""
    column_bytes = isa.lanes * F16.size
    for (_, fewer), (panels, queries) in pairwise([(0, 0), *isa.float_tiles]):
        with when((count > fewer) & (count <= queries)):
            for row in loop(out.used, panels * isa.lanes):
                totals = zeros(isa, panels, queries)
                starts = [matrix + (row + p * isa.lanes) * x.stride * F16.size for p in range(panels + 1)]
                for first, width in strips(x.used, LINE // column_bytes):
                    for p in range(panels):  # the next tile, in order
                        (starts[-1] + first * (panels * column_bytes) + p * LINE).prefetch()
                    for at in (first + column for column in range(width)):
                        inputs: list[Pointer] = [x.start.after(q * x.stride + at) for q in range(queries)]
                        add_floats(isa, "F16", totals, [start + at * column_bytes for start in starts[:-1]], inputs)
                for (p, q), total in totals.items():
                    out.start[Strip(row + q * out.stride + p * isa.lanes, isa.lanes)] = total.get()


def _softmax(isa: Isa, capped: bool, job: Heads, scores: FloatPointer, stop: Int, count: Int) -> tuple[Vector, Vector]:
    """Turn a query's scores in a page into exp(score - peak), zero outside its window. Gives the peak and the sum."""
    lanes, first = 2 * isa.lanes, maximum(stop - job.window, 0)  # two independent chains
    peaks = Variable(constant(-float("inf"), F32, lanes))
    for start in loop(count, lanes):
        at, positions = Strip(start, lanes), constant(range(lanes), I32) + start.to(I32)
        score = maths.tanh(isa, scores[at] * (job.scale / job.cap)) * job.cap if capped else scores[at] * job.scale
        scores[at] = select((positions >= first.to(I32)) & (positions < stop.to(I32)), score, -float("inf"))
        peaks.set(maximum(peaks.get(), scores[at]))
    peak, sums = peaks.get().fold(maximum), Variable(constant(0, F32, lanes))
    for start in loop(count, lanes):
        scores[Strip(start, lanes)] = share = _share(isa, scores[Strip(start, lanes)], peak)
        sums.set(sums.get() + share)
    return peak, sums.get().fold()


def _share(isa: Isa, score: Vector, peak: Vector) -> Vector:
    below = score - maximum(peak, -1e38)  # a page that is all masked has a peak of -inf
    share = maths.exp_of_moderate(isa, maximum(below, _NEGLIGIBLE))
    return select(below < _NEGLIGIBLE, constant(0, F32), share)


def _merge(
    isa: Isa, out: FloatPointer, partials: FloatPointer, pages: Int, page_stride: Int, cache: CacheLayout
) -> None:
    """Combine one query's partial results, in page order. Strides and offsets count floats."""
    peak, total = Variable(constant(-float("inf"), F32)), Variable(constant(0, F32))
    for page in loop(pages * page_stride, page_stride):
        peak.set(maximum(peak.get(), partials[page + cache.padded_size]))
    for page in loop(pages * page_stride, page_stride):
        weight = _share(isa, partials[page + cache.padded_size], peak.get())
        partials[page + cache.padded_size] = weight
        total.set(isa.fma(weight, partials[page + cache.padded_size + 1], total.get()))
    inverse = 1 / total.get()
    for at in strips(cache.head_size, isa.lanes):
        mixed = Variable(constant(0, F32, at.lanes))
        for page in loop(pages * page_stride, page_stride):
            mixed.set(isa.fma(partials[at.after(page)], partials[page + cache.padded_size], mixed.get()))
        out[at] = mixed.get() * inverse


def lower(plan: Plan, op: ops.KVCache | ops.Attention, first: Buffer, second: Buffer) -> Buffer:
    step, most = plan.step, plan.isa.float_tiles[-1][1]
    if isinstance(op, ops.KVCache):
        padded_size = round_up(op.head_size, plan.isa.row_multiple)
        offset = plan.in_page(op.heads * (op.head_size + padded_size) * PAGE * F16.size)
        plan.shared[op] = CacheLayout(offset=offset, heads=op.heads, head_size=op.head_size, padded_size=padded_size)
        page, slot = Operand(0, 1, step.pages), Operand(0, 1, step.slots)
        return plan.by_row(op, store, page=page, slot=slot, cache=plan.shared[op], keys=first, values=second)
    out, cache, queries = plan.buffer(op), plan.shared[op.cache], RUN_TOKENS * op.group + most
    step.reserve(queries * cache.padded_size + most * PAGE, queries * (cache.padded_size + _SUMMARY))
    heads = Heads(
        runs=step.all_runs if op in plan.for_all_rows else step.late_runs,
        workspace=step.workspace,
        cache=cache,
        out=out,
        queries=first,
        stride=out.stride // F32.size,
        group=op.group,
        window=op.window or 2**31 - 1,
        scale=op.scale,
        cap=op.softcap,
    )
    kernels = tasks(count_heads, attend, op.softcap > 0)
    plan.work.append(Work("attention", out, kernels, heads, after=second, alone=True))
    return out


def probe(op: ops.KVCache | ops.Attention, samples: Samples) -> ops.Op:
    cache, capped = ops.KVCache(samples.rows(), samples.rows(), 70), isinstance(op, ops.Attention) and op.softcap > 0
    return ops.Attention(samples.rows(420), cache, 0.1, window=PAGE - 3, softcap=2 * capped)
