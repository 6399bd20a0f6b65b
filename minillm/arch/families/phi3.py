"""Phi-3, Phi-3.5 and Phi-4: stacked projections, and RoPE factors for long and short sequences."""

from functools import partial

from minillm.arch.blocks import attention, swiglu
from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Recipe
from minillm.arch.spec import ModelSpec
from minillm.arch.transformer import transformer
from minillm.program import Add, Op


def read(keys: Keys) -> ModelSpec:
    # Published files disagree with their models on attention.sliding_window, so it is ignored, as llama.cpp does.
    return keys.model([keys.attention(layer, neox=True) for layer in keys.layers], partial(transformer, layer=_layer))


def _layer(x: Op, block: Parameters) -> Op:
    x = Add(x, attention(block.norm("attn_norm", x), block))
    normed, hidden = block.norm("ffn_norm", x), block.layer.hidden
    gate, up = block.linear("ffn_up", x.width, 2 * hidden).split(hidden, hidden)
    return Add(x, block.project("ffn_down", swiglu(gate(normed), up(normed)), x.width))


RECIPE = Recipe(("phi3",), layer_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
