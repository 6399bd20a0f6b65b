"""Nemotron-H and Nemotron Nano: each layer is Mamba-2, attention or a feed-forward network alone. None has RoPE."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minillm.arch.blocks import mlp
from minillm.arch.keys import Keys
from minillm.arch.mamba import MambaSpec, mamba_keys, mamba_names, mamba_or_attention, read_mamba
from minillm.arch.parameters import Layer, Parameters
from minillm.arch.recipe import DECAY_RATES, Config, Recipe, decoder_keys, neighbouring_pairs
from minillm.arch.spec import Mixer, ModelSpec
from minillm.arch.transformer import transformer
from minillm.errors import ModelError
from minillm.program import Add, Op

NAME = "nemotron_h"
_SYMBOLS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


@dataclass(frozen=True)
class _NoMixer(Mixer):
    kind = "mlp"


def _dense(x: Op, block: Parameters) -> Op:
    return mlp(x, block, "relu2")


def read(keys: Keys, feed_forward: Layer = _dense) -> ModelSpec:
    mamba = read_mamba(keys)

    def mixer(layer: int) -> Mixer:
        if keys.per_layer("feed_forward_length", layer, least=0):
            return _NoMixer()
        attends = keys.per_layer("attention.head_count_kv", layer, least=0)
        return keys.attention(layer, neox=False, rope=None) if attends else mamba

    def layer(x: Op, block: Parameters) -> Op:
        branch = feed_forward if isinstance(block.layer.mixer, _NoMixer) else mamba_or_attention
        return Add(x, branch(block.norm("attn_norm", x), block))

    norm = "layer_norm_rms" if "attention.layer_norm_rms_epsilon" in keys else "layer_norm"
    return keys.model([*map(mixer, keys.layers)], partial(transformer, layer=layer), norm)


def pattern(config: Config) -> str:
    """A symbol for each layer. Version 5 of transformers names them in a list instead."""
    listed = config.texts("layers_block_type", [])
    return "".join(_SYMBOLS[kind] for kind in listed) or config.text("hybrid_override_pattern")


def checkpoint_keys(config: Config, network: str = "-", hidden: str = "intermediate_size") -> dict[str, Any]:
    """`network` is the symbol of the feed-forward layers, and `hidden` names their width."""
    layers, heads = np.array([*pattern(config)]), config.integer("mamba_num_heads")
    if others := set(pattern(config)) - {"M", "*", network}:
        raise ModelError(f"the model has a layer of kind {min(others)!r} among its others, which minillm cannot run")
    sizes = (config.integer(name) for name in ("n_groups", "ssm_state_size", "conv_kernel"))
    keys = decoder_keys(Config(config | {"num_hidden_layers": len(layers), "num_local_experts": 0}))
    keys |= mamba_keys(config, MambaSpec(heads * config.integer("mamba_head_dim"), heads, *sizes))
    return keys | {
        "feed_forward_length": (layers == network) * config.integer(hidden),
        "attention.head_count_kv": (layers == "*") * keys["attention.head_count_kv"],
        **{f"attention.layer_norm{kind}_epsilon": config.number("layer_norm_epsilon", 1e-5) for kind in ("", "_rms")},
    }


RECIPE = Recipe(
    ("nemotron_h",),
    checkpoint_keys,
    suits=lambda config: "E" not in pattern(config),
    defaults={"head_dim": 128, "n_groups": 8, "conv_kernel": 4, "max_position_embeddings": 4096},
    aliases={"attention_head_dim": "head_dim", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
    | {"mamba_dt_limit": "time_step_limit", "mamba_conv_bias": "use_conv_bias"},
    requires={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "use_conv_bias": True},
    activations=(),
    wrapper=r"^(backbone|model)\.",
    layer_prefix="layers.{}.",
    model_names={"token_embd": "embeddings", "output_norm": "norm_f"},
    layer_names={
        "attn_norm": "norm",
        **{f"attn_{part}": f"mixer.{part[0]}_proj" for part in ("q", "k", "v", "output")},
        **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
        **mamba_names("mixer"),
    },
    orders=neighbouring_pairs,  # as in published files, which adapters must match
    values=DECAY_RATES,
)
