"""The tensors that a forward pass asks for, by GGUF's names and with their shapes. No other list of them exists."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from minillm.arch.adapters import Adapters, LowRank
from minillm.arch.spec import AttentionSpec, LayerSpec, ModelSpec
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.program import Add, Affine, CacheType, Embed, ExpertMatmul, Matmul, Norm, Op, Program, Route
from minillm.quant.formats import FAST_TYPES
from minillm.quant.types import TensorType
from minillm.quant.weights import Floats, Weights

TensorShape = tuple[int, ...]  # in GGUF's order: columns, then rows
Layer = Callable[[Op, "Parameters"], Op]


class FileTensors:
    """Refuses a tensor that is absent, or has a wrong shape or a type that cannot be run."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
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
        if tensor.type.name not in FAST_TYPES:
            raise ModelError(f"tensor {name!r} has type {tensor.type.name}, which minillm cannot run")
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
    terms: tuple[LowRank, ...] = ()  # the adapters'
    product: type[Matmul] = Matmul

    def __call__(self, x: Op) -> Op:
        base = scaled(self.product(x, self.weights), self.scale, self.bias)
        return reduce(Add, (term(x) for term in self.terms), base)

    def take(self, rows: slice | NDArray[np.integer]) -> "Linear":
        bias = None if self.bias is None else self.bias[rows]
        terms = tuple(term.take(rows) for term in self.terms)
        return replace(self, weights=self.weights.take(rows), bias=bias, terms=terms)

    def of_pair(self, first: Op, second: Op) -> Op:
        """Of two equally wide inputs side by side, each of which meets its own half of the columns."""
        halves = (each.copy() for each in np.array_split(self.weights.read(), 2, axis=1))
        left, right = (replace(self.weights, columns=first.width, data=data, mapping=None) for data in halves)
        return scaled(Add(Matmul(first, left), Matmul(second, right)), self.scale, self.bias)

    def split(self, *widths: int) -> list["Linear"]:
        return [self.take(slice(start, stop)) for start, stop in pairwise(accumulate(widths, initial=0))]


@dataclass(frozen=True)
class ExpertLinear:
    """A projection for each expert."""

    experts: tuple[Weights, ...]
    scales: Floats | None = None
    biases: Floats | None = None
    terms: tuple[LowRank, ...] = ()

    def __call__(self, x: Op, route: Route) -> Op:
        base: Op = ExpertMatmul(x, route, self.experts, self.scales, self.biases)
        return reduce(Add, (term(x, route) for term in self.terms), base)

    def take(self, rows: slice) -> "ExpertLinear":
        biases = None if self.biases is None else self.biases[:, rows]
        terms = tuple(term.take(rows) for term in self.terms)
        return ExpertLinear(tuple(each.take(rows) for each in self.experts), self.scales, biases, terms)


@dataclass(frozen=True)
class Parameters:
    """The tensors and settings of a model, or of one of its layers. Sizes are columns, then rows."""

    tensors: FileTensors | Outlines
    spec: ModelSpec
    cache_type: CacheType = "f16"
    adapters: Adapters = field(default_factory=Adapters)
    index: int = -1  # of the layer
    _streams: list[Op] = field(default_factory=list)
    _hidden: list[Op] = field(default_factory=list)

    def program(self) -> Program:
        return Program(self.spec.forward(self), self._streams, *self._hidden)

    def offer_hidden(self, x: Op) -> None:
        """These are the rows that a prediction head goes on from."""
        self._hidden[:] = [x]

    def stack(self, x: Op, layer: Layer) -> Op:
        """Take the residual stream through every layer. Between any two, the program can be split."""
        for index in range(len(self.spec.layers)):
            self._streams.append(x)
            x = layer(x, replace(self, index=index))
        return x

    @property
    def model(self) -> "Parameters":
        return replace(self, index=-1)

    @property
    def layer(self) -> LayerSpec:
        return self.spec.layers[self.index]

    @property
    def attention(self) -> AttentionSpec:
        return cast(AttentionSpec, self.layer.mixer)

    @property
    def prefix(self) -> str:
        return f"blk.{self.index}." if self.index >= 0 else ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors.present

    def matrix(self, name: str, *shape: int) -> Weights:
        return self.adapters.replaced(self.prefix + name, shape, self.tensors.take(self.prefix + name, shape))

    def tied(self, name: str, table: str, *shape: int) -> Linear:
        """A projection that has a table's weights. As in PEFT, an adapter of either leaves the other alone."""
        weights = self.tensors.take(f"{self.prefix}{table}.weight", shape)
        return self.adapted(name, Linear(self.adapters.replaced(f"{self.prefix}{name}.weight", shape, weights)))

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
        return Norm(x, self.vector(f"{name}.weight", size or x.width), self.spec.epsilon)

    def layer_norm(self, name: str, x: Op) -> Op:
        gain, bias = (self.vector(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return Affine(Norm(x, gain, self.spec.epsilon, centred=True), bias=bias)

    def small_table(self, name: str, columns: int, rows: int) -> Weights:
        """Copied out of the file, since every token reads it."""
        return self.matrix(f"{name}.weight", columns, rows).take(np.arange(rows))

    def terms(self, name: str, *shape: int) -> tuple[LowRank, ...]:
        return self.adapters.terms(f"{self.prefix}{name}.weight", shape)

    def adapted(self, name: str, linear: Linear) -> Linear:
        """An adapter may name a projection that the file holds within another tensor."""
        return replace(linear, terms=linear.terms + self.terms(name, linear.weights.columns, linear.weights.rows))

    def embed(self, name: str, width: int = 0) -> Op:
        """Each token's row of a table."""
        table = self.matrix(f"{name}.weight", width or self.spec.width, self.spec.vocabulary)
        terms = self.adapters.terms(table.name, (table.columns, table.rows), table=True)
        return reduce(Add, (Matmul(Embed(term.a[0]), term.b[0]) for term in terms), cast(Op, Embed(table)))

    def linear(self, name: str, columns: int, rows: int, scalable: bool = True) -> Linear:
        weights = self.matrix(f"{name}.weight", columns, rows)
        scale = self.multiplier(f"{name}.scale") if scalable else 1.0
        return self.adapted(name, Linear(weights, scale, self.optional(f"{name}.bias", rows)))

    def experts(self, name: str, columns: int, rows: int, count: int) -> ExpertLinear:
        """Stacked in one tensor, or in old files a tensor each."""
        terms = self.terms(f"{name}_exps", columns, rows, count)
        if f"{name}.0.weight" in self:
            apart = tuple(self.matrix(f"{name}.{i}.weight", columns, rows) for i in range(count))
            return ExpertLinear(apart, terms=terms)
        stack, bias = self.matrix(f"{name}_exps.weight", columns, rows, count), f"{name}_exps.bias"
        return ExpertLinear(
            stack.stack(count),
            self.optional(f"{name}_exps.scale", count),
            self.matrix(bias, rows, count).to_floats().copy() if bias in self else None,
            terms,
        )

    def gate_and_up_experts(self, columns: int, rows: int, count: int) -> list[ExpertLinear]:
        """A file holds them apart, or stacked within each expert."""
        if "ffn_gate_up_exps.weight" not in self:
            return [self.experts(name, columns, rows, count) for name in ("ffn_gate", "ffn_up")]
        both = self.experts("ffn_gate_up", columns, 2 * rows, count)
        return [
            replace(part, terms=part.terms + self.terms(name, columns, rows, count))
            for name, part in (("ffn_gate_exps", both.take(slice(rows))), ("ffn_up_exps", both.take(slice(rows, None))))
        ]

    def project(self, name: str, x: Op, rows: int) -> Op:
        return self.linear(name, x.width, rows)(x)

    def linears(self, fused: str, columns: int, optional: Container[str] = (), **rows: int) -> dict[str, Linear]:
        """Projections of one input, which a file holds apart or stacked in the tensor `fused`."""
        if f"{fused}.weight" not in self:
            held = [name for name in rows if name not in optional or f"{name}.weight" in self]
            return {name: self.linear(name, columns, rows[name]) for name in held}
        parts = map(self.adapted, rows, self.linear(fused, columns, sum(rows.values())).split(*rows.values()))
        return {
            name: replace(part, bias=self.vector(f"{name}.bias", rows[name])) if f"{name}.bias" in self else part
            for name, part in zip(rows, parts, strict=True)
        }


class Target(NamedTuple):
    """The model that a prediction head guesses for."""

    model: Parameters
    program: Program
