"""The tensors that the decoder asks for, by GGUF's names and with their shapes. No other list of them exists."""

from collections.abc import Container
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.program import Affine, ExpertMatmul, Matmul, Norm, Op, Route
from minillm.quant.formats import FAST_TYPES
from minillm.quant.types import TensorType
from minillm.quant.weights import Floats, Weights

TensorShape = tuple[int, ...]  # in GGUF's order: columns, then rows


class FileTensors:
    """Refuses a tensor that is absent, or has a wrong shape or a type that cannot be run."""

    def __init__(self, file: GgufFile) -> None:
        self._file, self._runnable = file, set(FAST_TYPES)
        self.present: Container[str] = file.tensors
        self.taken: dict[str, Weights] = {}

    def take(self, name: str, shape: TensorShape) -> Weights:
        if not (tensor := self._file.tensors.get(name)):
            architecture = self._file.metadata.text("general.architecture")
            raise ModelError(f"this {architecture} model has no tensor {name!r}; the file is incomplete")
        if tuple(tensor.shape) + (1,) * (4 - len(tensor.shape)) != shape + (1,) * (4 - len(shape)):
            raise ModelError(
                f"tensor {name!r} has shape {list(tensor.shape)}, but the model's metadata calls for {list(shape)}"
            )
        if tensor.type.name not in self._runnable:
            tensor.weights().take(slice(1)).to_floats()  # refuses a type that the general route cannot read
            self._runnable.add(tensor.type.name)
        return self.taken.setdefault(name, tensor.weights())


class Outlines:
    """Notes the shapes that are asked for, and gives weights that take no memory."""

    def __init__(self, present: Container[str]) -> None:
        self.present = present
        self.shapes: dict[str, TensorShape] = {}

    def take(self, name: str, shape: TensorShape) -> Weights:
        self.shapes[name] = shape
        return _Ones(name, TensorType(-1, "outline", 1, 0), shape[0], np.empty((prod(shape[1:]), 0), np.uint8))


class _Ones(Weights):
    def to_floats(self) -> Floats:
        return np.ones((self.rows, self.columns), np.float32)


def scaled(x: Op, scale: float, bias: Floats | None = None) -> Op:
    return x if scale == 1 and bias is None else Affine(x, scale, bias)


@dataclass(frozen=True)
class Linear:
    """A projection. Calling it gives the operations."""

    weights: Weights
    scale: float = 1.0
    bias: Floats | None = None

    def __call__(self, x: Op) -> Op:
        return scaled(Matmul(x, self.weights), self.scale, self.bias)

    def take(self, rows: slice | NDArray[np.integer]) -> "Linear":
        return Linear(self.weights.take(rows), self.scale, None if self.bias is None else self.bias[rows])

    def split(self, *widths: int) -> list["Linear"]:
        return [self.take(slice(start, stop)) for start, stop in pairwise(accumulate(widths, initial=0))]


@dataclass(frozen=True)
class ExpertLinear:
    """A projection for each expert."""

    experts: tuple[Weights, ...]
    scales: Floats | None = None
    biases: Floats | None = None

    def __call__(self, x: Op, route: Route) -> Op:
        return ExpertMatmul(x, route, self.experts, self.scales, self.biases)

    def take(self, rows: slice) -> "ExpertLinear":
        biases = None if self.biases is None else self.biases[:, rows]
        return ExpertLinear(tuple(each.take(rows) for each in self.experts), self.scales, biases)


@dataclass(frozen=True)
class Parameters:
    """The tensors of a model, or of one layer. Sizes are columns, then rows."""

    tensors: FileTensors | Outlines
    epsilon: float
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors.present

    def layer(self, index: int) -> "Parameters":
        return replace(self, prefix=f"blk.{index}.")

    def matrix(self, name: str, *shape: int) -> Weights:
        return self.tensors.take(self.prefix + name, shape)

    def vector(self, name: str, size: int) -> Floats:
        return self.matrix(name, size).to_floats().flatten()

    def optional(self, name: str, size: int) -> Floats | None:
        return self.vector(name, size) if name in self else None

    def multiplier(self, name: str) -> float:
        return float(self.vector(name, 1)[0]) if name in self else 1.0

    def taps(self, name: str, count: int, width: int) -> Floats:
        """A convolution's weights, one row a tap."""
        return self.matrix(f"{name}.weight", count, width).to_floats().T.copy()

    def norm(self, name: str, x: Op, size: int = 0) -> Op:
        """Over each head of this size, or by default the whole row."""
        return Norm(x, self.vector(f"{name}.weight", size or x.width), self.epsilon)

    def linear(self, name: str, columns: int, rows: int, scalable: bool = True) -> Linear:
        weights = self.matrix(f"{name}.weight", columns, rows)
        return Linear(
            weights, self.multiplier(f"{name}.scale") if scalable else 1.0, self.optional(f"{name}.bias", rows)
        )

    def experts(self, name: str, columns: int, rows: int, count: int) -> ExpertLinear:
        """Stacked in one tensor, or in old files a tensor each."""
        if f"{name}.0.weight" in self:
            return ExpertLinear(tuple(self.matrix(f"{name}.{i}.weight", columns, rows) for i in range(count)))
        stack, bias = self.matrix(f"{name}_exps.weight", columns, rows, count), f"{name}_exps.bias"
        return ExpertLinear(
            tuple(stack.take(slice(i * rows, (i + 1) * rows)) for i in range(count)),
            self.optional(f"{name}_exps.scale", count),
            self.matrix(bias, rows, count).to_floats().copy() if bias in self else None,
        )

    def project(self, name: str, x: Op, rows: int) -> Op:
        return self.linear(name, x.width, rows)(x)

    def linears(self, fused: str, columns: int, optional: Container[str] = (), **rows: int) -> dict[str, Linear]:
        """Projections of one input, which a file holds apart or stacked in the tensor `fused`."""
        if f"{fused}.weight" not in self:
            held = [name for name in rows if name not in optional or f"{name}.weight" in self]
            return {name: self.linear(name, columns, rows[name]) for name in held}
        parts = zip(rows, self.linear(fused, columns, sum(rows.values())).split(*rows.values()), strict=True)
        return {
            name: replace(part, bias=self.vector(f"{name}.bias", rows[name])) if f"{name}.bias" in self else part
            for name, part in parts
        }
