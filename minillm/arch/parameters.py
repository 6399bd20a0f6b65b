"""A file's tensors as operations, by the names that GGUF gives them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from minillm.program import Affine, Matmul, Norm, Op
from minillm.quant.weights import Floats, Weights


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
class Parameters:
    """The checked tensors of a model, or of one layer."""

    tensors: Mapping[str, Weights]
    epsilon: float
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def __getitem__(self, name: str) -> Weights:
        return self.tensors[self.prefix + name]

    def layer(self, index: int) -> "Parameters":
        return replace(self, prefix=f"blk.{index}.")

    def vector(self, name: str) -> Floats:
        return self[name].to_floats().flatten()

    def scalar(self, name: str) -> float:
        """An optional multiplier."""
        return float(self.vector(name)[0]) if name in self else 1.0

    def taps(self, name: str) -> Floats:
        """A convolution's weights, one row a tap."""
        return self[f"{name}.weight"].to_floats().T.copy()

    def norm(self, name: str, x: Op) -> Op:
        return Norm(x, self.vector(f"{name}.weight"), self.epsilon)

    def linear(self, name: str) -> Linear:
        return self._biased(name, Linear(self[f"{name}.weight"], self.scalar(f"{name}.scale")))

    def linears(self, fused: str, **widths: int) -> dict[str, Linear]:
        """Those of the named projections that the file holds, apart or stacked in the tensor `fused`."""
        if f"{fused}.weight" not in self:
            return {name: self.linear(name) for name in widths if f"{name}.weight" in self}
        parts = self.linear(fused).split(*widths.values())
        return {name: self._biased(name, part) for name, part in zip(widths, parts, strict=True)}

    def _biased(self, name: str, linear: Linear) -> Linear:
        return replace(linear, bias=self.vector(f"{name}.bias")) if f"{name}.bias" in self else linear
