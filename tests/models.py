"""Tiny seeded models of every architecture."""

import math
import zlib
from pathlib import Path

import numpy as np

from minillm.arch import spec_of, tensor_shapes
from minillm.arch.mixes import is_matrix
from minillm.files.writer import write_gguf
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.standin import delta_net, dimensions, experts, head_size, latent, mamba, model_metadata, nemotron

WINDOW = {"attention.sliding_window": 8}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
QKV_BIASES = ["attn_q.bias", "attn_k.bias", "attn_v.bias"]

# Architecture: layers, keys, and optional tensors (a layer's are named without "blk.N.").
TINY = {
    "llama": (2, {}, ["output.weight"]),
    "qwen2": (2, {"rope.freq_base": 1e6}, QKV_BIASES),
    "qwen3": (2, head_size(32), []),
    "gemma2": (2, head_size(32) | WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, []),
    "gemma3": (
        6,
        head_size(32) | WINDOW | {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        [],
    ),
    "phi3": (
        2,
        {"rope.dimension_count": 12, "rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 1.2},
        ["output.weight", "attn_qkv.weight", "rope_factors_long.weight", "rope_factors_short.weight"],
    ),
    "granite": (2, {"embedding_scale": 12.0, "residual_scale": 0.3, "attention.scale": 0.1, "logit_scale": 4.0}, []),
    "smollm3": (4, {}, []),
    "mistral3": (
        2,
        YARN
        | {
            "rope.scaling.original_context_length": 16,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.5,
        },
        [],
    ),
    "qwen35": (5, head_size(32) | delta_net(2, 4, 16, turned=8), []),
    "gemma4": (
        6,
        head_size(64)
        | head_size(32, "_swa")
        | WINDOW
        | {
            "attention.sliding_window_pattern": [True, False, True, False, True, False],
            "attention.shared_kv_layers": 2,
            "embedding_length_per_layer_input": 32,
            "final_logit_softcapping": 3.0,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e3,
            "rope.dimension_count": 64,
            "rope.dimension_count_swa": 32,
        },
        ["rope_freqs.weight", "attn_v.weight", "layer_output_scale.weight"],
    ),
    "gpt2": (
        2,
        {"attention.layer_norm_epsilon": 1e-5, "attention.head_count_kv": 4},
        ["attn_qkv.weight", "attn_qkv.bias", "attn_output.bias", "ffn_up.bias", "ffn_down.bias"],
    ),
    "lfm2": (4, {"attention.head_count_kv": [0, 2, 0, 0], "shortconv.l_cache": 3}, []),
}
EXPERTS = experts(6, 2, 96)
PLANAR = {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1}
EXPERT_BIASES = [f"ffn_{name}.bias" for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")]
TINY |= {
    "granitemoe": (2, TINY["granite"][1] | {"expert_count": 6, "expert_used_count": 3}, []),
    "qwen3moe": (2, TINY["qwen3"][1] | EXPERTS, []),
    "qwen3vl": (2, TINY["qwen3"][1] | PLANAR, []),
    "qwen3vlmoe": (2, TINY["qwen3"][1] | PLANAR | EXPERTS, []),
    "qwen35moe": (4, TINY["qwen35"][1] | EXPERTS | {"expert_shared_feed_forward_length": 160}, []),
    "lfm2moe": (4, TINY["lfm2"][1] | EXPERTS | {"leading_dense_block_count": 1, "expert_gating_func": 2}, []),
    "gpt-oss": (
        2,
        head_size(32) | WINDOW | YARN | EXPERTS,
        ["output.weight", "attn_output.bias", *QKV_BIASES, *EXPERT_BIASES],
    ),
}
TINY |= {
    "granitehybrid": (
        3,
        mamba(4, 32, 1, 16)
        | {"embedding_scale": 2.0, "residual_scale": 0.6, "attention.scale": 0.4, "logit_scale": 4.0}
        | {"attention.head_count_kv": [0, 2, 0], "rope.scaling.finetuned": False},
        [],
    ),
    "nemotron_h": (5, mamba(6, 16, 3, 24) | nemotron("M-*M-", 128, 2), ["output.weight"]),
    "nemotron_h_moe": (
        4,
        mamba(4, 32, 2, 16)
        | nemotron("ME*E", 96, 2)
        | EXPERTS
        | {"expert_shared_feed_forward_length": 160, "expert_weights_norm": True, "expert_weights_scale": 2.5},
        ["output.weight"],
    ),
    "qwen3next": (4, TINY["qwen35moe"][1] | {"rope.dimension_sections": None}, []),
}

LATENT = latent(rank=64, query_rank=32, plain=32, turned=16, value=32) | experts(6, 2, 96)
LATENT |= {"leading_dense_block_count": 1, "expert_shared_count": 2, "expert_gating_func": 2}
TINY["deepseek2"] = (3, LATENT | {"expert_weights_norm": True, "expert_weights_scale": 1.8}, ["output.weight"])

_BERT = {"attention.layer_norm_epsilon": 1e-12, "attention.causal": False, "attention.head_count_kv": 4}
_BERT |= {"pooling_type": 1, "tokenizer.ggml.token_type_count": 2}
ENCODERS = {
    "bert": (2, _BERT, ["token_types.weight", *QKV_BIASES, "attn_output.bias", "ffn_up.bias", "ffn_down.bias"]),
    "nomic-bert": (2, _BERT | {"rope.freq_base": 1e3}, ["token_types.weight", "attn_qkv.weight"]),
    "modern-bert": (4, _BERT | WINDOW | {"rope.freq_base": 1e5, "rope.freq_base_swa": 1e2}, []),
    "gemma-embedding": (6, head_size(32) | WINDOW | {"rope.freq_base": 1e6, "pooling_type": 1}, []),
}


def tiny_model(
    folder,
    architecture="llama",
    type_name="F32",
    *,
    layers=None,
    width=None,
    hidden=None,
    heads=4,
    kv_heads=2,
    context=512,
    vocabulary=512,
    seed=0,
    optional=None,
    tensors=None,
    after=None,
    **keys,
):
    """Write a runnable GGUF file with a tokenizer and a ChatML template, and return its path.

    Every matrix has the type `type_name`. `optional` replaces the architecture's list of optional tensors. `tensors`
    adds or replaces float tensors, or drops those given as None. Other keywords do the same for metadata keys, which
    take the architecture's prefix unless they begin with "general." or "tokenizer.". Keys in `after` change once the
    tensors' shapes are settled, so they can contradict them.
    """
    depth, own_keys, own_optional = (TINY | ENCODERS)[architecture]
    width = width or max(64, TYPES[type_name].block_size)
    metadata = model_metadata(
        architecture,
        vocabulary,
        dimensions(layers or depth, width, hidden or 2 * width, heads, kv_heads, context),
    )
    metadata = _with_keys(metadata, own_keys | keys)
    spec = spec_of(metadata, vocabulary)
    optional = own_optional if optional is None else optional
    shapes = tensor_shapes(
        spec, {*optional, *(f"blk.{i}.{name}" for i in range(len(spec.layers)) for name in optional)}
    )
    given = tensors or {}
    shapes |= {name: values.shape[::-1] for name, values in given.items() if values is not None}
    shapes = {name: shape for name, shape in shapes.items() if given.get(name, shape) is not None}

    def type_of(name, shape):
        whole_blocks = shape[0] % TYPES[type_name].block_size == 0
        return type_name if is_matrix(name, shape) and whole_blocks and name not in given else "F32"

    types = {name: type_of(name, shape) for name, shape in shapes.items()}

    def make(name):
        if name in given:
            return Weights.from_floats(given[name].reshape(-1, given[name].shape[-1]))
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        if types[name] != "F32":
            return random_weights(type_name, math.prod(shapes[name][1:]), shapes[name][0], rng)
        return Weights.from_floats(
            _floats(architecture, name, rng.random(shapes[name][::-1])).reshape(-1, shapes[name][0])
        )

    path = Path(folder) / f"{architecture}-{type_name}.gguf"
    write_gguf(path, _with_keys(metadata, after or {}), shapes, types, lambda name: [make(name)])
    return path


def _with_keys(metadata, keys):
    prefix = metadata["general.architecture"] + "."
    metadata = dict(metadata)
    for key, value in keys.items():
        metadata[key if key.startswith(("general.", "tokenizer.", prefix)) else prefix + key] = value
    numeric = {
        key: np.array(value) for key, value in metadata.items() if type(value) is list and type(value[0]) is not str
    }
    return {key: value for key, value in (metadata | numeric).items() if value is not None}


def _floats(architecture, name, uniform):
    """Norms and biases are far from 1 and 0, so that leaving one out shows. Recorded logits depend on these."""
    if name.endswith("_exps.bias") and architecture == "gpt-oss" and "down" not in name:  # past the clamp's limit
        return 16 * uniform - 8
    if name.endswith("bias"):
        return 2 * uniform - 1
    if name.endswith("ssm_a"):
        return -0.02 - 0.5 * uniform
    if (uniform.ndim > 1 and not name.endswith("ssm_norm.weight")) or name.endswith("inp_shexp.weight"):
        return (uniform - 0.5) * np.sqrt(12 / uniform.shape[-1])
    if name.startswith("rope_"):
        return 1 + 4 * uniform
    if architecture == "gemma4" and name.endswith("attn_q_norm.weight"):  # its scores have no scale of their own
        return 0.05 + 0.25 * uniform
    return 0.3 + 1.5 * uniform
