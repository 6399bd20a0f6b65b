"""gpt-oss: experts with a clamped gate, attention sinks, and a sliding window in every other layer."""

from dataclasses import replace
from typing import Any

from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, Recipe, Source, windowed_keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = []
    for layer in keys.layers:
        attention = keys.attention(layer, neox=True, sinks=True)
        if keys.slides(layer, period=2):
            base = keys.number("rope.freq_base_swa", keys.number("rope.freq_base", 10000.0), least=2)
            attention = replace(attention.with_rope(base=base), window=keys.count("attention.sliding_window"))
        mixers.append(attention)
    return keys.model(mixers, activation="quick_gelu", gate_limit=7.0, ffn_norm="post_attention_norm")


def _keys(config: Config) -> dict[str, Any]:
    return windowed_keys(config) | {
        "expert_feed_forward_length": config.integer("intermediate_size"),
        "rope.scaling.yarn_truncate": config.rope().flag("truncate", True),
    }


RECIPE = Recipe(
    ("gpt_oss",),
    _keys,
    requires={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    yarn_settings=("truncate",),
    layer_names={
        "attn_sinks": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_exps": [Source("mlp.experts.gate_up_proj", 0, alternating=True, transposed=True)],
        "ffn_up_exps": [Source("mlp.experts.gate_up_proj", 1, alternating=True, transposed=True)],
        "ffn_down_exps": [Source("mlp.experts.down_proj", transposed=True)],
    },
)
