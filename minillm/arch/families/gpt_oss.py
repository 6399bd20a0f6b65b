"""gpt-oss: experts with a clamped gate, attention sinks, and a sliding window in every other layer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minillm.arch.blocks import attention, feed_forward
from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Config, Recipe, Source, windowed_keys
from minillm.arch.spec import ModelSpec
from minillm.arch.transformer import transformer
from minillm.program import Add, Affine, Clamp, Gate, Op

_LIMIT = 7.0


def read(keys: Keys) -> ModelSpec:
    mixers = []
    for layer in keys.layers:
        mixer = keys.attention(layer, neox=True)
        if keys.slides(layer, period=2):
            base = keys.number("rope.freq_base_swa", keys.number("rope.freq_base", 10000.0), least=2)
            mixer = replace(mixer.with_rope(base=base), window=keys.count("attention.sliding_window"))
        mixers.append(mixer)
    return keys.model(mixers, partial(transformer, layer=_layer))


def _layer(x: Op, block: Parameters) -> Op:
    sinks = block.vector("attn_sinks.weight", block.attention.heads)  # each head can also attend to nothing
    x = Add(x, attention(block.norm("attn_norm", x), block, sinks))
    return Add(x, feed_forward(block.norm("post_attention_norm", x), block, _clamped_gate))


def _clamped_gate(gate: Op, up: Op) -> Op:
    raised = Affine(Clamp(up, -_LIMIT, _LIMIT), bias=np.ones(up.width, np.float32))
    return Gate(Clamp(gate, -np.inf, _LIMIT), raised, "quick_gelu")


def _keys(config: Config) -> dict[str, Any]:
    return windowed_keys(config) | {
        "expert_feed_forward_length": config.integer("intermediate_size"),
        "rope.scaling.yarn_truncate": config.rope().flag("truncate", True),
    }


RECIPE = Recipe(
    ("gpt_oss",),
    _keys,
    requires={"swiglu_limit": _LIMIT, "swiglu_alpha": 1.702},
    activations=(),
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
