"""Gemma 2: every other layer has a sliding window, and scores and logits are softly capped."""

from dataclasses import replace
from functools import partial
from typing import Any

from minillm.arch.blocks import attention, feed_forward, head
from minillm.arch.images import with_images
from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters, scaled
from minillm.arch.recipe import Config, Recipe, windowed_keys
from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.program import Add, Gate, Op, Softcap

_LAYERS_OF_27B = 46


def read(keys: Keys) -> ModelSpec:
    softcap = keys.number("attn_logit_softcapping", 50.0)
    mixers = []
    for layer in keys.layers:
        window = keys.count("attention.sliding_window", 4096) if keys.slides(layer, period=2) else 0
        mixers.append(scale_27b(keys, keys.attention(layer, neox=True, softcap=softcap, window=window), _LAYERS_OF_27B))
    return model(keys, mixers, softcap=30.0)


def scale_27b(keys: Keys, mixer: AttentionSpec, layers: int) -> AttentionSpec:
    """The 27B models scale scores by width / heads and not by head size. Only their depth gives them away."""
    return replace(mixer, scale=(mixer.heads / keys.width) ** 0.5) if len(keys.layers) == layers else mixer


def model(keys: Keys, mixers: list[AttentionSpec], softcap: float) -> ModelSpec:
    """`softcap` is the cap on logits where the file gives none."""
    return keys.model(mixers, partial(_forward, softcap=keys.number("final_logit_softcapping", softcap)))


def _forward(model: Parameters, softcap: float) -> Op:
    return capped_head(model.stack(with_images(embedding(model), model), _layer), model, softcap)


def _layer(x: Op, block: Parameters) -> Op:
    """Each branch is normalised again before it joins the residual stream."""
    x = Add(x, block.norm("post_attention_norm", attention(block.norm("attn_norm", x), block)))
    return Add(x, block.norm("post_ffw_norm", feed_forward(block.norm("ffn_norm", x), block, geglu)))


def embedding(model: Parameters) -> Op:
    return scaled(model.embed("token_embd"), model.spec.width**0.5)


def geglu(gate: Op, up: Op) -> Op:
    return Gate(gate, up, "gelu")


def capped_head(x: Op, model: Parameters, softcap: float) -> Op:
    output = head(model.norm("output_norm", x), model)
    return Softcap(output, softcap) if softcap and not model.spec.pooling else output


def _keys(config: Config) -> dict[str, Any]:
    softcaps = ("attn_logit_softcapping", "final_logit_softcapping")
    return windowed_keys(config) | {key: config.number(key, 0.0) for key in softcaps}


RECIPE = Recipe(
    ("gemma2",),
    _keys,
    defaults={"head_dim": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    requires={"hidden_activation": "gelu_pytorch_tanh"},
    activations=(),
    layer_names={
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    values={r"norm\.weight": lambda gain: gain + 1},
)
