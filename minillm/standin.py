"""Seeded models with a published model's shapes and tensor types. Speed does not depend on the weights' values."""

import math
import string
from collections.abc import Mapping
from itertools import count, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minillm.arch import spec_of, tensor_shapes
from minillm.arch.mixes import QUANTS, mixed_type
from minillm.errors import InputError
from minillm.quant.random import random_weights
from minillm.quant.weights import Weights
from minillm.storage import cache_folder

_REVISION = 3  # in the cached file's name; raise it when the contents change


def dimensions(layers: int, width: int, hidden: int, heads: int, kv_heads: int, context: int) -> dict[str, Any]:
    """The keys that every architecture has, without its prefix."""
    return {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "context_length": context,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def head_size(size: int, suffix: str = "") -> dict[str, Any]:
    return {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}


def experts(count: int, used: int, hidden: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


def delta_net(key_heads: int, value_heads: int, size: int, turned: int) -> dict[str, Any]:
    """Qwen3.5's own keys. RoPE turns `turned` columns, in three sections."""
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * size,
        "full_attention_interval": 4,
        "rope.dimension_count": turned,
        "rope.dimension_sections": [(turned // 2 + extra) // 3 for extra in (2, 1, 0)] + [0],
    }


def mamba(heads: int, head_size: int, groups: int, state_size: int = 128) -> dict[str, Any]:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_size,
    }


def nemotron(pattern: str, hidden: int, kv_heads: int) -> dict[str, Any]:
    """Its layers: M for Mamba, * for attention, and - or E for a feed-forward network."""
    return {
        "block_count": len(pattern),
        "feed_forward_length": [hidden * (symbol in "-E") for symbol in pattern],
        "attention.head_count_kv": [kv_heads * (symbol == "*") for symbol in pattern],
        "attention.layer_norm_epsilon": 1e-5,
    }


def latent(rank: int, query_rank: int, plain: int, turned: int, value: int) -> dict[str, Any]:
    """Latent attention's keys. A head's key is `plain` columns, and `turned` ones for RoPE."""
    sizes = {"key_length": rank + turned, "value_length": rank, "key_length_mla": plain + turned}
    sizes |= {"value_length_mla": value, "kv_lora_rank": rank, "q_lora_rank": query_rank, "head_count_kv": 1}
    return {f"attention.{name}": size for name, size in sizes.items()} | {"rope.dimension_count": turned}


class Standin(NamedTuple):
    architecture: str
    vocabulary: int
    own_head: bool  # or else it reuses the embedding
    keys: dict[str, Any]


_WIDE_ROPE = {"rope.freq_base": 1e6}
_QWEN3 = dimensions(28, 1024, 3072, 16, 8, 40960) | head_size(128) | _WIDE_ROPE
_GEMMA3 = dimensions(26, 1152, 6912, 4, 1, 32768) | head_size(256) | _WIDE_ROPE | {"attention.sliding_window": 512}
_QWEN35 = dimensions(24, 1024, 3584, 8, 2, 262144) | head_size(256) | _WIDE_ROPE | delta_net(16, 16, 128, turned=64)
_QWEN3_MOE = dimensions(48, 2048, 6144, 32, 4, 40960) | head_size(128) | _WIDE_ROPE | experts(128, 8, 768)
_QWEN3_NEXT = dimensions(48, 2048, 5120, 16, 2, 262144) | head_size(256) | _WIDE_ROPE | experts(512, 10, 512)
_QWEN3_NEXT |= delta_net(16, 32, 128, turned=64) | {"expert_shared_feed_forward_length": 512}
del _QWEN3_NEXT["rope.dimension_sections"]
_GRANITE_H = dimensions(32, 768, 2048, 12, 4, 32768) | mamba(48, 32, groups=1) | {"rope.scaling.finetuned": False}
_GRANITE_H["attention.head_count_kv"] = [4 * (layer in (10, 13, 17, 27)) for layer in range(32)]
_GRANITE_H |= {"embedding_scale": 12.0, "residual_scale": 0.246, "attention.scale": 1 / 64, "logit_scale": 3.0}
_NEMOTRON = dimensions(42, 3136, 12544, 40, 8, 262144) | head_size(128) | mamba(96, 80, groups=8)
_NEMOTRON |= nemotron("M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-", 12544, 8)
_NEMOTRON_MOE = dimensions(52, 2688, 1856, 32, 2, 262144) | head_size(128) | mamba(64, 64, groups=8)
_NEMOTRON_MOE |= nemotron(5 * "MEMEM*E" + "MEMEMEM*EMEMEMEME", 1856, 2) | experts(128, 6, 1856)
_NEMOTRON_MOE |= {"expert_shared_feed_forward_length": 3712, "expert_weights_norm": True, "expert_weights_scale": 2.5}
_GLM = dimensions(47, 2048, 10240, 20, 1, 202752) | latent(512, 768, 192, 64, 256) | _WIDE_ROPE | experts(64, 4, 1536)
_GLM |= {"leading_dense_block_count": 1, "expert_shared_count": 1, "expert_gating_func": 2, "expert_weights_norm": True}
_MODERN_BERT = dimensions(22, 768, 1152, 12, 12, 8192) | {"attention.sliding_window": 128, "rope.freq_base": 1.6e5}
_MODERN_BERT |= {"attention.layer_norm_epsilon": 1e-5, "attention.causal": False, "pooling_type": 1}
STANDINS = {
    "tinyllama": Standin("llama", 32000, True, dimensions(22, 2048, 5632, 32, 4, 2048)),
    "llama-7b": Standin("llama", 32000, True, dimensions(32, 4096, 14336, 32, 8, 32768) | _WIDE_ROPE),
    "qwen3-0.6b": Standin("qwen3", 151936, False, _QWEN3),
    "gemma3-1b": Standin("gemma3", 262144, False, _GEMMA3),
    "qwen3.5-0.8b": Standin("qwen35", 248320, False, _QWEN35),
    "qwen3-30b-a3b": Standin("qwen3moe", 151936, True, _QWEN3_MOE),
    "qwen3-30b-a3b-quarter": Standin("qwen3moe", 151936, True, _QWEN3_MOE | {"block_count": 12}),
    "qwen3-next-80b-a3b": Standin("qwen3next", 151936, True, _QWEN3_NEXT),
    "qwen3-next-80b-a3b-twelfth": Standin("qwen3next", 151936, True, _QWEN3_NEXT | {"block_count": 4}),
    "granite-4.0-h-350m": Standin("granitehybrid", 100352, False, _GRANITE_H),
    "nemotron-3-nano-4b": Standin("nemotron_h", 131072, True, _NEMOTRON),
    "nemotron-3-nano-30b-a3b": Standin("nemotron_h_moe", 131072, True, _NEMOTRON_MOE),
    "nemotron-3-nano-30b-a3b-seventh": Standin(
        "nemotron_h_moe", 131072, True, _NEMOTRON_MOE | nemotron("MEMEM*E", 1856, 2)
    ),
    "glm-4.7-flash": Standin("deepseek2", 154880, True, _GLM),
    "glm-4.7-flash-eighth": Standin("deepseek2", 154880 // 8, True, _GLM | {"block_count": 6}),
    "modernbert-base": Standin("modern-bert", 50368, False, _MODERN_BERT),
}
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def standin(name: str = "tinyllama", quant: str = "Q4_0") -> Path:
    """The path of a stand-in, which is written to the cache on first use."""
    quant = f"{quant.upper()}_M" if f"{quant.upper()}_M" in QUANTS else quant.upper()
    if name not in STANDINS:
        raise InputError(f"there is no stand-in {name!r}; choose from {', '.join(STANDINS)}")
    if quant not in QUANTS:
        raise InputError(f"there is no {quant!r} stand-in; choose from {', '.join(QUANTS)}")
    path = cache_folder() / "standins" / f"{name}-{quant}-r{_REVISION}.gguf"
    if not path.exists():
        from gguf import LlamaFileType

        from minillm.files.writer import write_gguf

        architecture, vocabulary, own_head, keys = STANDINS[name]
        file_types = {"F32": 0, "MXFP4": 38, "Q1_0": 40, "Q2_0": 41}  # which gguf names otherwise, or not yet
        file_type = file_types[quant] if quant in file_types else LlamaFileType[f"MOSTLY_{quant}"].value
        metadata = model_metadata(architecture, vocabulary, keys)
        metadata |= {"general.name": f"{name} stand-in", "general.file_type": file_type}
        spec = spec_of(metadata, vocabulary)
        shapes = tensor_shapes(spec, ["output.weight"] if own_head else [])
        types = {tensor: mixed_type(quant, spec, tensor, shapes) for tensor in shapes}
        rng = np.random.default_rng(0)
        write_gguf(path, metadata, shapes, types, lambda tensor: [_random(tensor, types[tensor], shapes[tensor], rng)])
    return path


def model_metadata(architecture: str, vocabulary: int, keys: Mapping[str, Any]) -> dict[str, Any]:
    """With a ChatML template, and a SentencePiece vocabulary of bytes and short runs of letters."""
    controls = ["<s>", "</s>"], ["<|im_start|>", "<|im_end|>"]
    fixed = ["<unk>", *controls[0], *(f"<0x{byte:02X}>" for byte in range(256)), *controls[1]]
    kinds = [2, 3, 3, *[6] * 256, 3, 3]  # unknown, control and byte tokens; 1 is normal
    letters = string.ascii_lowercase
    runs = ("".join(run) for length in count() for run in product("▁" + letters, *[letters] * length))
    return {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": np.array(value) if type(value) is list else value for key, value in keys.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": fixed + list(islice(runs, vocabulary - len(fixed))),
        "tokenizer.ggml.scores": -np.arange(vocabulary, dtype=np.float32),
        "tokenizer.ggml.token_type": np.array(kinds + [1] * (vocabulary - len(fixed)), np.int32),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": _CHATML,
    }


def _random(name: str, type_name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Weights:
    if len(shape) > 1 and not name.endswith(("ssm_a", "ssm_d", "_norm.weight")):
        return random_weights(type_name, math.prod(shape[1:]), shape[0], rng)
    gains = rng.uniform(0.5, 1.5, shape[::-1])
    return Weights.from_floats(-0.1 * gains if name.endswith("ssm_a") else gains)  # a decay rate must be negative
