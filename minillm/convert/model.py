"""Converts a Hugging Face folder to GGUF, a few rows at a time on every core."""

import re
import struct
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from minillm.arch import tensor_shapes
from minillm.arch.mixes import Shapes, is_head, mixed_type
from minillm.arch.prediction import head_spec
from minillm.backends.cpu.quotas import default_threads
from minillm.convert.checkpoint import modules, read_json, read_tensors
from minillm.convert.model_keys import Description, describe, sampling_keys
from minillm.convert.pooling_keys import dense_tensors, pooling_keys, text_length
from minillm.convert.tensor_sources import Matrix, TensorSources
from minillm.convert.tokenizer_keys import tokenizer_keys
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.files.writer import write_gguf
from minillm.quant.formats import BLOCK_FORMATS
from minillm.quant.weights import Floats, Weights

_WEIGHTS_A_PASS = 1 << 19
_Encoder = Callable[[Floats], Weights]


def convert(folder: Path, output: Path, type_name: str, name: str, threads: int | None = None) -> None:
    """Write the model whole or not at all. `type_name` is one of `conversions.CONVERTED_TYPES`."""
    with explained(str(folder)):
        config = read_json(folder / "config.json")
        model = describe(config, name, bool(modules(folder)), partial(pooling_keys, folder, name))
        spec = model.spec
        sources = TensorSources((tensors := read_tensors(folder)) | dense_tensors(folder), model.recipe, spec)
        sources.take("token_embd.weight", (spec.width, spec.vocabulary))  # bounds the list of tokens
        metadata: dict[str, Any] = model.metadata | {
            "general.name": name,
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{type_name}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **(sampling_keys(folder, spec.context) if spec.causal else {}),
            **tokenizer_keys(folder, spec.vocabulary, model.config, model.recipe.tokenizer, bool(spec.pooling)),
        }
        if spec.pooling and (longest := text_length(folder, spec.context)) < spec.context:
            metadata[f"{spec.architecture}.text_length"] = longest
        shapes, matrices = _find_tensors(sources, model, metadata["tokenizer.ggml.tokens"])
        types = {tensor: _stored_type(type_name, model, tensor, shapes) for tensor in shapes}
        with suppress(ModelError):  # the model is whole without its prediction head
            keys, own_shapes, own_matrices = _find_prediction_head(tensors, model)
            metadata, shapes, matrices = metadata | keys, {**shapes, **own_shapes}, matrices | own_matrices
            types |= {tensor: _stored_type(type_name, model, tensor, shapes) for tensor in own_shapes}
        types |= {tensor: "MXFP4" for tensor, (first, *_) in matrices.items() if first.exponents is not None}
        encoders = {kind: rounder(kind, searches="_K" in type_name) for kind in set(types.values())}
        passes = {tensor: list(_passes(matrices[tensor], shapes[tensor][0])) for tensor in matrices}
        jobs = (partial(_stored, *each, encoders[types[tensor]]) for tensor in passes for each in passes[tensor])

        with _in_order(jobs, threads or default_threads()) as results:

            def rows_of(tensor: str) -> Iterator[Weights]:
                if tensor in model.divisors:
                    yield Weights.from_floats(model.divisors[tensor])
                    return
                yield from islice(results, len(passes[tensor]))
                for source in {id(matrix.tensor): matrix.tensor for matrix in matrices[tensor]}.values():
                    source.weights().release()

            write_gguf(output, metadata, shapes, types, rows_of)


def check_config(config: dict[str, Any], source: str, pools: bool = False) -> None:
    """Refuse what cannot be converted, before any weights are fetched. `pools`: it has a modules.json."""
    with explained(source):
        describe(config, source, pools)


@contextmanager
def explained(source: str) -> Iterator[None]:
    """JSON can be wrong in more ways than deserve a message each."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        raise ModelError(f"{source} has malformed config or tokenizer files: {error!r:.200}") from error


def _find_tensors(
    sources: TensorSources, model: Description, tokens: list[str]
) -> tuple[Shapes, dict[str, list[Matrix]]]:
    """Every tensor that the forward pass asks for, checked against the shape that it asks with."""
    spec = model.spec
    head_shape = (spec.width, spec.vocabulary)
    tied = model.config.flag("tie_word_embeddings", None)
    if spec.causal and ((tied is False and not spec.pooling) or "output.weight" in sources):
        (head,), (embedding,) = (sources.take(f"{name}.weight", head_shape) for name in ("output", "token_embd"))
        # Some checkpoints store a tied head twice, and some claim to tie one that is their own.
        step = max(1, len(head.elements) // 64)
        if tied and np.array_equal(head.elements[::step], embedding.elements[::step]):
            sources.leave_out(head.tensor)
    shapes = tensor_shapes(spec, sources)
    if has_head := spec.causal and "output.weight" in sources:  # one that pools can still generate
        shapes["output.weight"] = head_shape
    matrices = {}
    if "position_embd.weight" in shapes:  # RoBERTa never reads its first rows
        table = (spec.width, model.config.integer("max_position_embeddings"))
        matrices["position_embd.weight"] = sources.take_rows("position_embd.weight", table, slice(-spec.context, None))
    if spec.causal and spec.pooling and spec.pooling.labels:  # it ranks by the logits of these words
        rows = [tokens.index(label) for label in spec.pooling.labels]
        whole = "output.weight" if has_head else "token_embd.weight"
        matrices["cls.output.weight"] = sources.take_rows(whole, head_shape, rows)
    matrices = {name: matrices.get(name) or sources.take(name, shape) for name, shape in shapes.items()}
    if unused := sources.unused():
        raise ModelError(f"the model has a tensor {unused[0]!r} that {spec.architecture} lacks")
    return shapes | {name: values.shape for name, values in model.divisors.items()}, matrices


def _find_prediction_head(
    tensors: dict[str, Tensor], model: Description
) -> tuple[dict[str, Any], Shapes, dict[str, list[Matrix]]]:
    """The keys and tensors that add it as a block after the last."""
    recipe, depth, prefix = model.recipe, len(model.spec.layers), f"{model.spec.architecture}."
    found = ((re.match(recipe.head_prefix, name), tensor) for name, tensor in tensors.items())
    own = {recipe.layer_prefix.format(depth) + match.string[match.end() :]: x for match, x in found if match}
    if not own or model.spec.pooling:
        return {}, {}, {}
    spec = head_spec(model.spec, model.metadata)
    shapes = tensor_shapes(spec, sources := TensorSources(own, recipe, spec))
    keys: dict[str, Any] = {f"{prefix}block_count": depth + 1, f"{prefix}nextn_predict_layers": 1}
    if (key := f"{prefix}attention.recurrent_layers") in model.metadata:
        keys[key] = np.append(model.metadata[key], False)
    return keys, shapes, {name: sources.take(name, shape) for name, shape in shapes.items()}


def _stored_type(quant: str, model: Description, name: str, shapes: Shapes) -> str:
    if name.startswith(("cls.", "dense_", *model.recipe.unrounded)):  # the first two are small, and used once a text
        quant = "F16"
    # The output head loses most from rounding, so beside the simple four-bit types it keeps eight bits.
    quant = "Q8_0" if quant in ("Q4_0", "Q4_1") and is_head(name, shapes) else quant
    return mixed_type(quant, model.spec, name, shapes)


def rounder(type_name: str, searches: bool) -> _Encoder:
    """Without a search, the bytes are those that llama.cpp's converter writes."""
    if searches and type_name in BLOCK_FORMATS and type_name != "MXFP4":
        from minillm.backends.cpu.quantise import quantiser

        encode = quantiser(type_name)
    else:
        encode = partial(Weights.from_floats, type_name=type_name)
    largest = np.finfo(np.float32 if type_name == "F32" else np.float16).max

    def checked(values: Floats) -> Weights:
        if not -largest <= values.min() <= values.max() <= largest:
            raise FloatingPointError(type_name)
        return encode(values)

    return checked


def _passes(matrices: list[Matrix], columns: int) -> Iterator[tuple[Matrix, slice]]:
    step = max(1, _WEIGHTS_A_PASS // columns)
    for matrix in matrices:
        yield from ((matrix, slice(first, first + step)) for first in range(0, matrix.row_count, step))


def _stored(matrix: Matrix, rows: slice, encode: _Encoder) -> Weights:
    try:
        return encode(matrix.floats(rows)) if matrix.exponents is None else matrix.blocks(rows)
    except FloatingPointError as error:
        raise ModelError(f"tensor {matrix.tensor.name!r} holds values that are NaN, or too large for {error}") from None


@contextmanager
def _in_order(jobs: Iterator[Callable[[], Weights]], threads: int) -> Iterator[Iterator[Weights]]:
    """The jobs' results. Threads run only a little ahead of the reader, which bounds the memory."""

    def results() -> Iterator[Weights]:
        started: deque[Future[Weights]] = deque(map(pool.submit, islice(jobs, 4 * threads)))
        while started:
            started.extend(map(pool.submit, islice(jobs, 1)))
            yield started.popleft().result()

    with ThreadPoolExecutor(threads) as pool:
        yield results()
