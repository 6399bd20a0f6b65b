"""Granite 4.0 H: Granite, with or without experts, with Mamba-2 in the layers that have no key heads."""

from typing import Any

from minillm.arch.families import granite, granitemoe
from minillm.arch.keys import TINY, Keys
from minillm.arch.mamba import MambaSpec, mamba_keys, mamba_names, mamba_or_attention, read_mamba
from minillm.arch.recipe import DECAY_RATES, Config
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mamba = read_mamba(keys)
    mixers = [
        granite.read_attention(keys, layer) if keys.per_layer("attention.head_count_kv", layer, least=0) else mamba
        for layer in keys.layers
    ]
    return granite.with_multipliers(keys, mixers, mamba_or_attention, keys.number("logit_scale", 1.0, least=TINY))


def _keys(config: Config) -> dict[str, Any]:
    keys, width = granite.RECIPE.keys(config), config.integer("mamba_expand") * config.integer("hidden_size")
    mamba = MambaSpec(
        width, *(config.integer(f"mamba_{name}") for name in ("n_heads", "n_groups", "d_state", "d_conv"))
    )
    kv_heads = ~config.are("linear_attention") * keys["attention.head_count_kv"]
    return keys | mamba_keys(config, mamba) | {"attention.head_count_kv": kv_heads}


RECIPE = granite.RECIPE._replace(
    model_types=("granitemoehybrid",),
    suits=lambda config: not granite.RECIPE.suits(config),
    keys=_keys,
    defaults={"mamba_expand": 2, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4},
    requires={"mamba_conv_bias": True, "mamba_n_groups": 1},  # transformers would not norm each group apart
    layer_names={**granite.RECIPE.layer_names, **granitemoe.RECIPE.layer_names, **mamba_names("mamba")},
    values=DECAY_RATES,
)
