"""Converts a PEFT LoRA folder to a GGUF adapter, with the names and row orders of its base model's family."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import regex

from minillm.arch import spec_of
from minillm.arch.families import RECIPES
from minillm.convert.checkpoint import read_json, read_safetensors
from minillm.convert.model import explained
from minillm.convert.tensor_sources import Naming, half, text_name
from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.files.writer import write_gguf
from minillm.quant.weights import Floats, Weights

_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_NOT_PLAIN_LORA = {
    "use_dora": "is a DoRA adapter",
    "modules_to_save": "replaces whole modules",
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
    r rank_pattern lora_alpha alpha_pattern use_rslora bias init_lora_weights ensure_weight_tying
    target_modules exclude_modules layers_to_transform layers_pattern lora_dropout merge_weights runtime_config
    megatron_core qalora_group_size eva_config loftq_config corda_config astra_config lora_ga_config"""
# Values of init_lora_weights. Others, such as PiSSA, move a part of the base's weights into the adapter.
_KEEPS_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_PATTERN_SECONDS = 1


def check_adapter_config(config: dict[str, Any], source: str) -> None:
    """Refuse what is not a sum of low-rank products, before any weights are fetched."""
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
    factors = _read_factors(folder, spec.architecture, name)
    tensors: dict[str, Floats] = {}
    unused = set(factors)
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
            tensors[f"{module}.weight.lora_a"] = a.T if module == "token_embd" else a  # a row for each token
            tensors[f"{module}.weight.lora_b"] = b
    if unused:
        raise ModelError(f"{name} adapts {min(unused)!r}, which minillm cannot find in this {spec.architecture} model")
    metadata: dict[str, Any] = {"general.architecture": spec.architecture, "general.type": "adapter"}
    metadata |= {"general.name": name, "adapter.type": "lora", "adapter.lora.alpha": 0.0}
    shapes = {tensor: values.shape[::-1] for tensor, values in tensors.items()}
    types = dict.fromkeys(tensors, "F32")
    write_gguf(output, metadata, shapes, types, lambda tensor: [Weights.from_floats(tensors[tensor])])


def _read_factors(folder: Path, architecture: str, name: str) -> dict[str, tuple[str, Floats, Floats]]:
    """For each module of the text model: its name in the adapter, A as (rank, columns) and B as (rows, rank)."""
    found: dict[str, dict[str, Floats]] = {}
    for tensor in read_safetensors(folder / "adapter_model.safetensors"):
        if tensor.name.endswith(".base_layer.weight"):  # PEFT saves an adapted embedding's own weights too
            continue
        parts = _FACTOR.fullmatch(tensor.name)
        if not parts or len(tensor.shape) != 2 or tensor.type.name == "I8":
            raise ModelError(f"{name} holds {tensor.name!r}, which is not a LoRA factor; merge it into its model")
        found.setdefault(parts["module"], {})[parts["factor"]] = tensor.weights().to_floats()
    factors = {}
    for module, pair in found.items():
        if len(pair) != 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise ModelError(f"{name} is damaged: {module!r} needs an A and a B of one rank")
        if not all(np.isfinite(values).all() for values in pair.values()):
            raise ModelError(f"{name} is damaged: {module!r} holds values that are not numbers")
        if own := text_name(module, RECIPES[architecture]):
            factors[own] = module, pair["A"], pair["B"]
    if not factors:
        raise ModelError(f"{name} adapts nothing in the text model")
    return factors


def _scale(config: Metadata, module: str, rank: int) -> float:
    """The rank comes from the tensors, which makes `rank_pattern` needless."""
    alphas = Metadata(config.get("alpha_pattern") or {})
    try:
        own = [key for key in alphas if regex.fullmatch(rf"(.*\.)?({key})", module, timeout=_PATTERN_SECONDS)]
    except (regex.error, TimeoutError) as error:
        raise ModelError(f"the adapter's alpha_pattern cannot be matched: {error}") from None
    alpha = alphas.number(own[0]) if own else config.number("lora_alpha", 8.0)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
