"""What a program keeps on the device for good: packed matrices, small vectors and RoPE tables."""

from collections.abc import Sequence

import numpy as np

from minillm import program as ops
from minillm.backends.vulkan.device import Arena, Buffer, Device, Region
from minillm.backends.vulkan.dispatch import upload
from minillm.backends.vulkan.layout import Matrix, layout_of
from minillm.program import Program
from minillm.quant.weights import Floats, Weights

_BLOCK_BYTES = 256 << 20


def _identity(tensor: Weights) -> tuple[int, tuple[int, ...], str]:
    """Tied tensors are the same bytes, though not always the same object."""
    return tensor.data.ctypes.data, tensor.data.shape, tensor.type.name


def packed_bytes(program: Program) -> int:
    tables = [op.table for op in program.ops if isinstance(op, ops.Embed)]
    tensors = {_identity(tensor): tensor for tensor in tables + program.matrices}.values()
    return sum(layout_of(t.fast_type.name).bytes(t.rows, t.columns) for t in tensors)


class Constants:
    """Uploads each thing when it is first asked for. The program must outlive it."""

    def __init__(self, device: Device, program: Program) -> None:
        self._device = device
        self._arena = Arena(device, min(_BLOCK_BYTES, packed_bytes(program) + (1 << 20)))
        self._matrices: dict[object, Matrix] = {}
        self._vectors: dict[int, Region] = {}
        self._turns: dict[ops.Rotation, tuple[int, Region]] = {}

    def matrix(self, tensors: Sequence[Weights], interleaved: bool = False) -> Matrix:
        key = (*map(_identity, tensors), interleaved)
        if key not in self._matrices:
            fast = [tensor.in_fast_type() for tensor in tensors]
            self._matrices[key] = Matrix(self._device, self._arena, fast, interleaved)
        return self._matrices[key]

    def vector(self, values: Floats | None) -> Region | None:
        if values is not None and id(values) not in self._vectors:
            self._vectors[id(values)] = upload(
                self._device, values.astype(np.float32), self._arena.take(4 * values.size)
            )
        return self._vectors.get(id(values))

    def turns(self, rotation: ops.Rotation, positions: int) -> Region:
        """The table grows with use. Earlier recordings keep the shorter ones alive."""
        if self._turns.get(rotation, (0,))[0] < positions:
            table = rotation.table(np.arange(positions)).astype(np.float32)
            self._turns[rotation] = positions, upload(self._device, table, Buffer(self._device, table.nbytes).whole())
        return self._turns[rotation][1]
