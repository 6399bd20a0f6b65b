"""Turns a model's config files into GGUF's keys, or says why the model would not run as it was trained."""

import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.arch import spec_of
from minillm.arch.families import FAMILIES, RECIPES
from minillm.arch.keys import RANKING
from minillm.arch.recipe import Config, Recipe, current_name
from minillm.arch.rope import DIVISOR_NAMES
from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.convert.checkpoint import read_json
from minillm.errors import ModelError
from minillm.files.metadata import Metadata

# llama.cpp takes these for granted in most families, and would silently run another model.
_USUAL_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_NEVER_TURNS = 1e30  # as a divisor of a frequency
# GGUF's name and transformers' default for each. minillm's own defaults would cut tokens that these leave.
_SAMPLERS = {"temperature": ("temp", 1.0), "top_k": ("top_k", 50), "top_p": ("top_p", 1.0), "min_p": ("min_p", 0.0)}
_LACKING = {"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1}  # with the value that turns each off


class Description(NamedTuple):
    recipe: Recipe
    config: Config
    spec: ModelSpec
    metadata: dict[str, Any]
    divisors: dict[str, NDArray[np.floating]]  # RoPE's tensors, which follow from the config


def describe(
    stated: dict[str, Any], source: str, pools: bool, pooling: Callable[[], dict[str, Any]] = dict
) -> Description:
    """`pools` says that the model has sentence-transformers' steps, and `pooling` reads their keys."""
    if not stated:
        raise ModelError(f"{source} has no config.json, so it is not a safetensors model")
    architecture, config = _family(stated, source, pools)
    recipe = RECIPES[architecture]
    keys = _rope_keys(config, recipe) | recipe.keys(config)
    metadata: dict[str, Any] = {"general.architecture": architecture}
    if recipe.reranker and re.search(recipe.reranker.name, f"{source} {config.get('_name_or_path')}"):
        keys |= {"pooling_type": RANKING, "classifier.output_labels": ["yes", "no"]}
        metadata["tokenizer.chat_template.rerank"] = recipe.reranker.template
    else:
        keys |= pooling()
    for key, value in keys.items():
        if value is not None:
            if not isinstance(value, str | list) and not np.all((value >= 0) & (value < 2**32)):
                raise ModelError(f"config.json gives the impossible {key} of {value}")
            metadata[f"{architecture}.{key}"] = value
    if recipe.tokenizer == "bert":
        metadata["tokenizer.ggml.token_type_count"] = config.integer("type_vocab_size", 2)
    spec = spec_of(metadata, config.integer("vocab_size"))
    for problem in _differences(config, spec, recipe):
        raise ModelError(f"{source} {problem}, which minillm cannot run")
    return Description(recipe, config, spec, metadata, _divisors(config.rope(), keys["rope.dimension_count"] or 0))


def _family(stated: dict[str, Any], source: str, pools: bool) -> tuple[str, Config]:
    """The first family that has the model's type, and whose requirements the model meets."""
    merged = stated | (stated.get("text_config") or {})
    if stated.get("tie_word_embeddings"):  # a multimodal model's head is its own, and not its text model's
        merged["tie_word_embeddings"] = True
    known = [name for recipe in RECIPES.values() for name in recipe.model_types]
    for model_type in (stated.get("model_type"), merged.get("model_type")):
        if model_type not in known:
            raise ModelError(
                f"{source} is a {model_type!r:.60} model, which minillm cannot run; it runs {', '.join(FAMILIES)}"
            )
    if (quantised := merged.get("quantization_config")) and quantised.get("quant_method") != "mxfp4":
        raise ModelError(f"{source} is quantised for another runtime; use its original weights, or a GGUF of it")
    problems = []
    for architecture, recipe in RECIPES.items():
        if stated["model_type"] in recipe.model_types:
            renamed = {usual: merged[own] for own, usual in recipe.aliases.items() if merged.get(own) is not None}
            config = Config({**recipe.defaults, **renamed, **merged})
            if not recipe.suits(config):
                continue
            problems.append(list(_unmet(config, recipe, pools)))
            if not problems[-1]:
                return architecture, config
    raise ModelError(f"{source} {min(problems, key=len)[0]}, which minillm cannot run")


def _unmet(config: Config, recipe: Recipe, pools: bool) -> Iterator[str]:
    for name in config.get("architectures") or []:
        if not (re.search(recipe.classes, name) or (pools and name.endswith("Model"))):  # which has no head
            yield f"is a {name:.60}"
    for key, value in recipe.requires.items():
        if config.get(key) not in (value, None):
            yield f"sets {key} to {config[key]!r:.60}"


def _differences(config: Config, spec: ModelSpec, recipe: Recipe) -> Iterator[str]:
    """What config.json says and the keys could not."""
    if recipe.activations and config.text("hidden_act", "silu") not in recipe.activations:
        yield f"uses the activation {config['hidden_act']!r:.60}"
    if spec.causal and (config.get("is_causal") is False or config.get("use_bidirectional_attention") in (True, "all")):
        yield "has attention that is not causal"
    mixers = [layer.mixer for layer in spec.layers]
    for index, (kind, mixer) in enumerate(zip(config.texts("layer_types", []), mixers, strict=False)):
        window = (config.window if spec.causal else config.window // 2 + 1) if kind == "sliding_attention" else 0
        seen = {min(each or spec.context, spec.context) for each in (window, getattr(mixer, "window", 0))}
        if mixer.kind != current_name(kind).removeprefix("full_").removeprefix("sliding_") or len(seen) > 1:
            yield f"has {kind!r:.60} as layer {index}"
    attention = [mixer for mixer in mixers if isinstance(mixer, AttentionSpec)]
    if any(bool(x) != bool(y.rope) for x, y in zip(config.get("no_rope_layers") or [], attention, strict=False)):
        yield "has its own no_rope_layers"
    scalar = config.number("query_pre_attn_scalar", 0.0)
    if scalar and not all(math.isclose(mixer.scale**-2, scalar) for mixer in attention):
        yield f"sets query_pre_attn_scalar to {scalar:g}"


def _rope_keys(config: Config, recipe: Recipe) -> dict[str, Any]:
    rope, context = config.rope(), config.integer("max_position_embeddings", 2048)
    kind, original = rope.text("rope_type"), rope.integer("original_max_position_embeddings", context)
    keys: dict[str, Any] = {
        "rope.dimension_count": int(config.head_size * rope.number("partial_rotary_factor", 1.0)),
        "rope.freq_base": rope.number("rope_theta"),
    }
    if kind in ("default", "llama3", "proportional"):
        return keys
    keys["rope.scaling.original_context_length"] = original
    if kind in ("longrope", "su"):
        stretch = max(1.0, rope.number("factor", context / original))
        magnitude = rope.number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original)))
        return keys | {"rope.scaling.attn_factor": magnitude}
    if kind not in ("linear", "yarn"):
        raise ModelError(f"minillm cannot run this model's {kind!r:.60} RoPE scaling")
    for key, usual in _USUAL_YARN.items():
        if kind == "yarn" and key not in recipe.yarn_settings and rope.get(key) not in (usual, None):
            raise ModelError(f"minillm cannot convert this model's 'yarn' RoPE scaling, which sets its own {key}")
    return keys | {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}


def _divisors(rope: Metadata, size: int) -> dict[str, NDArray[np.floating]]:
    fixed, long, short = DIVISOR_NAMES
    pairs = np.arange(size // 2)
    match rope["rope_type"]:
        case "llama3":  # pairs that turn often in the original context keep their speed, and slow ones are stretched
            frequencies = rope.number("rope_theta") ** (-2 * pairs / size)
            turns = rope.number("original_max_position_embeddings") * frequencies / (2 * np.pi)
            kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
            return {fixed: 1 / (kept + (1 - kept) / rope.number("factor"))}
        case "proportional":
            turning = pairs < int(size * rope.number("partial_rotary_factor", 1.0) / 2)
            return {fixed: np.where(turning, rope.number("factor", 1.0), _NEVER_TURNS)}
        case "longrope" | "su":
            factors = {long: rope["long_factor"], short: rope["short_factor"]}
            return {name: np.array(values, float).reshape(len(pairs)) for name, values in factors.items()}
    return {}


def sampling_keys(folder: Path, context: int) -> dict[str, Any]:
    """A file that says nothing of sampling, as one that transformers made by itself, leaves minillm's defaults."""
    stated = Metadata(read_json(folder / "generation_config.json"))
    keys: dict[str, Any] = {}
    if any(stated.get(name) is not None for name in ("do_sample", *_SAMPLERS)):
        keys = {key: float(stated.number(name, default)) for name, (key, default) in _SAMPLERS.items()}
        keys["top_k"] = max(0, int(keys["top_k"]))
    # Publishers who state a temperature often omit do_sample, which other servers do not read.
    if not stated.flag("do_sample", True):
        keys["temp"] = 0.0
    if (penalty := stated.number("repetition_penalty", 1.0)) != 1:
        keys |= {"penalty_repeat": penalty, "penalty_last_n": context}  # transformers looks back on every token
    keys |= {name: value for name, off in _LACKING.items() if (value := stated.number(name, off)) != off}
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    if suppressed := stated.get("suppress_tokens"):
        keys["tokenizer.ggml.suppress_tokens"] = [int(token) for token in suppressed]
    return keys
