"""Qwen3.5: three gated delta-net layers to each layer of gated attention."""

from typing import Any

import numpy as np

from minillm.arch.keys import MAX_TAPS, Keys
from minillm.arch.recipe import Config, Order, Recipe, decoder_keys
from minillm.arch.spec import DeltaNetSpec, Mixer, ModelSpec
from minillm.errors import ModelError

_MAX_STATE_SIZE = 256  # a head's memory is its square, which the size of the file does not bound


def read(keys: Keys) -> ModelSpec:
    delta_net = DeltaNetSpec(
        key_heads=keys.count("ssm.group_count"),
        value_heads=keys.count("ssm.time_step_rank"),
        head_size=keys.count("ssm.state_size", most=_MAX_STATE_SIZE),
        taps=keys.count("ssm.conv_kernel", least=2, most=MAX_TAPS),
    )
    # Its RoPE has sections for an image's rows and columns. For text they all hold the position, which is plain RoPE.
    mixers: list[Mixer] = [
        delta_net
        if keys.marked(layer, "attention.recurrent_layers", "full_attention_interval", period=4)
        else keys.attention(layer, neox=True, head_norms=True, gated=True)
        for layer in keys.layers
    ]
    return keys.model(mixers, ffn_norm="post_attention_norm")


def checkpoint_keys(config: Config) -> dict[str, Any]:
    size, value_heads = config.integer("linear_key_head_dim"), config.integer("linear_num_value_heads")
    if config.integer("linear_value_head_dim") != size:
        raise ModelError("the model's linear attention has key and value heads of two sizes, which minillm cannot run")
    return decoder_keys(config) | {
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": size,
        "ssm.group_count": config.integer("linear_num_key_heads"),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * size,
        "full_attention_interval": config.integer("full_attention_interval", 4),
        "attention.recurrent_layers": config.are("linear_attention") if config.get("layer_types") else None,
        "rope.dimension_sections": np.array([*config.rope().get("mrope_section", [11, 11, 10]), 0][:4], int),
    }


def _values_in_turn(mixer: Mixer) -> dict[str, Order]:
    """In a checkpoint the value heads that share a key head are neighbours. In GGUF the key heads take turns."""
    if not isinstance(mixer, DeltaNetSpec):
        return {}
    heads = np.arange(mixer.value_heads).reshape(mixer.key_heads, -1).T.ravel()
    values = (heads[:, None] * mixer.head_size + np.arange(mixer.head_size)).ravel()
    stacked = np.concatenate([np.arange(first := 2 * mixer.widths[0]), first + values])
    rows = {"attn_qkv": stacked, "ssm_conv1d": stacked, "attn_gate": values}
    rows |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), heads)
    return {"ssm_out": (None, values), **{name: (order, None) for name, order in rows.items()}}


RECIPE = Recipe(
    ("qwen3_5", "qwen3_5_text"),
    checkpoint_keys,
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
    layer_names={
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
    orders=_values_in_turn,
    values={r"(?<!ssm_)norm\.weight": lambda gain: gain + 1, "ssm_a$": lambda rate: -np.exp(rate, dtype=float)},
)
