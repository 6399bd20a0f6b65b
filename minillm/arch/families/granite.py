"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from dataclasses import replace

from minillm.arch.keys import TINY, Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = [keys.attention(layer, neox=False) for layer in keys.layers]
    if not keys.flag("rope.scaling.finetuned", True):  # this family's switch for RoPE
        mixers = [replace(attention, rope=None) for attention in mixers]
    return keys.model(
        mixers,
        embedding_scale=keys.number("embedding_scale", 0.0) or 1.0,
        residual_scale=keys.number("residual_scale", 0.0) or 1.0,
        logit_scale=1 / keys.number("logit_scale", least=TINY),
    )
