"""Which type each tensor has in llama-quantize's mixes, such as Q4_K_M."""

from collections.abc import Container, Mapping

from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.quant.formats import FAST_TYPES
from minillm.quant.types import TYPES

# llama-quantize's names. Each mix is mostly the type that its name begins with.
QUANTS = [f"{name}_M" if name in ("Q3_K", "Q4_K", "Q5_K") else name for name in FAST_TYPES]
_FOR_SHORT_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}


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
