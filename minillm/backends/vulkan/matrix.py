"""Matrices on the device, which `shaders/repack.comp` makes of a file's rows."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from minillm.backends.vulkan.device import Arena, Device, Region
from minillm.backends.vulkan.dispatch import Copy, Dispatch, run_once
from minillm.backends.vulkan.layout import layout_of, repacking_steps
from minillm.backends.vulkan.spirv import Kernel
from minillm.quant.weights import Weights
from minillm.rounding import ceil_div, round_up

_REPACK = Kernel("repack", (128,))


class Part(NamedTuple):
    first_quad: int
    quads: int
    region: Region


class Matrix:
    """Tensors of one type and width, packed one below the other or, if `interleaved`, row by row in turn.

    A stack holds as many for each of its `experts`, one expert after another, and each expert starts on a quad.
    """

    def __init__(
        self, device: Device, arena: Arena, tensors: Sequence[Weights], interleaved: bool = False, experts: int = 1
    ) -> None:
        self.type, self.experts = tensors[0].type.name, experts
        self.layout = layout_of(self.type)
        heights = [tensor.rows for tensor in tensors[: len(tensors) // experts]]
        self.rows, self.columns = sum(heights), tensors[0].columns  # of one expert
        self.octets = ceil_div(self.columns, 8)
        self._words = self.layout.words(self.columns)
        *self._field_starts, quad_words = accumulate(self._words, initial=0)
        self.arguments = (quad_words, *self._field_starts[1:])  # as the shaders take them

        quads, most = experts * ceil_div(self.rows, 4), max(1, device.info.buffer_bytes // (16 * quad_words))
        counts = [(first, min(most, quads - first)) for first in range(0, quads, most)]
        self.parts = [Part(first, count, arena.take(count * 16 * quad_words)) for first, count in counts]

        step = len(heights) if interleaved else 1
        offsets = range(step) if interleaved else list(accumulate(heights[:-1], initial=0))
        starts = [expert * round_up(self.rows, 4) + offset for expert in range(experts) for offset in offsets]
        for part in self.parts:
            self._repack(device, part, list(zip(tensors, starts, strict=True)), step)

    def copied(self, device: Device, arena: Arena) -> "Matrix":
        twin = copy(self)
        twin.parts = [part._replace(region=arena.take(part.region.size)) for part in self.parts]
        run_once(device, [Copy(old.region, new.region) for old, new in zip(self.parts, twin.parts, strict=True)])
        return twin

    def _repack(self, device: Device, part: Part, placed: Sequence[tuple[Weights, int]], step: int) -> None:
        """Rows are staged in their packed order, so that one submission takes any number of small tensors."""
        layout = self.layout
        blocks = ceil_div(self.columns, layout.block_size)
        row_bytes = blocks * layout.block_bytes
        table, table_starts = repacking_steps(self.type)
        with device.lock:
            host, local = device.staging
            most = (host.size - table.size) // row_bytes
            for done in range(0, 4 * part.quads, most):
                count = min(most, 4 * part.quads - done)
                filled = host.part(0, table.size + count * row_bytes)
                filled.mapped[: table.size] = table
                staged = filled.mapped[table.size :].reshape(count, row_bytes)
                for tensor, start in placed:
                    _stage(tensor, staged, start - 4 * part.first_quad - done, step)
                dispatches = []
                fields = zip(layout.fields, self._words, self._field_starts, table_starts, strict=True)
                for (bits, integers, flip), words, start, table_start in fields:
                    numbers = (
                        *(count, row_bytes, layout.block_bytes),
                        *(bits, len(integers), blocks * len(integers), flip, len(integers and integers[0])),
                        *(words, start, self.arguments[0], done),
                    )
                    grid = (ceil_div(count * words, _REPACK.constants[0]), 1, 1)  # empty for an absent field
                    regions = (local.part(table.size), local.part(table_start), part.region)
                    dispatches.append(Dispatch(_REPACK, grid, regions, numbers))
                run_once(device, [Copy(filled, local)], dispatches)


def _stage(tensor: Weights, staged: np.ndarray, start: int, step: int) -> None:
    """Copy the rows that fall within `staged`, where row i belongs at start + i * step."""
    first, end = (max(0, ceil_div(edge - start, step)) for edge in (0, len(staged)))
    if first < min(end, tensor.rows):
        rows = tensor.take(slice(first, end))
        places, size = staged[start + first * step :: step][: rows.rows], rows.data.shape[1]
        places[:, :size] = rows.read()
        places[:, size:] = 0  # a row of floats need not be whole octets
