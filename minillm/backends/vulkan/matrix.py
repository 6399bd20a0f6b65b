"""What a program keeps on the device for good: small vectors, and the matrices that `shaders/repack.comp` packs."""

from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from minillm import program as ops
from minillm.backends.vulkan.device import Arena, Device, Region
from minillm.backends.vulkan.dispatch import Copy, Dispatch, run_once, upload
from minillm.backends.vulkan.layout import layout_of, repacking_steps
from minillm.backends.vulkan.spirv import Kernel
from minillm.program import Program
from minillm.quant.weights import Floats, Weights
from minillm.rounding import ceil_div, round_up

_REPACK = Kernel("repack", (128,))
_BLOCK_BYTES = 256 << 20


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


def _identity(tensor: Weights) -> tuple[int, tuple[int, ...], str]:
    """Tied tensors are the same bytes, though not always the same object."""
    return tensor.data.ctypes.data, tensor.data.shape, tensor.type.name


def _bytes(tensor: Weights) -> int:
    return layout_of(tensor.type.name).bytes(tensor.rows, tensor.columns)


def _has_affine(op: ops.ExpertMatmul) -> bool:
    return op.scales is not None or op.biases is not None


def packed_bytes(program: Program) -> int:
    plain = [op.table for op in program.ops if isinstance(op, ops.Embed)]
    plain += [op.weights for op in program.ops if isinstance(op, ops.Matmul)]
    stacks = [op for op in program.ops if isinstance(op, ops.ExpertMatmul)]
    routed = sum(len(op.experts) * (_bytes(op.experts[0]) + 8 * op.experts[0].rows * _has_affine(op)) for op in stacks)
    return routed + sum(map(_bytes, {_identity(tensor): tensor for tensor in plain}.values()))


def _affine_table(matmuls: Sequence[ops.ExpertMatmul], stack: Matrix) -> Floats:
    """(experts, quads, scale or bias, 4), for rows that the matmuls take in turn."""
    table = np.zeros((2, stack.experts, round_up(stack.rows, 4)), np.float32)
    for index, op in enumerate(matmuls):
        scales, biases = table[:, :, index : stack.rows : len(matmuls)]
        scales[:] = 1 if op.scales is None else op.scales[:, None]
        biases[:] = 0 if op.biases is None else op.biases
    return table.reshape(2, stack.experts, -1, 4).transpose(1, 2, 0, 3)


class Constants:
    """Uploads each thing when it is first asked for. The program must outlive it."""

    def __init__(self, device: Device, program: Program) -> None:
        self._device = device
        self._arena = Arena(device, min(_BLOCK_BYTES, packed_bytes(program) + (1 << 20)))
        self._matrices: dict[object, Matrix] = {}
        self._stacks: dict[object, tuple[Matrix, Region | None]] = {}
        self._vectors: dict[int, Region] = {}

    def matrix(self, tensors: Sequence[Weights], interleaved: bool = False) -> Matrix:
        key = (*map(_identity, tensors), interleaved)
        if key not in self._matrices:
            self._matrices[key] = self._pack(tensors, interleaved)
        return self._matrices[key]

    def stack(self, *matmuls: ops.ExpertMatmul) -> tuple[Matrix, Region | None]:
        """The experts, with the matmuls' rows interleaved; and their scales and biases, if they have any."""
        if matmuls not in self._stacks:
            tensors = [tensor for expert in zip(*(op.experts for op in matmuls), strict=True) for tensor in expert]
            stack, affine = self._pack(tensors, True, len(matmuls[0].experts)), None
            if any(map(_has_affine, matmuls)):
                table = _affine_table(matmuls, stack)
                affine = upload(self._device, table, self._arena.take(table.nbytes))
            self._stacks[matmuls] = stack, affine
        return self._stacks[matmuls]

    def _pack(self, tensors: Sequence[Weights], interleaved: bool, experts: int = 1) -> Matrix:
        """A large matrix gets buffers of its own size, since it could leave half of a shared block unused."""
        large = sum(map(_bytes, tensors)) > _BLOCK_BYTES // 8
        return Matrix(self._device, Arena(self._device, 0) if large else self._arena, tensors, interleaved, experts)

    def vector(self, values: Floats | None) -> Region | None:
        if values is not None and id(values) not in self._vectors:
            region = self._arena.take(4 * values.size)
            self._vectors[id(values)] = upload(self._device, values.astype(np.float32), region)
        return self._vectors.get(id(values))
