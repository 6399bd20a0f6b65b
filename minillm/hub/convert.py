"""Converts a llama-family Hugging Face folder to GGUF, a few rows at a time."""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from minillm.arch import FAMILIES, tensor_shapes
from minillm.arch.keys import Keys
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.files.metadata import Metadata
from minillm.files.writer import write_gguf
from minillm.hub.checkpoint import read_json, read_tensors
from minillm.hub.tokenizer_keys import tokenizer_keys
from minillm.quant.types import TYPES, TensorType
from minillm.quant.weights import Weights

_MODEL_TYPES = ("llama", "mistral")
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}  # by GGUF's name
_MODULES |= {"attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj", "ffn_norm": "post_attention_layernorm"}
_MODULES |= {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_MODULES |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_WEIGHTS_A_PASS = 1 << 20
# llama.cpp derives these from YaRN's factor, and would silently run another model if they were set.
_YARN_TUNING = {"attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"}


class _Output(NamedTuple):
    name: str
    source: Weights
    shape: tuple[int, ...]  # rows first
    type: TensorType
    rotary_heads: int = 0  # if not 0, the heads whose rows RoPE pairs up


def convert(folder: Path, output: Path, type_name: str, name: str) -> None:
    """Write the model whole or not at all. `type_name` is F16, Q8_0, Q4_0 or Q4_1."""
    config = read_json(folder / "config.json")
    check_config(config, str(folder))
    tensors = read_tensors(folder)
    try:
        settings = Metadata(config)
        metadata = {
            "general.architecture": "llama",
            "general.name": name,
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{type_name}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **_model_keys(settings),
        }
        outputs = {each.name: each for each in _outputs(settings, Metadata(metadata), tensors, TYPES[type_name])}
        metadata |= tokenizer_keys(folder, settings.integer("vocab_size"), config)
        shapes = {tensor.name: tensor.shape[::-1] for tensor in outputs.values()}
        types = {tensor.name: tensor.type.name for tensor in outputs.values()}
        write_gguf(output, metadata, shapes, types, lambda tensor: _stored_rows(outputs[tensor]))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, struct.error) as error:
        raise ModelError(f"{folder} has malformed config or tokenizer files: {error!r:.200}") from error


def check_config(config: dict[str, Any], source: str) -> None:
    """Refuse what cannot be converted, before any weights are fetched."""
    if not config:
        raise ModelError(f"{source} has no config.json, so it is not a safetensors model")
    if config.get("model_type") not in _MODEL_TYPES:
        problem = f"is a {config.get('model_type')!r} model"
    elif config.get("quantization_config"):
        problem = "is quantised for another runtime"
    elif config.get("hidden_act", "silu") != "silu":
        problem = f"uses the activation {config['hidden_act']!r}"
    else:
        return
    raise ModelError(f"{source} {problem}; minillm converts plain llama and mistral models, so download a GGUF of it")


def _head_shape(config: Metadata) -> tuple[int, int, int]:
    """(query heads, key and value heads, head size)"""
    heads = config.integer("num_attention_heads")
    head_size = config.integer("head_dim", config.integer("hidden_size") // heads)
    return heads, config.integer("num_key_value_heads", heads), head_size


def _rope(config: Metadata) -> Metadata:
    """Version 5 of transformers gathers into `rope_parameters` what earlier ones scatter."""
    stated = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return Metadata(
        {"rope_theta": config.number("rope_theta", 10000.0), "rope_type": stated.get("type", "default")} | stated
    )


def _model_keys(config: Metadata) -> dict[str, Any]:
    heads, kv_heads, head_size = _head_shape(config)
    context = config.integer("max_position_embeddings", 2048)
    rope = _rope(config)
    keys: dict[str, Any] = {
        # GGUF's llama has no sliding window, and equals Mistral only inside it.
        "context_length": min(context, config.integer("sliding_window", 0) or context),
        "vocab_size": config.integer("vocab_size"),
        "embedding_length": config.integer("hidden_size"),
        "feed_forward_length": config.integer("intermediate_size"),
        "block_count": config.integer("num_hidden_layers"),
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope.dimension_count": head_size,
        "rope.freq_base": rope.number("rope_theta"),
    }
    scaling = rope.text("rope_type")
    if (scaling == "yarn" and rope.keys() & _YARN_TUNING) or scaling not in ("default", "llama3", "linear", "yarn"):
        raise ModelError(f"minillm cannot convert this model's {scaling!r} RoPE scaling; download a GGUF of it")
    if scaling in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling
        keys["rope.scaling.factor"] = rope.number("factor")
        keys["rope.scaling.original_context_length"] = rope.integer("original_max_position_embeddings", context)
    for key, value in keys.items():
        if not isinstance(value, str) and not 0 < value < 2**32:
            raise ModelError(f"config.json gives the impossible {key} of {value}")
    return {f"llama.{key}": value for key, value in keys.items()}


def _llama3_divisors(rope: Metadata, head_size: int) -> NDArray[np.float64]:
    """Pairs that turn often in the original context keep their speed, slow ones are stretched, the rest blend."""
    frequencies = rope.number("rope_theta") ** -(np.arange(0, head_size, 2) / head_size)
    turns = rope.number("original_max_position_embeddings") * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return 1 / (kept + (1 - kept) / rope.number("factor"))


def _source_name(name: str) -> str:
    *layer, module, part = name.split(".")
    return ".".join([*(["model.layers", layer[1]] if layer else []), _MODULES.get(module, module), part])


def _outputs(config: Metadata, keys: Metadata, tensors: dict[str, Tensor], kind: TensorType) -> Iterator[_Output]:
    """Every tensor that the decoder asks for, checked against the shape that it asks with."""
    heads, kv_heads, head_size = _head_shape(config)
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    unused = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if tied := config.flag("tie_word_embeddings", "lm_head.weight" not in tensors):
        unused.pop("lm_head.weight", None)
    spec = replace(FAMILIES["llama"](Keys(keys)), vocabulary=config.integer("vocab_size"))
    biases = [f"blk.{layer}.{module}.bias" for layer in range(len(spec.layers)) for module in _MODULES] + [
        "output.bias"
    ]
    optional = [name for name in biases if _source_name(name) in unused] + ["output.weight"] * (not tied)
    for name, shape in tensor_shapes(spec, set(optional)).items():
        if not (tensor := unused.pop(_source_name(name), None)):
            raise ModelError(f"the model lacks the tensor {_source_name(name)!r}")
        if tensor.shape != shape:
            raise ModelError(f"{tensor.name!r} has shape {tensor.shape[::-1]}, and config.json implies {shape[::-1]}")
        # The output head loses most from rounding, so it keeps at least eight bits.
        is_head = name == ("token_embd.weight" if tied else "output.weight")
        stored = TYPES["Q8_0"] if is_head and kind.name != "F16" else kind
        stored = TYPES["F32"] if len(shape) == 1 else TYPES["F16"] if shape[0] % stored.block_size else stored
        rotary_heads = {"attn_q": heads, "attn_k": kv_heads}.get(name.split(".")[-2], 0)
        yield _Output(name, tensor.weights(), shape[::-1], stored, rotary_heads)
    if unused:
        raise ModelError(f"the model has a tensor {min(unused)!r} that llama lacks; download a GGUF of it")
    if _rope(config).text("rope_type") == "llama3":
        divisors = _llama3_divisors(_rope(config), head_size)
        yield _Output("rope_freqs.weight", Weights.from_floats(divisors), divisors.shape, TYPES["F32"])


def _stored_rows(tensor: _Output) -> Iterator[Weights]:
    source = tensor.source
    step = source.rows if tensor.rotary_heads else max(1, _WEIGHTS_A_PASS // source.columns)
    for first in range(0, source.rows, step):
        values = source.take(slice(first, first + step)).to_floats()
        if not np.abs(values).max() <= np.finfo(np.float32 if tensor.type.name == "F32" else np.float16).max:
            raise ModelError(f"tensor {source.name!r} holds values that are NaN, or too large for {tensor.type.name}")
        if tensor.rotary_heads:
            # transformers pairs a head's two halves, and GGUF's llama pairs neighbours.
            halves = values.reshape(tensor.rotary_heads, 2, -1, *tensor.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        yield Weights.from_floats(values, tensor.type.name)
    source.release()
