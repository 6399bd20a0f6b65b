"""Phi-3, Phi-3.5 and Phi-4: stacked projections, and RoPE factors for long and short contexts."""

from minillm.arch.keys import Keys
from minillm.arch.recipe import Recipe
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    # Published files disagree with their models on attention.sliding_window, so it is ignored, as llama.cpp does.
    return keys.model([keys.attention(layer, neox=True) for layer in keys.layers], fused_gate=True)


RECIPE = Recipe(("phi3",), layer_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
