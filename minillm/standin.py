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
STANDINS = {
    "tinyllama": Standin("llama", 32000, True, dimensions(22, 2048, 5632, 32, 4, 2048)),
    "llama-7b": Standin("llama", 32000, True, dimensions(32, 4096, 14336, 32, 8, 32768) | _WIDE_ROPE),
    "qwen3-0.6b": Standin("qwen3", 151936, False, _QWEN3),
    "gemma3-1b": Standin("gemma3", 262144, False, _GEMMA3),
    "qwen3.5-0.8b": Standin("qwen35", 248320, False, _QWEN35),
    "qwen3-30b-a3b": Standin("qwen3moe", 151936, True, _QWEN3_MOE),
    "qwen3-30b-a3b-quarter": Standin("qwen3moe", 151936, True, _QWEN3_MOE | {"block_count": 12}),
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
        **{f"{architecture}.{key}": value for key, value in keys.items()},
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
    if len(shape) > 1:
        return random_weights(type_name, math.prod(shape[1:]), shape[0], rng)
    gains = rng.uniform(0.5, 1.5, shape)
    return Weights.from_floats(-0.1 * gains if name.endswith("ssm_a") else gains)  # a decay rate must be negative
