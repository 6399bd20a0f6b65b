"""Finds each of GGUF's tensors in a checkpoint, by a family's recipe, and reads it a few rows at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minillm.arch import tensor_shapes
from minillm.arch.recipe import LAYER_NAMES, MODEL_NAMES, Order, Recipe, Source
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats, Weights

# Other modalities, prediction heads, which are read apart, and RoPE's frequencies, which old checkpoints store.
_NOT_CONVERTED = re.compile(
    r"(model\.)?(vision_|visual\.|audio_|embed_(vision|audio)\.|multi_modal_projector\.|connector\.|mtp\.)"
    r"|.*rotary_emb\.inv_freq$"
)
_ENDINGS = {"weight": (".weight", "", "_blocks", ".gamma"), "bias": (".bias", "_bias", ".beta"), "": ("",)}  # by GGUF's
_ELEMENTS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


def text_name(name: str, recipe: Recipe) -> str | None:
    """A tensor's name as the text model alone would have it, if it is the text model's."""
    return None if _NOT_CONVERTED.match(name) else re.sub(recipe.wrapper, "", name)


class Naming:
    """From GGUF's names to a checkpoint's."""

    def __init__(self, recipe: Recipe, spec: ModelSpec) -> None:
        self._recipe, self._spec = recipe, spec
        self._names = {False: {**MODEL_NAMES, **recipe.model_names}, True: {**LAYER_NAMES, **recipe.layer_names}}

    def modules(self) -> list[str]:
        """Where the recipe gives one source two uses, such as dense and shared expert, only that of this model."""
        layers, needed = range(len(self._spec.layers)), tensor_shapes(self._spec, ())
        every = [*self._names[False], *(f"blk.{layer}.{name}" for layer in layers for name in self._names[True])]
        used = {source for module in every if f"{module}.weight" in needed for source in self.sources(module)}
        return [module for module in every if f"{module}.weight" in needed or used.isdisjoint(self.sources(module))]

    def sources(self, module: str) -> list[Source]:
        layer, own = _in_layer(module)
        prefix = "" if layer is None else self._recipe.layer_prefix.format(layer)
        listed = self._names[layer is not None].get(own, [])
        sources = [Source(x) if isinstance(x, str) else x for x in (listed if isinstance(listed, list) else [listed])]
        return [source._replace(name=prefix + source.name) for source in sources]

    def order(self, module: str) -> Order:
        layer, own = _in_layer(module)
        if layer is None or not self._recipe.orders:
            return None, None
        return self._recipe.orders(self._spec.layers[layer].mixer).get(own, (None, None))

    def source_rows(self, module: str) -> int | None:
        """How many rows the module's order chooses from, if it has one."""
        (layer, _), sources = _in_layer(module), self.sources(module)
        shared, names = any(source.shared for source in sources), [source.name for source in sources]
        peers = [f"blk.{layer}.{name}" for name in self._names[True]] if shared else [module]
        orders = (self.order(peer)[0] for peer in peers if [each.name for each in self.sources(peer)] == names)
        return sum(len(rows) for rows in orders if rows is not None) or None


def _in_layer(name: str) -> tuple[int | None, str]:
    found = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
    return (int(found[1]), found[2]) if found else (None, name)


def half(rows: NDArray[Any], source: Source, axis: int) -> NDArray[Any]:
    """The source's share of this axis, as a view."""
    if source.half is None:
        return rows
    count = rows.shape[axis] // 2
    own = slice(source.half, None, 2) if source.alternating else slice(source.half * count, (source.half + 1) * count)
    return rows[(*[slice(None)] * (axis % rows.ndim), own)]


@dataclass(frozen=True)
class Matrix:
    """A view of a checkpoint's rows: a whole tensor's, or one expert's."""

    tensor: Tensor
    elements: NDArray[Any]  # (rows, columns), or for MXFP4 (rows, blocks, bytes)
    exponents: NDArray[np.uint8] | None  # MXFP4's, (rows, blocks, 1)
    order: Order
    change: Callable[[Any], Any] | None

    @property
    def row_count(self) -> int:
        return len(self.elements if self.order[0] is None else self.order[0])

    def floats(self, rows: slice) -> Floats:
        row_order, column_order = self.order
        values = self.elements[rows if row_order is None else row_order[rows]]
        values = values if column_order is None else values[:, column_order]
        if values.dtype == np.uint16:
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        values = np.ascontiguousarray(values, np.float32)
        with np.errstate(over="ignore"):
            return self.change(values).astype(np.float32) if self.change else values

    def blocks(self, rows: slice) -> Weights:
        """A checkpoint's byte holds two neighbouring codes, and GGUF's holds codes 16 apart."""
        assert self.exponents is not None
        first, second = np.split(self.elements[rows], 2, axis=-1)
        codes = np.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], -1).reshape(*first.shape[:2], 16)
        data = np.concatenate([self.exponents[rows], codes], -1).reshape(len(codes), -1)
        return Weights(self.tensor.name, TYPES["MXFP4"], 32 * codes.shape[1], data)


class TensorSources:
    """A checkpoint's text model, under GGUF's names."""

    def __init__(self, tensors: dict[str, Tensor], recipe: Recipe, spec: ModelSpec) -> None:
        self.tensors = {own: tensor for name, tensor in tensors.items() if (own := text_name(name, recipe))}
        if "embed_tokens.weight" in self.tensors:  # a decoder that was saved without its head
            self.tensors = {
                ("" if name.startswith("dense_") else "model.") + name: x for name, x in self.tensors.items()
            }
        self.taken: set[str] = set()
        self._recipe, self._naming = recipe, Naming(recipe, spec)
        self._spare = recipe.spare.replace("{}", str(len(spec.layers)))

    def __contains__(self, name: object) -> bool:
        return any(source.name.format(0) in self.tensors for source in self._candidates(str(name)))

    def leave_out(self, tensor: Tensor) -> None:
        self.tensors = {name: each for name, each in self.tensors.items() if each is not tensor}

    def _candidates(self, name: str) -> Iterator[Source]:
        module, _, part = name.rpartition(".")
        for key, endings in [(name, _ENDINGS[""]), (module, _ENDINGS.get(part, ()))]:
            for source in self._naming.sources(key):
                yield from (source._replace(name=source.name + ending) for ending in endings)

    def take(self, name: str, shape: tuple[int, ...]) -> list[Matrix]:
        """The matrices whose rows make up a tensor with this shape, which is in GGUF's order."""
        candidates = list(self._candidates(name))
        source = next((each for each in candidates if each.name.format(0) in self.tensors), candidates[0])
        columns, rows, count = (*shape, 1, 1)[:3]
        apart = "{}" in source.name
        change = next((each for pattern, each in self._recipe.values.items() if re.search(pattern, name)), None)
        order = self._naming.order(module := name.removesuffix(".weight").removesuffix(".bias"))
        if source.shared and len(shape) == 3:  # a stack, of rows that its order chooses from one matrix
            whole = self._array(
                source.name, (self._naming.source_rows(module) or 0, rows if source.transposed else columns)
            )
            parts = (
                whole[each].T if source.transposed else whole[each] for each in np.asarray(order[0]).reshape(count, -1)
            )
            return [Matrix(self.tensors[source.name], part, None, (None, None), change) for part in parts]
        rows = (source.shared and self._naming.source_rows(module)) or rows
        order = (None, order[0]) if len(shape) == 1 else order  # a vector has a value for each row of its module
        matrices = []
        for own in map(source.name.format, range(count if apart else 1)):
            stack = self._stack(own, source, (1 if apart else count, rows, columns), is_bias=name.endswith(".bias"))
            matrices += [Matrix(self.tensors[own], each, exponents, order, change) for each, exponents in stack]
        return matrices

    def take_rows(self, name: str, shape: tuple[int, int], rows: slice | list[int]) -> list[Matrix]:
        return [replace(matrix, elements=matrix.elements[rows]) for matrix in self.take(name, shape)]

    def unused(self) -> list[str]:
        return sorted(name for name in self.tensors.keys() - self.taken if not re.match(self._spare, name))

    def _stack(self, name: str, source: Source, shape: tuple[int, int, int], is_bias: bool) -> Iterator[Any]:
        """Each expert's elements and exponents. `shape` is (experts, rows, columns) of the result."""
        count, rows, columns = shape
        halves = 1 if source.half is None else 2
        if is_bias:
            elements = half(self._array(name, (count, rows, halves * columns)), source, 2)
        elif name.endswith("_blocks"):
            if columns % 32:
                raise ModelError(f"{name!r} is in blocks of 32, and config.json implies rows of {columns}")
            blocks = (count, halves * rows, columns // 32)
            elements = half(self._array(name, (*blocks, 16), packed=True), source, 1)
            exponents = self._array(name.replace("_blocks", "_scales"), (*blocks, 1), packed=True)
            return zip(elements, half(exponents, source, 1), strict=True)
        elif source.transposed and not self._is_upright(name, (columns, halves * rows, count)):
            elements = half(self._array(name, (count, columns, halves * rows)).swapaxes(1, 2), source, 1)
        else:
            elements = half(self._array(name, (count, halves * rows, columns)), source, 1)
        return ((matrix, None) for matrix in elements)

    def _is_upright(self, name: str, shape: tuple[int, int, int]) -> bool:
        """transformers saves some experts the other way round from how they were published."""
        return shape[0] != shape[1] and name in self.tensors and self.tensors[name].shape == shape

    def _array(self, name: str, shape: tuple[int, ...], packed: bool = False) -> NDArray[Any]:
        if not (tensor := self.tensors.get(name)):
            raise ModelError(f"the model lacks the tensor {name!r}")
        stated, implied = (tuple(size for size in each if size != 1) for each in (tensor.shape[::-1], shape))
        if stated not in (implied, (prod(implied),)):  # GGUF folds some vectors into rows
            raise ModelError(f"{tensor.name!r} has shape {stated}, and config.json implies {implied}")
        if (tensor.type.name in _ELEMENTS) == packed:
            raise ModelError(f"{tensor.name!r} should hold {'bytes' if packed else 'F32, F16 or BF16 weights'}")
        self.taken.add(name)
        elements = tensor.weights().data.view(_ELEMENTS.get(tensor.type.name, np.uint8))
        return elements.reshape(shape)
