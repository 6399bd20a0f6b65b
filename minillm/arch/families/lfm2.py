"""LFM2 and LFM2.5: a gated short convolution in the layers that have no key heads."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from minillm.arch.blocks import attention, feed_forward, head
from minillm.arch.images import with_images
from minillm.arch.keys import MAX_TAPS, Keys
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Config, Recipe, decoder_keys, gated_names
from minillm.arch.spec import Mixer, ModelSpec
from minillm.program import Add, Gate, Op, ShortConv


@dataclass(frozen=True)
class ConvSpec(Mixer):
    kind = "conv"
    taps: int


def read(keys: Keys) -> ModelSpec:
    convolution = ConvSpec(taps=keys.count("shortconv.l_cache", least=2, most=MAX_TAPS))
    window = keys.count("attention.sliding_window", 0, least=0)
    mixers: list[Mixer] = [
        keys.attention(layer, neox=True, head_norms=True, window=window)
        if keys.per_layer("attention.head_count_kv", layer, least=0)
        else convolution
        for layer in keys.layers
    ]
    return keys.model(mixers, _forward)


def _forward(model: Parameters) -> Op:
    x = model.stack(with_images(model.embed("token_embd"), model), _layer)
    return head(model.norm("token_embd_norm", x), model)


def _layer(x: Op, block: Parameters) -> Op:
    mixer, normed = block.layer.mixer, block.norm("attn_norm", x)
    x = Add(x, _convolution(normed, block, mixer) if isinstance(mixer, ConvSpec) else attention(normed, block))
    return Add(x, feed_forward(block.norm("ffn_norm", x), block))


def _convolution(x: Op, block: Parameters, spec: ConvSpec) -> Op:
    """Blend each column with its last few values, between two gates."""
    linears = block.linear("shortconv.in_proj", x.width, 3 * x.width).split(x.width, x.width, x.width)
    before, after, values = (linear(x) for linear in linears)
    blended = ShortConv(Gate(before, values, "identity"), block.taps("shortconv.conv", spec.taps, x.width), "identity")
    return block.project("shortconv.out_proj", Gate(after, blended, "identity"), x.width)


def checkpoint_keys(config: Config) -> dict[str, Any]:
    keys, hidden = decoder_keys(config), config.integer("block_ff_dim", 0) or config.integer("intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", False):
        hidden = int(config.number("block_ffn_dim_multiplier", 1.0) * (2 * hidden // 3))
        hidden += -hidden % config.integer("block_multiple_of", 256)
    listed = config.get("full_attn_idxs") or config.layers
    attends = config.are("full_attention") if config.get("layer_types") else np.isin(config.layers, listed)
    return keys | {
        "feed_forward_length": hidden,
        "attention.head_count_kv": attends * keys["attention.head_count_kv"],
        "attention.layer_norm_rms_epsilon": config.number("norm_eps", 1e-5),
        "shortconv.l_cache": config.integer("conv_L_cache", 3),
    }


RECIPE = Recipe(
    ("lfm2", "lfm2_vl"),
    checkpoint_keys,
    defaults={"rope_theta": 1e6, "block_auto_adjust_ff_dim": True},
    requires={"conv_bias": False},
    model_names={"token_embd_norm": "model.embedding_norm"},
    layer_names={
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
        **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "ffn_norm": "ffn_norm",
        **gated_names("", "feed_forward", "w1 w3 w2"),
    },
)
