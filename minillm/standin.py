"""Seeded models with a published model's shapes and tensor types. Speed does not depend on the weights' values."""

import math
import string
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from itertools import count, islice, product
from pathlib import Path
from typing import Any

import numpy as np

from minillm.arch import FAMILIES, ModelSpec
from minillm.arch.keys import Keys
from minillm.arch.spec import AttentionSpec
from minillm.arch.tensors import tensor_shapes
from minillm.errors import InputError
from minillm.files.metadata import Metadata
from minillm.progress import track
from minillm.quant.formats import FAST_TYPES
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.storage import atomic, cache_folder, require_space

_REVISION = 1  # in the cached file's name; raise it when the contents change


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


_WIDE_ROPE = {"rope.freq_base": 1e6}
# Name: architecture, vocabulary, whether the head has a tensor of its own, keys.
STANDINS: dict[str, tuple[str, int, bool, dict[str, Any]]] = {
    "tinyllama": ("llama", 32000, True, dimensions(22, 2048, 5632, 32, 4, 2048)),
    "llama-7b": ("llama", 32000, True, dimensions(32, 4096, 14336, 32, 8, 32768) | _WIDE_ROPE),
    "qwen3-0.6b": ("qwen3", 151936, False, dimensions(28, 1024, 3072, 16, 8, 40960) | head_size(128) | _WIDE_ROPE),
    "gemma3-1b": (
        "gemma3",
        262144,
        False,
        dimensions(26, 1152, 6912, 4, 1, 32768) | head_size(256) | _WIDE_ROPE | {"attention.sliding_window": 512},
    ),
    "qwen3.5-0.8b": (
        "qwen35",
        248320,
        False,
        dimensions(24, 1024, 3584, 8, 2, 262144) | head_size(256) | _WIDE_ROPE | delta_net(16, 16, 128, turned=64),
    ),
}
# llama-quantize's names. Each mix is mostly the type that its name begins with.
QUANTS = [f"{name}_M" if name in ("Q3_K", "Q4_K", "Q5_K") else name for name in FAST_TYPES]
_FOR_SHORT_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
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

        architecture, vocabulary, own_head, keys = STANDINS[name]
        file_type = LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]
        metadata = model_metadata(architecture, vocabulary, keys)
        metadata |= {"general.name": f"{name} stand-in", "general.file_type": file_type.value}
        spec = replace(FAMILIES[architecture](Keys(Metadata(metadata))), vocabulary=vocabulary)
        shapes = tensor_shapes(spec, ["output.weight"] if own_head else [])
        types = {tensor: mixed_type(quant, spec, tensor, shapes) for tensor in shapes}
        rng = np.random.default_rng(0)
        write_model(path, metadata, shapes, types, lambda tensor: _random(tensor, types[tensor], shapes[tensor], rng))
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


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Only these are ever quantised."""
    return len(shape) == 2 and not name.endswith(("conv1d.weight", "conv.weight"))


def mixed_type(quant: str, spec: ModelSpec, name: str, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """The type that llama-quantize gives a tensor when it has no importance matrix."""
    if not is_matrix(name, shapes[name]):
        return "F32"
    kind = quant.removesuffix("_M")
    if name.startswith("blk."):
        _, layer, role, _ = name.split(".")
        kind = _layer_types(quant, spec, int(layer)).get("attn_v" if role == "attn_qkv" else role, kind)
    elif _is_head(name, shapes) and kind not in ("F32", "F16", "BF16", "Q8_0"):
        kind = "Q6_K"
    return _FOR_SHORT_ROWS[kind] if shapes[name][0] % TYPES[kind].block_size else kind


def _is_head(name: str, names: Container[str]) -> bool:
    return name == ("output.weight" if "output.weight" in names else "token_embd.weight")


def _layer_types(quant: str, spec: ModelSpec, layer: int) -> dict[str, str]:
    """The tensors of one layer that get more bits than the mix's own type."""
    depth = len(spec.layers)
    attention = next(entry.mixer for entry in spec.layers if isinstance(entry.mixer, AttentionSpec))
    few_values = attention.heads >= 4 * attention.kv_heads
    match quant:
        case "Q4_K_M" | "Q5_K_M" if layer < depth // 8 or layer >= 7 * depth // 8 or (layer - depth // 8) % 3 == 2:
            return {"attn_v": "Q6_K", "ffn_down": "Q6_K"}
        case "Q3_K_M":
            down = "Q5_K" if layer < depth // 16 else "Q4_K"
            return {"attn_v": "Q5_K" if layer < 2 else "Q4_K", "attn_output": "Q4_K", "ffn_down": down}
        case "Q2_K":
            return {"attn_v": "Q4_K" if few_values else "Q3_K", "attn_output": "Q3_K", "ffn_down": "Q3_K"}
        case "IQ4_NL" | "IQ4_XS":
            return {"attn_v": "Q5_K" if few_values else quant, "ffn_down": "Q5_K" if layer < depth // 8 else quant}
    return {}


def _random(name: str, type_name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Weights:
    if len(shape) == 2:
        return random_weights(type_name, shape[1], shape[0], rng)
    gains = rng.uniform(0.5, 1.5, shape)
    return Weights.from_floats(-0.1 * gains if name.endswith("ssm_a") else gains)  # a decay rate must be negative


def write_model(
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    types: Mapping[str, str],
    make: Callable[[str], Weights],
) -> None:
    """Write a GGUF file atomically, holding one tensor in memory at a time."""
    import gguf

    scalars = {int: "UINT32", float: "FLOAT32", bool: "BOOL", str: "STRING"}
    sizes = {name: TYPES[types[name]].row_bytes(math.prod(shape)) for name, shape in shapes.items()}
    require_space(path.parent, sum(sizes.values()))
    with atomic(path) as temporary:
        writer = gguf.GGUFWriter(temporary, metadata["general.architecture"])
        for key, value in metadata.items():
            if isinstance(value, list | np.ndarray):
                writer.add_array(key, value if isinstance(value, list) else value.tolist())
            elif key != "general.architecture":
                writer.add_key_value(key, value, gguf.GGUFValueType[scalars[type(value)]])
        for name, shape in shapes.items():
            writer.add_tensor_info(
                name, shape[::-1], np.dtype("f4"), sizes[name], gguf.GGMLQuantizationType[types[name]]
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name in track(list(shapes), f"Writing {path.name}"):
                writer.write_tensor_data(make(name).data)
        finally:
            writer.close()
