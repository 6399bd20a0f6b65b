"""Which type each tensor has in llama-quantize's mixes, such as Q4_K_M."""

from collections.abc import Mapping

from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.quant.formats import FAST_TYPES, FLOAT_TYPES
from minillm.quant.types import TYPES

# llama-quantize's names. Each mix is mostly the type that its name begins with.
QUANTS = [f"{name}_M" if name in ("Q3_K", "Q4_K", "Q5_K") else name for name in FAST_TYPES]
_FOR_SHORT_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FOR_SHORT_ROWS |= dict.fromkeys(("Q2_0", "TQ1_0", "TQ2_0"), "Q4_0")

_NEVER_QUANTISED: tuple[str, ...] = ("conv1d.weight", "conv.weight", "ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight")
_NEVER_QUANTISED += ("position_embd.weight", "token_types.weight", "_norm.weight")
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight")
_LAYERS_OF_70B = 80
_EXPERTS_OF_MIXTRAL = 8

Shapes = Mapping[str, tuple[int, ...]]


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Only these are ever quantised: projections and stacks of experts, but not routers, convolutions or positions."""
    return len(shape) > 1 and name.endswith(".weight") and not name.endswith(_NEVER_QUANTISED)


def is_head(name: str, shapes: Shapes) -> bool:
    return name == ("output.weight" if "output.weight" in shapes else "token_embd.weight")


def mixed_type(quant: str, spec: ModelSpec, name: str, shapes: Shapes) -> str:
    """The type that llama-quantize gives a tensor when it has no importance matrix."""
    if not is_matrix(name, shapes[name]):
        return "F32"
    kind = quant.replace("_K_M", "_K")
    if kind in FLOAT_TYPES:
        return kind
    if name.startswith("blk."):
        kind = _layer_type(quant, spec, name, shapes) or kind
    elif is_head(name.removeprefix("per_layer_"), shapes) and kind != "Q8_0":
        kind = "Q6_K"
    elif name == "per_layer_model_proj.weight":
        kind = "F16"
    return next(each for each in (kind, _FOR_SHORT_ROWS.get(kind, "IQ4_NL"), "F16") if _fits(each, shapes[name][0]))


def _fits(type_name: str, columns: int) -> bool:
    return columns % TYPES[type_name].block_size == 0


def _layer_type(quant: str, spec: ModelSpec, name: str, shapes: Shapes) -> str | None:
    """For the tensors that get more bits than the mix's own type."""
    _, number, role, *_ = name.split(".")
    layer, depth = int(number), len(spec.layers)
    if shapes.get(f"blk.{layer}.ffn_gate_inp.weight", ())[1:] == (_EXPERTS_OF_MIXTRAL,):
        if name.endswith((*_VALUES, "attn_k.weight")):
            return "Q8_0"
        if role == "attn_output" and quant in ("Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_NL", "IQ4_XS"):
            return "Q5_K"
    if name.endswith(_VALUES):
        # Layers that have no values, such as convolutions, are not counted.
        values = [other for other in shapes if other.endswith(_VALUES)]
        role, layer, depth = "attn_v", values.index(name), len(values)
    if role == "ffn_down" and not any(each.experts for each in spec.layers):  # nor, here, are layers that have none
        layer = sum(f"blk.{earlier}.ffn_down.weight" in shapes for earlier in range(layer))
    kind = _raised_types(quant, spec, layer, depth).get(role.removesuffix("_exps").removesuffix("_shexp"))
    is_70b = spec.architecture in ("llama", "qwen2") and depth == _LAYERS_OF_70B
    return "Q5_K" if is_70b and role == "attn_v" and (kind or quant)[:4] in ("Q3_K", "Q4_K") else kind


def _raised_types(quant: str, spec: ModelSpec, layer: int, depth: int) -> dict[str, str]:
    attention = [entry.mixer for entry in spec.layers if isinstance(entry.mixer, AttentionSpec)]
    few_values = any(first.heads >= 4 * first.kv_heads for first in attention[:1])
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
