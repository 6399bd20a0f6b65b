"""Converts a PEFT LoRA folder to a GGUF adapter, with the names and row orders of its base model's family."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import regex

from minillm.arch import spec_of, tensor_shapes
from minillm.arch.families import RECIPES
from minillm.arch.mixes import is_matrix
from minillm.arch.parameters import TensorShape
from minillm.arch.spec import ModelSpec
from minillm.convert.checkpoint import read_json, read_safetensors
from minillm.convert.model import explained
from minillm.convert.tensor_sources import Matrix, Naming, TensorSources, half, text_name
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.files.metadata import Metadata
from minillm.files.writer import write_gguf
from minillm.quant.weights import Floats, Weights

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_NOT_PLAIN_LORA = {
    "use_dora": "is a DoRA adapter",
    "trainable_token_indices": "trains embeddings of its own",
    "lora_bias": "has biases",
    "layer_replication": "repeats layers",
    "target_parameters": "adapts stacked experts",
    "alora_invocation_tokens": "is an activated LoRA",
    "use_qalora": "is a QA-LoRA adapter",
    "use_bdlora": "is a block-diagonal LoRA",
    "arrow_config": "routes between adapters",
    "fan_in_fan_out": "is for transposed weights",
}
# Settings that the conversion follows, that the tensors show, or that bear on training alone. Others are refused.
_PLAIN_SETTINGS = """peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    r rank_pattern lora_alpha alpha_pattern use_rslora bias init_lora_weights ensure_weight_tying modules_to_save
    target_modules exclude_modules layers_to_transform layers_pattern lora_dropout merge_weights runtime_config
    megatron_core qalora_group_size eva_config loftq_config corda_config astra_config lora_ga_config"""
# Values of init_lora_weights. Others, such as PiSSA, move a part of the base's weights into the adapter.
_KEEPS_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PATTERN_SECONDS = 1
_ROWS_A_PASS = 1024
_Factors = tuple[str, Floats, Floats]  # a module's name in the adapter, A as (rank, columns) and B as (rows, rank)


def check_adapter_config(config: dict[str, Any], source: str) -> None:
    """Refuse what is not low-rank products and whole modules, before any weights are fetched."""
    if not config:
        raise ModelError(f"{source} has no adapter_config.json, so it is not a PEFT adapter")
    problems = [f"{problem} ({key})" for key, problem in _NOT_PLAIN_LORA.items() if config.get(key)]
    if config.get("peft_type", "LORA") != "LORA":
        problems.insert(0, f"is a {config['peft_type']!r:.40} adapter")
    if config.get("bias") not in ("none", None):
        problems.append("trains the model's biases (bias)")
    if str(start := config.get("init_lora_weights")).lower() not in _KEEPS_THE_BASE:
        problems.append(f"was trained on a base that {start!r:.40} may have changed (init_lora_weights)")
    unknown = [key for key, value in config.items() if value and key not in _PLAIN_SETTINGS.split()]
    problems += [f"sets {key!r:.40}, which may change how it acts" for key in unknown]
    if problems:
        raise ModelError(f"{source} {problems[0]}; minillm applies plain LoRA, so merge this one into its model")


def convert_adapter(folder: Path, output: Path, base: Metadata, name: str) -> None:
    """Each module's own scale goes into its B, so the file's alpha is 0, which stands for a scale of 1."""
    config = Metadata(read_json(folder / "adapter_config.json"))
    check_adapter_config(config, name)
    spec = spec_of(base)
    naming = Naming(RECIPES[spec.architecture], spec)
    factors, saved = _read_tensors(folder, spec.architecture, name)
    with explained(name):
        shapes, whole = _whole_tensors(saved, spec, name)
    tensors: dict[str, Floats] = {}
    unused, needed = set(factors), tensor_shapes(spec, ())
    for module in naming.modules():
        for source in naming.sources(module):
            if source.name not in factors:
                continue
            unused.discard(source.name)
            stated, a, b = factors[source.name]
            with explained(name):
                b = half(b, source, 0) * _scale(config, stated, rank=len(a))
            rows, columns = naming.order(module)
            shape = [a.shape[1], len(b)]
            wanted = [shape[0] if columns is None else len(columns), naming.source_rows(module) or shape[1]]
            if shape != wanted:
                raise ModelError(
                    f"{name} is for another model: it makes tensor '{module}.weight' {shape}, "
                    f"and this model's is {wanted}"
                )
            a, b = a if columns is None else a[:, columns], b if rows is None else b[rows]
            if source.shared and (heads := needed.get(f"{module}.weight", ())[2:]):  # a matrix for each head
                a, b = np.tile(a, (*heads, 1, 1)), b.reshape(*heads, -1, len(a))
                a, b = (b.mT, a.mT) if source.transposed else (a, b)
            tensors[f"{module}.weight.lora_a"] = a.T if module == "token_embd" else a  # a row for each token
            tensors[f"{module}.weight.lora_b"] = b
    if unused:
        raise ModelError(f"{name} adapts {min(unused)!r}, which minillm cannot find in this {spec.architecture} model")
    metadata: dict[str, Any] = {"general.architecture": spec.architecture, "general.type": "adapter"}
    metadata |= {"general.name": name, "adapter.type": "lora", "adapter.lora.alpha": 0.0}
    types = dict.fromkeys(tensors, "F32") | {each: _stored_type(each, shapes[each], whole[each][0]) for each in whole}
    shapes = {tensor: values.shape[::-1] for tensor, values in tensors.items()} | shapes

    def rows_of(tensor: str) -> Iterator[Weights]:
        if tensor in tensors:
            yield Weights.from_floats(tensors[tensor].reshape(-1, shapes[tensor][0]))
        for matrix in whole.get(tensor, ()):
            for first in range(0, matrix.row_count, _ROWS_A_PASS):
                values = matrix.floats(slice(first, first + _ROWS_A_PASS))
                if not np.abs(values).max() <= np.finfo(np.float16).max:
                    raise ModelError(f"{name} is damaged: {matrix.tensor.name!r} holds NaN or values far too large")
                yield Weights.from_floats(values, types[tensor])

    write_gguf(output, metadata, shapes, types, rows_of)


def _whole_tensors(
    saved: dict[str, Tensor], spec: ModelSpec, name: str
) -> tuple[dict[str, TensorShape], dict[str, list[Matrix]]]:
    """The modules that were trained whole, found as a checkpoint's are. Their shapes, and their rows."""
    if not saved:
        return {}, {}
    recipe = RECIPES[spec.architecture]
    sources, naming = TensorSources(saved, recipe, spec), Naming(recipe, spec)
    tables = (f"{source.name}.weight" for module in ("token_embd", "output") for source in naming.sources(module))
    vocabulary = next((sources.tensors[each].shape[-1] for each in tables if each in sources.tensors), 1)
    shapes = tensor_shapes(replace(spec, vocabulary=vocabulary), sources)  # the model checks that when it loads
    shapes = {tensor: shape for tensor, shape in shapes.items() if tensor in sources}
    try:
        whole = {tensor: sources.take(tensor, shape) for tensor, shape in shapes.items()}
    except ModelError as error:
        raise ModelError(f"{name} is for another model: {str(error).replace('config.json', 'this model')}") from None
    if unused := sorted(sources.tensors.keys() - sources.taken):
        raise ModelError(f"{name} holds {unused[0]!r}, which minillm cannot find in this {spec.architecture} model")
    return shapes, whole


def _stored_type(name: str, shape: TensorShape, source: Matrix) -> str:
    """Sixteen bits keep what training changed, which a quant would lose."""
    return "F32" if not is_matrix(name, shape) else "BF16" if source.tensor.type.name == "BF16" else "F16"


def _read_tensors(folder: Path, architecture: str, name: str) -> tuple[dict[str, _Factors], dict[str, Tensor]]:
    """The factors of each module of the text model, and the tensors that were saved whole."""
    saved: dict[str, Tensor] = {}
    found: dict[str, dict[str, Floats]] = {}
    for tensor in read_safetensors(folder / "adapter_model.safetensors"):
        if tensor.name.endswith(".base_layer.weight"):  # PEFT saves an adapted embedding's own weights too
            continue
        own = tensor.name.removeprefix(_WRAPPER)
        if ".lora_" not in own:
            saved[own] = tensor
            continue
        parts = _FACTOR.fullmatch(own)
        if not parts or len(tensor.shape) != 2 or tensor.type.name == "I8":
            raise ModelError(f"{name} holds {tensor.name!r}, which is not a LoRA factor; merge it into its model")
        found.setdefault(parts["module"], {})[parts["factor"]] = tensor.weights().to_floats()
    factors = {}
    for module, pair in found.items():
        if len(pair) != 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise ModelError(f"{name} is damaged: {module!r} needs an A and a B of one rank")
        if not all(np.isfinite(values).all() for values in pair.values()):
            raise ModelError(f"{name} is damaged: {module!r} holds values that are not numbers")
        if in_text := text_name(module, RECIPES[architecture]):
            factors[in_text] = module, pair["A"], pair["B"]
    if not (factors or any(text_name(each, RECIPES[architecture]) for each in saved)):
        raise ModelError(f"{name} adapts nothing in the text model")
    return factors, saved


def _scale(config: Metadata, module: str, rank: int) -> float:
    """The rank comes from the tensors, which makes `rank_pattern` needless."""
    alphas = Metadata(config.get("alpha_pattern") or {})
    try:
        own = [key for key in alphas if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=_PATTERN_SECONDS)]
    except (regex.error, TimeoutError) as error:
        raise ModelError(f"the adapter's alpha_pattern cannot be matched: {error}") from None
    alpha = alphas.number(own[0]) if own else config.number("lora_alpha", 8.0)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
