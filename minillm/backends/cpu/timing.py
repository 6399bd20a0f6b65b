"""Times matmul variants on cold weights."""

from collections.abc import Sequence

import numpy as np

from minillm.backends.cpu import records, roofline
from minillm.backends.cpu.kernels.layout import layout_of
from minillm.backends.cpu.matmuls import Matrix, pack, packed_size
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.records import FLOAT, LINE
from minillm.backends.cpu.schedule import Buffer, Schedule, Work
from minillm.backends.cpu.team import Team
from minillm.backends.cpu.variants import MOST_TILE_TOKENS, Variant
from minillm.picker.cost import Shape
from minillm.quant.random import random_weights
from minillm.rounding import round_up

_LEAST_WORK = 3e7  # multiply-adds in one timing, counting a weight's arrival as eight: 0.2 ms or so on two cores
_MOST_REPEATS = 32


class MatmulTimer:
    """Times variants, each on weights that have not been read for a long while."""

    def __init__(self, team: Team) -> None:
        self._team, self._rng = team, np.random.default_rng(0)
        self._weights, self._type_name, self._next = allocate(0), "", 0

    def _stock(self, type_name: str, size: int) -> None:
        if type_name != self._type_name or size > len(self._weights):
            sample = random_weights(type_name, self._team.library.isa.row_multiple, 4096, np.random.default_rng(0))
            panels = pack(self._team, [sample])[sample].data  # copies need not start on a block, as no result is read
            self._weights = allocate(round_up(max(roofline.COLD_BYTES, size), len(panels)), dense=True)
            self._weights.reshape(-1, len(panels))[:] = panels
            self._type_name, self._next = type_name, 0

    def time(self, shape: Shape, variants: Sequence[Variant], rounds: int) -> list[float]:
        isa, (type_name, m, n, k) = self._team.library.isa, shape
        layout, padded_rows = layout_of(isa, type_name), round_up(m, isa.row_multiple)
        size = packed_size(isa, type_name, m, k)
        self._stock(type_name, size)
        matrix = Matrix(type_name, m, k, self._weights[:size])
        inputs = Buffer(round_up(matrix.blocks * layout.input_block_bytes, LINE) + LINE)
        out = Buffer(padded_rows * FLOAT + LINE)
        for buffer in (inputs, out):  # ones are valid as codes, scales and sums, and values do not affect the time
            buffer.data = allocate((n + MOST_TILE_TOKENS) * buffer.stride)
            buffer.data.view(np.float32)[:] = 1

        repeats = int(np.clip(_LEAST_WORK * self._team.threads / (m * k * (n + 8)), 1, _MOST_REPEATS))
        choices, rows = np.zeros(n + 1, np.int64), np.array([0, n])
        fields = matrix.product(layout, out, inputs, 0, matrix.blocks) | {"choices": choices}
        work: list[Work] = []
        for _ in range(repeats):  # a stage each
            work.append(Work(records.MATMUL, "", rows, Buffer(0), fields, after=work[-1].out if work else None))
        schedule = Schedule(work, self._team.library, 1)
        products = schedule.details(records.PRODUCT)

        tiles = [variant.record(self._team.library) for variant in variants]
        seconds = np.zeros((rounds, len(variants)))
        # In a fixed order, a disturbance with the period of a round would hit the same variants every time.
        turns = [(round_, index) for round_ in range(rounds) for index in self._rng.permutation(len(variants))]
        for round_, index in [turns[0], *turns]:  # the first only wakes the threads
            choices[n] = address(tiles[index])
            for product in products:
                product["weights"] = self._cold_copy(size)
            seconds[round_, index] = self._team.time(0, schedule.stages, repeats) / repeats
        # A shared machine's speed drifts, so each time is compared within its own round. Its bursts only add time.
        pace = np.median(seconds / np.median(seconds, axis=0), axis=1, keepdims=True)
        return np.quantile(seconds / pace, 0.25, axis=0).tolist()

    def _cold_copy(self, size: int) -> int:
        start = self._next if self._next + size <= len(self._weights) else 0
        self._next = start + size
        return address(self._weights) + start
