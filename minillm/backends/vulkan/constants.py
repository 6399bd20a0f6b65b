"""What a program keeps on the device for good: packed matrices and small vectors."""

from collections.abc import Sequence

import numpy as np

from minillm import program as ops
from minillm.backends.vulkan.device import Arena, Device, Region
from minillm.backends.vulkan.dispatch import upload
from minillm.backends.vulkan.layout import layout_of
from minillm.backends.vulkan.matrix import Matrix
from minillm.program import Program
from minillm.quant.weights import Floats, Weights
from minillm.rounding import round_up

_BLOCK_BYTES = 256 << 20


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
            self._vectors[id(values)] = upload(
                self._device, values.astype(np.float32), self._arena.take(4 * values.size)
            )
        return self._vectors.get(id(values))
