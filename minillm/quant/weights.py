"""A matrix as a GGUF file stores it."""

import mmap
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from minillm.errors import ModelError
from minillm.quant.mapping import MappedFile
from minillm.quant.types import TYPES, TensorType

Floats = NDArray[np.float32]
_PAGE_TABLE_SPAN = 2 << 20
# The value of each code, in the types that gguf 0.19 cannot decode.
_LEVELS = {"Q1_0": (-1, 1), "Q2_0": (-1, 0, 1, 2)}


@dataclass(frozen=True, eq=False)
class Weights:
    """`rows` x `columns` weights. A vector has one row, and further dimensions are folded into the rows."""

    name: str
    type: TensorType
    columns: int
    data: NDArray[np.uint8]  # (rows, row bytes), C-contiguous
    mapping: MappedFile | None = None  # the file that `data` lies in

    def __post_init__(self) -> None:
        # Kernels have no bounds checks, and trust this.
        whole_blocks = self.columns > 0 and self.columns % self.type.block_size == 0
        if not whole_blocks or self.data.shape[1:] != (self.type.row_bytes(self.columns),) or not self.rows:
            raise ModelError(f"tensor {self.name!r}: rows of {self.columns} are not whole {self.type.name} blocks")
        assert self.data.flags.c_contiguous

    @classmethod
    def from_floats(cls, values: NDArray[np.floating], type_name: str = "F32", name: str = "") -> "Weights":
        """Round a matrix to any type that the gguf package can write."""
        data: NDArray = np.ascontiguousarray(np.atleast_2d(values), np.float32)
        if type_name != "F32":
            import gguf

            data = gguf.quantize(data, gguf.GGMLQuantizationType[type_name])
        return cls(name, TYPES[type_name], values.shape[-1], data.view(np.uint8))

    @property
    def rows(self) -> int:
        return len(self.data)

    def take(self, rows: slice | NDArray[np.integer]) -> "Weights":
        """Some of the rows: a view for a slice, a copy for indices."""
        return replace(self, data=self.data[rows], mapping=self.mapping if isinstance(rows, slice) else None)

    def stack(self, count: int) -> tuple["Weights", ...]:
        """As so many matrices of equal height."""
        height = self.rows // count
        return tuple(self.take(slice(first, first + height)) for first in range(0, self.rows, height))

    def to_floats(self) -> Floats:
        """The exact values, from the gguf package if it has the type, and by no code that the kernels share."""
        if self.type.name == "F32":
            return self.data.view(np.float32)
        if self.type.name in _LEVELS:
            return _from_levels(self.data, self.type).reshape(self.rows, self.columns)
        import gguf

        try:
            with np.errstate(all="ignore"):
                return gguf.dequantize(self.data, gguf.GGMLQuantizationType(self.type.id))
        except (NotImplementedError, ValueError):
            raise ModelError(f"tensor {self.name!r} has type {self.type.name}, which minillm cannot run") from None

    def read(self) -> NDArray[np.uint8]:
        """The bytes, for a reader that keeps its own copy. Pages of the mapping would stay beside that."""
        if self.mapping is None:
            return self.data
        data = np.empty_like(self.data)
        self.mapping.read_rows(self.mapping.offset_of(self.data), [0], data.reshape(1, -1))
        return data

    def release(self) -> None:
        """Drop the file's pages from this process where the system can. Reading them again still works."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            start = self.mapping.offset_of(self.data)
            before = start % _PAGE_TABLE_SPAN  # a fault maps the neighbouring pages too
            self.mapping.madvise(mmap.MADV_DONTNEED, start - before, before + self.data.nbytes)


def _from_levels(data: NDArray[np.uint8], kind: TensorType) -> Floats:
    """A block is an f16 scale, and then its codes in order, from the lowest bits of each byte."""
    blocks, levels = data.reshape(-1, kind.block_bytes), np.array(_LEVELS[kind.name], np.float32)
    shifts = np.arange(0, 8, len(levels).bit_length() - 1, dtype=np.uint8)
    codes = (blocks[:, 2:, None] >> shifts).reshape(len(blocks), -1) % len(levels)
    with np.errstate(all="ignore"):
        return blocks[:, :2].view(np.float16) * levels[codes]
