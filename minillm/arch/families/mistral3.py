"""Ministral 3: Llama with YaRN, and queries that grow with position."""

from typing import Any

from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, Recipe, decoder_keys, neighbouring_pairs
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError


def read(keys: Keys) -> ModelSpec:
    growth = keys.number("attention.temperature_scale", 0.0)
    mixers = [keys.attention(layer, neox=False) for layer in keys.layers]
    return keys.model([attention.with_rope(query_growth=growth) for attention in mixers])


def _keys(config: Config) -> dict[str, Any]:
    rope = config.rope()
    if (mscale := rope.number("mscale", 0.0)) not in (0, 1):
        raise ModelError(f"config.json gives YaRN an mscale of {mscale}, which GGUF cannot state")
    return decoder_keys(config) | {
        "attention.temperature_scale": rope.number("llama_4_scaling_beta", None),
        "rope.scaling.yarn_log_multiplier": mscale * rope.number("mscale_all_dim", 0.0),
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", None),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", None),
    }


RECIPE = Recipe(
    ("mistral3", "ministral3"),
    _keys,
    yarn_settings=("mscale", "mscale_all_dim", "beta_fast", "beta_slow"),
    orders=neighbouring_pairs,
)
