"""Gemma 2: every other layer has a sliding window, and scores and logits are softly capped."""

from dataclasses import replace
from typing import Any

from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, Recipe, windowed_keys
from minillm.arch.spec import AttentionSpec, ModelSpec

_LAYERS_OF_27B = 46


def read(keys: Keys) -> ModelSpec:
    softcap = keys.number("attn_logit_softcapping", 50.0)
    mixers = []
    for layer in keys.layers:
        attention = keys.attention(layer, neox=True, softcap=softcap)
        if keys.slides(layer, period=2):
            attention = replace(attention, window=keys.count("attention.sliding_window", 4096))
        mixers.append(scale_27b(keys, attention, _LAYERS_OF_27B))
    return model(keys, mixers, softcap=30.0)


def scale_27b(keys: Keys, attention: AttentionSpec, layers: int) -> AttentionSpec:
    """The 27B models scale scores by width / heads and not by head size. Only their depth gives them away."""
    return replace(attention, scale=(attention.heads / keys.width) ** 0.5) if len(keys.layers) == layers else attention


def model(keys: Keys, mixers: list[AttentionSpec], softcap: float) -> ModelSpec:
    """What all Gemmas share. `softcap` is the cap on logits where the file gives none."""
    return keys.model(
        mixers,
        activation="gelu",
        post_norms=True,
        embedding_scale=keys.width**0.5,
        logit_softcap=keys.number("final_logit_softcapping", softcap),
    )


def _keys(config: Config) -> dict[str, Any]:
    softcaps = ("attn_logit_softcapping", "final_logit_softcapping")
    return windowed_keys(config) | {key: config.number(key, 0.0) for key in softcaps}


RECIPE = Recipe(
    ("gemma2",),
    _keys,
    defaults={"head_dim": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    requires={"hidden_activation": "gelu_pytorch_tanh"},
    layer_names={
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    values={r"norm\.weight": lambda gain: gain + 1},
)
