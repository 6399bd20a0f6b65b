"""LatentAttention: every head reads the same latent values, once as keys and once as values.

They are stored only as keys are. For the second product a strip of them is turned into the values' layout, in the L1
cache, and all of a task's queries run past it. The rest is Attention's.
"""

from functools import partial

from minillm import program as ops
from minillm.backends.cpu.codegen import Isa, Record
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, even_runs, loop, when
from minillm.backends.cpu.codegen.vector import F32, I16, I32, I64, Int, Vector, constant, minimum, select
from minillm.backends.cpu.ops import attention, kv_cache
from minillm.backends.cpu.ops.attention import MOST_QUERIES, PANELS, STEP, SUMMARY, Head, Heads, products
from minillm.backends.cpu.ops.kv_cache import KEYS, VALUES, CacheLayout, Half
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.state import PAGE
from minillm.backends.cpu.step import RUN_TOKENS, Run
from minillm.backends.cpu.work import Buffer, Work, tasks
from minillm.backends.harness import Samples
from minillm.rounding import ceil_div

TOLERANCE = attention.TOLERANCE
_TASK_QUERIES = 80  # so that their working memory stays in the L2 cache
_KEY_STEP = STEP + 1  # in a query's summary


class Latent(Record):
    heads: Heads  # with the latent queries and the values' layout
    keys: CacheLayout
    queries: FloatPointer
    stride: Int  # floats
    tokens: Int  # the most in one task

    def cuts(self) -> Int:
        """Of each run: enough for the longest that these rows could hold."""
        runs, extent = self.heads.workspace.runs, self.heads.runs
        first, last = Run.read(runs, extent.first), Run.read(runs, extent.stop - (extent.stop > 0).to(I64))
        longest = last.first_row + last.rows - first.first_row - (extent.stop - extent.first - 1)
        return select(extent.first < extent.stop, ceil_div(minimum(longest, RUN_TOKENS), self.tokens), 0)

    def units(self) -> Int:
        return (self.heads.runs.stop - self.heads.runs.first) * self.cuts()

    def pieces(self) -> Int:
        work = self.heads.workspace
        return select(self.units() <= work.partials_count, work.page_count, 1)


def count_cuts(isa: Isa, *, job: Latent, threads: Int) -> Int:
    return job.units() * job.pieces()


def attend(isa: Isa, cache_type: str, *, job: Latent, task: Int, tasks: Int, thread: Int) -> None:
    """All the heads of a few tokens, over all their pages or just one."""
    unit = task // job.pieces()
    run, skipped = (
        Run.read(job.heads.workspace.runs, job.heads.runs.first + unit // job.cuts()),
        unit % job.cuts() * job.tokens,
    )
    with when(skipped < run.rows):
        rows = minimum(run.rows - skipped, job.tokens)
        own = run.but(first_row=run.first_row + skipped, rows=rows, position=run.position + skipped)
        head = _LatentHead(isa, cache_type, job, own, thread)
        attention.walk_pages(head, job.pieces() > 1, unit, task % job.pieces(), thread)


class _LatentHead(Head):
    def __init__(self, isa: Isa, cache_type: str, job: Latent, run: Run, thread: Int) -> None:
        super().__init__(isa, cache_type, False, job.heads, run, constant(0, I64), constant(1, I64), thread)
        self.latent, self.keys, self.mixed = job, job.keys, False
        # `lower` adds these up. Every query's weights are kept, and not only a tile's.
        self.key_codes = self.codes + self.count * self.size * I16.size
        self.key_scores = FloatPointer((self.key_codes + self.count * job.keys.padded_size * I16.size).value)
        self.weights = self.key_scores.after(MOST_QUERIES * PAGE)
        self.strip = self.weights + self.count * PAGE * I16.size

    def round_queries(self) -> None:
        super().round_queries()
        for query in loop(self.count):
            row, step = self.run.first_row + query // self.group, self._summary(self.results, query).after(_KEY_STEP)
            x = self.latent.queries.after(row * self.latent.stride + self._head(query) * self.keys.head_size)
            self._round(x, self.keys, self.cache_type == "q8_0", self.key_codes, query, step)

    def attend(self, page: Int, partials: FloatPointer) -> None:
        def half(cache: CacheLayout, page: Int) -> Half:
            return cache.half(self.run.pages + page * self.run.entry_bytes, 0, KEYS, self.cache_type)

        isa, keys, values = self.isa, half(self.keys, page), half(self.cache, page)
        following = half(self.keys, minimum(page + 1, self.stop_page - 1))  # and its values come next
        ahead = self._prefetches(following.steps, self.keys.half_bytes + self.cache.half_bytes)
        read_keys = partial(kv_cache.pairs, isa, self.cache_type, self.keys, keys, KEYS)
        read_values = partial(kv_cache.pairs, isa, self.cache_type, self.cache, values, KEYS)
        for first, taken in even_runs(self.count, MOST_QUERIES):
            seen = self._seen(first + taken - 1, page)
            codes, size = self.codes + first * self.size * I16.size, self.keys.padded_size
            products(isa, read_values, seen, self.size, taken, (codes, self.size), (self.scores, PAGE), ahead)
            codes = self.key_codes + first * size * I16.size
            products(isa, read_keys, seen, size, taken, (codes, size), (self.key_scores, PAGE), list)
            for row in loop(taken):
                scores, weights = self.scores.after(row * PAGE), self.weights + (first + row) * PAGE * I16.size
                score = partial(self._score, first + row, row, keys, values)
                self._softmax(first + row, page, seen, score, constant(1, F32), scores, values, weights, partials)

        width = PANELS * isa.lanes
        read_strip = partial(kv_cache.pairs, isa, "f16", self.cache, values._replace(codes=self.strip), VALUES)
        for column in loop(self.size, width):
            for position in loop(self._seen(self.count - 1, page), isa.lanes):
                for panel in range(0, width, isa.lanes):
                    pairs = map(read_values(position, column + panel), range(isa.lanes // 2))
                    target = self.strip + (panel * PAGE + position * isa.lanes) * I16.size
                    for index, vector in enumerate(_transposed([*pairs])):
                        (target + index * isa.vector_bytes).store(vector)
            for first, taken in even_runs(self.count, MOST_QUERIES):
                weights, out = self.weights + first * PAGE * I16.size, partials.after(first * self.floats + column)
                seen = self._seen(first + taken - 1, page)
                products(isa, read_strip, width, seen, taken, (weights, PAGE), (out, self.floats), ahead)

    def _score(self, query: Int, row: Int, keys: Half, values: Half, at: Strip) -> Vector:
        summary = self._summary(self.results, query)
        of_keys, of_values = (each[at.after(row * PAGE)].view(I32).to(F32) for each in (self.key_scores, self.scores))
        return self.isa.fma(of_keys * keys.steps[at], summary[_KEY_STEP], of_values * values.steps[at] * summary[STEP])


def _transposed(vectors: list[Vector]) -> list[Vector]:
    """Of a square of I16s. A vector holds two columns of every position, and will hold two positions of every column.

    Each 2 by 2 square lies in one I64. So those are transposed, and then the square that they make.
    """
    swapped = [lane ^ 3 if lane % 4 in (1, 2) else lane for lane in range(vectors[0].lanes)]
    rows, count = [each.pick(swapped).view(I64) for each in vectors], len(vectors)
    for _ in range(count.bit_length() - 1):
        merged = [rows[index].interleave(rows[index + count // 2]) for index in range(count // 2)]
        rows = [both.pick(range(start, start + count)) for both in merged for start in (0, count)]
    return rows


def lower(plan: Plan, op: ops.LatentAttention, queries: Buffer, stored: Buffer, latent_queries: Buffer) -> Buffer:
    out, (keys, values), tokens = plan.buffer(op), plan.shared[op.cache], max(1, _TASK_QUERIES // op.heads)
    most, size = min(tokens, RUN_TOKENS) * op.heads, values.padded_size
    own_halves = most * (keys.padded_size + PAGE) + PANELS * plan.isa.lanes * PAGE
    scratch = attention.scratch_floats(size, most) + MOST_QUERIES * PAGE + own_halves // 2
    plan.step.reserve(scratch, most * (size + SUMMARY))
    heads, stride = attention.heads_of(plan, op, values, latent_queries, out), queries.stride // F32.size
    job = Latent(heads=heads, keys=keys, queries=queries, stride=stride, tokens=tokens)
    plan.work.append(Work("attention", out, tasks(count_cuts, attend, op.cache.type), job, after=stored, alone=True))
    return out


def probe(op: ops.LatentAttention, samples: Samples) -> ops.Op:
    return kv_cache.probe(op.cache, samples)
