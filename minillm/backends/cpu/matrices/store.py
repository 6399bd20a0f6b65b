"""A program's matrices, packed for the tiles. Planning only asks for them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel, Operand
from minillm.backends.cpu.matrices import disk
from minillm.backends.cpu.matrices.layout import STREAMS
from minillm.backends.cpu.matrices.packing import pack
from minillm.backends.cpu.memory import address, allocate
from minillm.backends.cpu.native.team import Team
from minillm.backends.cpu.schedule import for_rows
from minillm.quant.packed import packed_type
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.rounding import round_up

_PACKED_AT_ONCE = 4 << 20  # bytes; this much of the file is in memory beside its packed copy
_STAGGER = 4096 // STREAMS  # bytes; an L1 cache's sets repeat every 4,096


class Matrix(NamedTuple):
    type: str
    m: int
    k: int
    panel_bytes: int
    data: np.ndarray  # panel p is in part p % STREAMS; rows of zeros pad the last ones

    @classmethod
    def over(cls, data: np.ndarray, isa: Isa, type_name: str, m: int, k: int) -> "Matrix":
        return cls(type_name, m, k, isa.lanes * packed_type(type_name).row_bytes(k), data)

    @property
    def blocks(self) -> int:
        return self.k // TYPES[self.type].block_size


def packed_size(isa: Isa, type_name: str, m: int, k: int) -> int:
    """Each part is padded, so that the streams do not run through the same cache sets side by side."""
    part = round_up(m, isa.row_multiple) * packed_type(type_name).row_bytes(k) // STREAMS
    return STREAMS * (part + (_STAGGER - part) % (2 * _STAGGER))


class WeightStore:
    def __init__(self, team: Team, matrices: Sequence[Weights], saved: bool = True) -> None:
        self.isa, self._team = team.library.isa, team
        self.packed: dict[Weights, Matrix] = {}
        self._sizes = {w: packed_size(self.isa, w.type.name, w.rows, w.columns) for w in matrices}
        in_files = [weights for weights in self._sizes if weights.mapping]
        size = sum(map(self._sizes.__getitem__, in_files))
        if saved and disk.LEAST_BYTES <= size < disk.bound():
            entry = disk.Entry(in_files, size, team.library.fingerprint, team.threads)
            if (stored := entry.load()) is None and entry.save(self._pack(in_files)):
                self.packed.clear()  # frees this copy before the shared one is mapped
                stored = entry.load()
            if stored is not None:
                self._lay_out(in_files, stored)
        self._pack([weights for weights in self._sizes if weights not in self.packed])

    def _lay_out(self, matrices: list[Weights], region: np.ndarray) -> None:
        for weights in matrices:
            data, region = region[: self._sizes[weights]], region[self._sizes[weights] :]
            self.packed[weights] = Matrix.over(data, self.isa, weights.type.name, weights.rows, weights.columns)

    def _pack(self, matrices: list[Weights]) -> np.ndarray:
        """Into one region, in the order given."""
        region = allocate(sum(map(self._sizes.__getitem__, matrices)), dense=True)
        waiting = defaultdict[str, list](list)
        self._lay_out(matrices, region)
        for weights in matrices:
            matrix, row_bytes = self.packed[weights], weights.type.row_bytes(weights.columns)
            at_once = round_up(1 + _PACKED_AT_ONCE // row_bytes, self.isa.row_multiple)
            for first in range(0, weights.rows, at_once):
                waiting[matrix.type].append((weights.take(slice(first, first + at_once)), matrix, first))
                if sum(piece.data.nbytes for piece, _, _ in waiting[matrix.type]) > _PACKED_AT_ONCE // 4:
                    _pack_rows(self._team, waiting[matrix.type])
        for pieces in filter(None, waiting.values()):
            _pack_rows(self._team, pieces)
        return region


def _pack_rows(team: Team, pieces: list[tuple[Weights, Matrix, int]]) -> None:
    """Pieces of one type in one call, each from a row of its matrix on."""
    lanes, padded, table = team.library.isa.lanes, [], []
    for source, target, first_row in pieces:
        data = source.read()
        padded.append(np.pad(data, ((0, -source.rows % lanes), (0, 0))) if source.rows % lanes else data)
        panels, size = np.arange(len(padded[-1]) // lanes), lanes * source.data.shape[1]
        place, stream = np.divmod(first_row // lanes + panels, STREAMS)
        starts = address(target.data) + stream * (len(target.data) // STREAMS) + place * target.panel_bytes
        table.append([starts, address(padded[-1]) + panels * size, np.full(len(panels), target.blocks)])
    out, rows, blocks = (Operand(0, 1, np.concatenate(column)) for column in zip(*table, strict=True))
    for_rows(team, sum(map(len, padded)) // lanes, Kernel(pack, (target.type,)), out=out, rows=rows, blocks=blocks)
    pieces.clear()
