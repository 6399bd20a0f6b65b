"""A program's matrices, packed for the tiles, and the tile that the picker chose for each number of tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import Kernel, convert
from minillm.backends.cpu.kernels.layout import Layout
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.records import STREAMS
from minillm.backends.cpu.schedule import Buffer, Operand
from minillm.backends.cpu.team import Team
from minillm.backends.cpu.variants import Variant, k_slices
from minillm.picker.cost import CostModel
from minillm.progress import track
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.rounding import round_up

_PACKED_AT_ONCE = 16 << 20  # bytes; this much of the file is in memory beside its packed copy
_STAGGER = 4096 // STREAMS  # bytes; an L1 cache's sets repeat every 4,096


class Matrix(NamedTuple):
    type: str
    m: int
    k: int
    data: np.ndarray  # panel p is in part p % STREAMS; rows of zeros pad the last ones

    @property
    def blocks(self) -> int:
        return self.k // TYPES[self.type].block_size

    def product(self, layout: Layout, out: Buffer, inputs: Buffer, first: int, stop: int) -> dict[str, Any]:
        """The fields of a PRODUCT over blocks [first, stop) of k."""
        return {
            "out": out,
            "weights": Operand(self.data, offset=first * layout.panel_block_bytes),
            "inputs": Operand(inputs, offset=first * layout.input_block_bytes),
            "out_stride": out.stride,
            "panel_stride": len(self.data) // STREAMS,
            "panel_bytes": self.blocks * layout.panel_block_bytes,
            "input_stride": inputs.stride,
            "rows": self.m,
            "blocks": stop - first,
            "panel_block_bytes": layout.panel_block_bytes,
            "input_block_bytes": layout.input_block_bytes,
        }


def packed_size(isa: Isa, type_name: str, m: int, k: int) -> int:
    """Each part is padded, so that the streams do not run through the same cache sets side by side."""
    part = round_up(m, isa.row_multiple) * TYPES[type_name].row_bytes(k) // STREAMS
    return STREAMS * (part + (_STAGGER - part) % (2 * _STAGGER))


def pack(team: Team, matrices: Sequence[Weights]) -> dict[Weights, Matrix]:
    """Pack matrices into one region, in the order given."""
    isa = team.library.isa
    sizes = {w: packed_size(isa, w.fast_type.name, w.rows, w.columns) for w in matrices}
    region = allocate(sum(sizes.values()), dense=True)
    packed = {}
    slow = any(weights.type != weights.fast_type for weights in matrices)
    for weights, size in track(list(sizes.items()), "Converting weights to Q8_0") if slow else sizes.items():
        packed[weights] = Matrix(weights.fast_type.name, weights.rows, weights.columns, region[:size])
        region = region[size:]
        rows_at_once = round_up(1 + _PACKED_AT_ONCE // weights.fast_type.row_bytes(weights.columns), isa.row_multiple)
        for first in range(0, weights.rows, rows_at_once):
            _pack_rows(team, weights.take(slice(first, first + rows_at_once)).in_fast_type(), packed[weights], first)
    return packed


def _pack_rows(team: Team, source: Weights, target: Matrix, first_row: int) -> None:
    lanes, row_bytes = team.library.isa.lanes, source.data.shape[1]
    data = source.data if source.rows % lanes == 0 else np.pad(source.data, ((0, -source.rows % lanes), (0, 0)))
    place, stream = np.divmod(np.arange(first_row, first_row + len(data), lanes) // lanes, STREAMS)
    out = Operand(target.data, 1, stream * (len(target.data) // STREAMS) + place * lanes * row_bytes)
    rows = Operand(data, lanes * row_bytes)
    team.for_rows(len(data) // lanes, Kernel(convert.pack, (target.type,)), out=out, rows=rows, blocks=target.blocks)
    source.release()


class Matmuls:
    def __init__(
        self,
        team: Team,
        matrices: Sequence[Weights],
        offer: Callable[[str], list[Variant]],
        costs: CostModel,
        batch: int,
    ) -> None:
        self._team, self._offer, self._costs, self._batch = team, offer, costs, batch
        self.matrices = pack(team, matrices)
        self.kernels = {Kernel(convert.pack, (matrix.type,)) for matrix in self.matrices.values()}
        self._tiles: dict[Variant, np.ndarray] = {}
        self._choices: dict[tuple[str, int, int], np.ndarray] = {}

    def slice_count(self, matrix: Matrix) -> int:
        forced = self._offer(matrix.type)[0].split_k
        return min(matrix.blocks, forced if forced > 1 else k_slices(matrix.m, matrix.k))

    def choices(self, matrix: Matrix) -> np.ndarray:
        """The picker's TILE for each n, worked out once so that a step only looks it up."""
        shape = matrix.type, matrix.m, matrix.k
        if shape not in self._choices:
            variants, counts = self._offer(matrix.type), np.arange(self._batch + 1)
            picked = self._costs.pick(variants, matrix.m, counts, matrix.k, self._team.threads)
            self._choices[shape] = np.array([self._tile(variant) for variant in variants])[picked]
        return self._choices[shape]

    @cached_property
    def attention_tiles(self) -> dict[str, Any]:
        """For each number of queries, the narrowest F16 tile that takes them all."""
        variants = sorted(self._offer("F16"), key=lambda variant: variant.nr)
        most = variants[-1].nr
        tiles = [self._tile(next(v for v in variants if v.nr >= queries)) for queries in range(most + 1)]
        return {"tiles": np.array(tiles), "most_queries": most}

    def _tile(self, variant: Variant) -> int:
        if variant not in self._tiles:
            self._tiles[variant] = variant.record(self._team.library)
            self.kernels.add(variant.kernel)
        return address(self._tiles[variant])
