"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from minillm.arch.blocks import attention, feed_forward, head
from minillm.arch.keys import TINY, Keys
from minillm.arch.parameters import Layer, Parameters, scaled
from minillm.arch.recipe import Config, Recipe, Source, decoder_keys, neighbouring_pairs
from minillm.arch.spec import Mixer, ModelSpec
from minillm.program import Add, Op


def read(keys: Keys) -> ModelSpec:
    mixers = [read_attention(keys, layer) for layer in keys.layers]
    return with_multipliers(keys, mixers, attention, keys.number("logit_scale", least=TINY))


def read_attention(keys: Keys, layer: int) -> Mixer:
    mixer = keys.attention(layer, neox=False)
    return mixer if keys.flag("rope.scaling.finetuned", True) else replace(mixer, rope=None)  # its switch for RoPE


def with_multipliers(keys: Keys, mixers: Sequence[Mixer], mix: Layer, logit_scale: float) -> ModelSpec:
    embedding, residual = (keys.number(f"{name}_scale", 0.0) or 1.0 for name in ("embedding", "residual"))
    return keys.model(
        mixers, partial(_forward, mix=mix, embedding=embedding, residual=residual, logits=1 / logit_scale)
    )


def _forward(model: Parameters, mix: Layer, embedding: float, residual: float, logits: float) -> Op:
    def layer(x: Op, block: Parameters) -> Op:
        x = Add(x, scaled(mix(block.norm("attn_norm", x), block), residual))
        return Add(x, scaled(feed_forward(block.norm("ffn_norm", x), block), residual))

    x = model.stack(scaled(model.embed("token_embd"), embedding), layer)
    return scaled(head(model.norm("output_norm", x), model), 1 if model.spec.pooling else logits)


def _keys(config: Config) -> dict[str, Any]:
    # Granite 4 is a hybrid by its type, even when no layer is Mamba's.
    hybrid = config["model_type"] == "granitemoehybrid"
    keys = decoder_keys(config) | {
        "attention.scale": config.number("attention_multiplier", 1.0),
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": config.number("logits_scaling", 1.0),
        "rope.scaling.finetuned": not hybrid or config.get("position_embedding_type") == "rope",
    }
    if shared := config.integer("shared_intermediate_size", 0):
        keys["expert_shared_feed_forward_length" if "expert_count" in keys else "feed_forward_length"] = shared
    return keys


def _has_mamba(config: Config) -> bool:
    return (
        config["model_type"] == "granitemoehybrid" and "layer_types" in config and any(config.are("linear_attention"))
    )


RECIPE = Recipe(
    ("granite", "granitemoehybrid"),
    _keys,
    suits=lambda config: not _has_mamba(config),
    requires={"num_local_experts": 0},
    layer_names={
        "ffn_gate": ["mlp.gate_proj", Source("shared_mlp.input_linear", 0)],
        "ffn_up": ["mlp.up_proj", Source("shared_mlp.input_linear", 1)],
        "ffn_down": ["mlp.down_proj", "shared_mlp.output_linear"],
    },
    orders=neighbouring_pairs,
)
