"""LoRA adapters: a matrix W acts as W + B A, where A and B are thin.

The terms are computed beside the matrix and never merged into it, since rounding to a quant would lose most of them.
An adapter may also hold a whole tensor, such as a retrained head, which takes the place of the model's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from minillm.errors import ModelError
from minillm.files.gguf import GgufFile, Tensor
from minillm.program import ExpertMatmul, Matmul, Op, Route
from minillm.quant.formats import FAST_TYPES
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats, Weights

MAX_RANK = 4096  # far above real adapters; it bounds the buffer between A and B
_LARGEST_F16 = 65504
_BLENDED_AT_ONCE = 1 << 20  # weights


@dataclass(frozen=True)
class LowRank:
    """What all the adapters add to one matrix, with their ranks side by side and their scales folded in."""

    a: tuple[Weights, ...]  # one for each expert, or only one
    b: tuple[Weights, ...]
    _narrowed: dict[Op, Op] = field(default_factory=dict)  # the parts of a fused projection share x A

    def __call__(self, x: Op, route: Route | None = None) -> Op:
        def times(x: Op, weights: tuple[Weights, ...]) -> Op:
            return ExpertMatmul(x, route, weights) if route else Matmul(x, weights[0])

        return times(self._narrowed.setdefault(x, times(x, self.a)), self.b)

    def take(self, rows: slice | NDArray[np.integer]) -> "LowRank":
        return replace(self, b=tuple(each.take(rows) for each in self.b))


class Adapter:
    """A GGUF adapter, as llama.cpp's converter writes it."""

    def __init__(self, file: GgufFile, name: str, scale: float = 1.0) -> None:
        self.file, self.name, self.scale = file, name, scale
        self.pairs: dict[str, tuple[Tensor, Tensor]] = {}  # A and B, by the name of the model's tensor
        self.whole = {name: tensor for name, tensor in file.tensors.items() if name.endswith((".weight", ".bias"))}
        try:
            self._read(file)
        except ModelError as error:
            raise ModelError(f"cannot use {name} as an adapter: {error}") from None

    def _read(self, file: GgufFile) -> None:
        metadata = file.metadata
        if (kind := metadata.text("general.type", "model")) != "adapter":
            raise ModelError(f"its general.type is {kind[:40]!r}")
        if (kind := metadata.text("adapter.type")) != "lora":
            raise ModelError(f"its adapter.type is {kind[:40]!r}, and minillm runs only 'lora'")
        if any(key.startswith("adapter.alora.") for key in metadata):
            raise ModelError("it is an activated LoRA (aLoRA), which minillm cannot run")
        self.architecture, self._alpha = metadata.text("general.architecture"), metadata.number("adapter.lora.alpha", 0)
        for name in (name for name in file.tensors if name not in self.whole):
            target, _, part = name.rpartition(".")
            if part not in ("lora_a", "lora_b"):
                raise ModelError(f"it holds {name!r}, which is no part of a plain LoRA")
            a, b = (file.tensors.get(f"{target}.{part}") for part in ("lora_a", "lora_b"))
            if not (a and b):
                raise ModelError(f"it holds {name!r} without the other half of the pair")
            self.pairs[target] = a, b
        if not file.tensors:
            raise ModelError("it holds no LoRA tensors")

    def replacement(self, name: str, shape: tuple[int, ...]) -> Weights:
        tensor = self.whole[name]
        if _squeezed(tensor.shape) != _squeezed(shape):
            shapes = f"its {name!r} has shape {list(tensor.shape)}, and the model's has shape {list(shape)}"
            if name in ("token_embd.weight", "output.weight") and tensor.shape[:1] == shape[:1]:
                raise ModelError(
                    f"the adapter {self.name} has a vocabulary of its own: {shapes}; merge it into its model, "
                    "and run that with the adapter's tokenizer"
                )
            raise ModelError(f"the adapter {self.name} is for another model: {shapes}")
        if tensor.type.name not in FAST_TYPES:
            raise ModelError(f"the adapter {self.name} holds {name!r} as {tensor.type.name}, which minillm cannot run")
        return tensor.weights()

    def factors(self, name: str, shape: tuple[int, ...], table: bool) -> tuple[Floats, Floats]:
        """A as (experts, rank, columns) and B as (experts, rows, rank), whose product has the scale in it.

        A table is a matrix from tokens to their embeddings, and the file holds its A with one row a token.
        """
        a, b = self.pairs[name]
        (columns, rows, experts), rank = (*shape, 1)[:3], b.shape[0]
        fitting = [(rank, rows), (rank, columns)] if table else [(columns, rank, experts), (rank, rows, experts)]
        if [_squeezed(a.shape), _squeezed(b.shape)] != [*map(_squeezed, fitting)]:
            meant = (b.shape[1:2] + a.shape[1:] if table else a.shape[:1] + b.shape[1:]) or (1,)
            raise ModelError(
                f"the adapter {self.name} is for another model: its {name!r} has shape {list(meant)} (A is "
                f"{list(a.shape)} and B {list(b.shape)}), and the model's has shape {list(shape)}"
            )
        if rank > MAX_RANK:
            raise ModelError(f"the adapter {self.name} has rank {rank:,} at {name!r}, and the limit is {MAX_RANK:,}")
        scale = self.scale * (self._alpha / rank if self._alpha else 1)  # as in llama.cpp, an alpha of 0 is none
        first, second = a.weights().to_floats(), b.weights().to_floats()
        peaks = float(np.abs(first).max()), abs(scale) * float(np.abs(second).max())
        if not peaks[0] * peaks[1] < _LARGEST_F16**2 / 4:
            raise ModelError(f"the adapter {self.name} holds NaN or values far too large at {name!r}, with its scale")
        # A power of two evens the sizes of the two, so that each lies in the middle of F16's range.
        shift = round((math.log2(peaks[1]) - math.log2(peaks[0])) / 2) if all(peaks) else 0
        first, second = np.ldexp(first * all(peaks), shift), second * np.ldexp(scale * all(peaks), -shift)
        return (first.T[None] if table else first.reshape(experts, rank, -1)), second.reshape(experts, -1, rank)


class Adapters:
    """The adapters of one model. Their effects add up."""

    def __init__(self, adapters: Sequence[Adapter] = ()) -> None:
        self._adapters = adapters
        self._used: set[str] = set()
        self._replaced: set[str] = set()

    def replaced(self, name: str, shape: tuple[int, ...], weights: Weights) -> Weights:
        """The model's tensor, moved towards each adapter's own by that adapter's scale."""
        others = [(each.scale, each.replacement(name, shape)) for each in self._adapters if name in each.whole]
        self._replaced.add(name)
        match [other for other in others if other[0]]:
            case []:
                return weights
            case [(1, other)]:
                return other
            case scaled:
                return _blended(weights, scaled)

    def terms(self, name: str, shape: tuple[int, ...], table: bool = False) -> tuple[LowRank, ...]:
        """One or none, for the model's tensor of this name and shape. A table's `a` is a table too."""
        factors = [each.factors(name, shape, table) for each in self._adapters if name in each.pairs]
        if not factors:
            return ()
        self._used.add(name)
        a, b = (np.concatenate(parts, axis) for axis, parts in enumerate(zip(*factors, strict=True), 1))
        return (LowRank(_halves(f"{name}.lora_a", a.swapaxes(1, 2) if table else a), _halves(f"{name}.lora_b", b)),)

    def require_architecture(self, architecture: str) -> None:
        for each in self._adapters:
            if each.architecture != architecture:
                found = f"a {each.architecture[:40]} model, and this is a {architecture} one"
                raise ModelError(f"the adapter {each.name} is for {found}")

    def require_applied(self, model: Mapping[str, Tensor], idle: tuple[str, ...]) -> None:
        """Refuse an adapter that would act only in part. Tensors with the `idle` prefixes do not reach the output."""
        for each in self._adapters:
            unused = [name for name in each.pairs if name not in self._used]
            # The model's factor for a quantised tensor would be wrong for the adapter's.
            factored = {name for name in each.whole if name.removesuffix(".weight") + ".scale" in model}
            unused += [name for name in each.whole if name not in self._replaced or name in factored]
            for name in (name for name in unused if not name.startswith(idle)):
                if name not in model:
                    raise ModelError(f"the adapter {each.name} is for another model: this one has no tensor {name!r}")
                raise ModelError(
                    f"the adapter {each.name} changes {name!r} in a way that minillm cannot apply; "
                    "merge it into its model, and run that"
                )


def _blended(weights: Weights, others: list[tuple[float, Weights]]) -> Weights:
    kind, element = ("F16", np.float16) if weights.rows > 1 else ("F32", np.float32)
    values, step = np.empty((weights.rows, weights.columns), element), 1 + _BLENDED_AT_ONCE // weights.columns
    for rows in (slice(first, first + step) for first in range(0, weights.rows, step)):
        own = weights.take(rows).to_floats()
        with np.errstate(all="ignore"):
            values[rows] = own + sum(scale * (other.take(rows).to_floats() - own) for scale, other in others)
        if not np.isfinite(values[rows]).all():
            raise ModelError(f"the adapters give NaN or values far too large at {weights.name!r}, with their scales")
    return Weights(weights.name, TYPES[kind], weights.columns, values.view(np.uint8))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """GGUF may leave out the last dimensions where they are 1."""
    return _squeezed(shape[:-1]) if shape[-1:] == (1,) else tuple(shape)


def _halves(name: str, values: Floats) -> tuple[Weights, ...]:
    stack = np.ascontiguousarray(values, np.float16).view(np.uint8)
    return tuple(Weights(name, TYPES["F16"], values.shape[-1], data) for data in stack)
