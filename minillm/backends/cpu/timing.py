"""Measurements of the CPU: its limits when it does nothing else, and matmul variants on cold weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from minillm.backends.base import Limits
from minillm.backends.cpu.codegen import Isa, Kernel, Operand
from minillm.backends.cpu.codegen.flow import Pointer, Variable, loop
from minillm.backends.cpu.codegen.vector import F32, I8, I32, U8, Int, constant
from minillm.backends.cpu.matrices.blocking import Tiling
from minillm.backends.cpu.matrices.blocks import QUAD
from minillm.backends.cpu.matrices.choice import Choice, Variant
from minillm.backends.cpu.matrices.layout import layout_of
from minillm.backends.cpu.matrices.store import Matrix, WeightStore, packed_size
from minillm.backends.cpu.memory import LINE, address, allocate
from minillm.backends.cpu.native.team import Team
from minillm.backends.cpu.ops.matmul import product_work
from minillm.backends.cpu.schedule import Schedule, for_rows
from minillm.backends.cpu.step import Step
from minillm.backends.cpu.work import Buffer, Extent
from minillm.picker.cost import Shape
from minillm.quant.random import random_weights
from minillm.rounding import round_up

COLD_BYTES = 512 << 20  # more than a last-level cache holds
READ_PATTERNS = (1, 4, 8)  # streams that a thread reads side by side
_PAGE_BYTES = 4096
_MULTIPLY_ROUNDS = 80_000
DOTS_A_ROUND = 12  # independent sums, enough to hide the latency
_BYTES_IN_FLIGHT = 2048
_LEAST_WORK = 3e7  # multiply-adds in one timing, counting a weight's arrival as eight: 0.2 ms or so on two cores
_MOST_REPEATS = 32


def read(isa: Isa, streams: int, *, out: Pointer, source: Pointer, size: Int) -> None:
    """A line from each stream in turn: the fastest order found."""
    words = LINE // I32.size
    total = Variable(constant(0, I32, words))
    starts = [source + size // streams * stream for stream in range(streams)]
    for at in loop(size // streams, LINE):
        for start in starts:
            (start + at + _BYTES_IN_FLIGHT // streams).prefetch()
            total.set(total.get() + (start + at).load(I32, words))
    out.store(total.get().fold())


def multiply(isa: Isa, *, out: Pointer, source: Pointer, rounds: Int) -> None:
    activations, codes = source.load(I8, 4 * isa.lanes), Variable(source.load(U8, 4 * isa.lanes))
    sums = [Variable(isa.dot(None, codes.get(), activations)) for _ in range(DOTS_A_ROUND)]
    for _ in loop(rounds):
        for running in sums:
            codes.set(isa.pin(codes.get()) if isa.register_class else codes.get() + 1)  # or LLVM multiplies just once
            running.set(isa.pin(isa.dot(running.get(), codes.get(), activations)))
    for index, running in enumerate(sums):
        (out + index * 4 * isa.lanes).store(running.get())


class Roofline:
    def __init__(self, team: Team) -> None:
        self._team, self._pieces = team, 16 * team.threads
        # An odd number of pages staggers the streams over the cache's sets.
        self._piece_bytes = round_up(COLD_BYTES // self._pieces, 2 * _PAGE_BYTES) + _PAGE_BYTES
        self._source = allocate(self._pieces * self._piece_bytes, dense=True)
        self._source[:] = 1
        self._out = Operand(allocate(self._pieces * _PAGE_BYTES), _PAGE_BYTES)

    def read_rate(self, streams: int) -> float:
        """Bytes a second, in one try."""
        kernel, source = Kernel(read, (streams,)), Operand(self._source, self._piece_bytes)
        seconds = for_rows(self._team, self._pieces, kernel, out=self._out, source=source, size=source.stride)
        return len(self._source) / seconds

    def multiply_rate(self) -> float:
        """Multiply-adds a second, in one try."""
        kernel, rounds = Kernel(multiply), _MULTIPLY_ROUNDS
        seconds = for_rows(self._team, self._pieces, kernel, out=self._out, source=self._source, rounds=rounds)
        return self._pieces * rounds * DOTS_A_ROUND * QUAD * self._team.library.isa.lanes / seconds

    def limits(self, tries: int = 7) -> Limits:
        """The best of several tries, since a limit is what the machine can do when nothing interferes."""
        reads = [self.read_rate(streams) for _ in range(tries) for streams in READ_PATTERNS]
        return Limits(max(reads), max(self.multiply_rate() for _ in range(tries)))


class MatmulTimer:
    """Times variants, each on weights that have not been read for a long while."""

    def __init__(self, team: Team) -> None:
        self._team, self._rng = team, np.random.default_rng(0)
        self._weights, self._type_name, self._next = allocate(0), "", 0

    def _stock(self, type_name: str, size: int) -> None:
        if type_name != self._type_name or size > len(self._weights):
            sample = random_weights(type_name, self._team.library.isa.row_multiple, 4096, np.random.default_rng(0))
            panels = WeightStore(self._team, [sample]).packed[sample].data
            # Copies need not start on a block, as no result is read.
            self._weights = allocate(round_up(max(COLD_BYTES, size), len(panels)), dense=True)
            self._weights.reshape(-1, len(panels))[:] = panels
            self._type_name, self._next = type_name, 0

    def time(self, shape: Shape, variants: Sequence[Variant], rounds: int) -> list[float]:
        isa, (type_name, m, n, k) = self._team.library.isa, shape
        layout, padded_rows = layout_of(isa, type_name), round_up(m, isa.row_multiple)
        size = packed_size(isa, type_name, m, k)
        self._stock(type_name, size)
        matrix = Matrix.over(self._weights[:size], isa, type_name, m, k)
        inputs = Buffer(round_up(layout.input_bytes(k), 2 * LINE) + LINE)
        out = Buffer(padded_rows * F32.size + LINE)
        for buffer in (inputs, out):  # ones are valid as codes, scales and sums, and values do not affect the time
            buffer.data = allocate(n * buffer.stride)
            buffer.data.view(np.float32)[:] = 1

        repeats = int(np.clip(_LEAST_WORK * self._team.threads / (m * k * (n + 8)), 1, _MOST_REPEATS))
        choices = [Choice.cheapest([variant], np.ones((1, n + 1)), m, k) for variant in variants]
        choice = choices[0]._replace(variants=list(variants), by_tokens=choices[0].by_tokens.copy())
        tiling = choice.by_tokens[n].view(Tiling.dtype())
        step, tokens = Step(n, self._team.threads), np.array([(0, n)], Extent.dtype())
        work = [product_work(step, matrix, out, inputs, range(matrix.blocks), tokens, choice) for _ in range(repeats)]
        work = [replace(piece, out=None, alone=True) for piece in work]  # a stage each
        schedule = Schedule(work, self._team.library, 1)
        products = [schedule.written(piece.arguments) for piece in work]

        seconds = np.zeros((rounds, len(variants)))
        # In a fixed order, a disturbance with the period of a round would hit the same variants every time.
        turns = [(round_, index) for round_ in range(rounds) for index in self._rng.permutation(len(variants))]
        for round_, index in [turns[0], *turns]:  # the first only wakes the threads
            choice.by_tokens[n], tiling["tile"] = choices[index].by_tokens[n], index
            for product in products:
                product["weights"] = self._cold_copy(size)
            seconds[round_, index] = self._team.time(schedule.stages, repeats) / repeats
        # A shared machine's speed drifts, so each time is compared within its own round. Its bursts only add time.
        pace = np.median(seconds / np.median(seconds, axis=0), axis=1, keepdims=True)
        return np.quantile(seconds / pace, 0.25, axis=0).tolist()

    def _cold_copy(self, size: int) -> int:
        start = self._next if self._next + size <= len(self._weights) else 0
        self._next = start + size
        return address(self._weights) + start
