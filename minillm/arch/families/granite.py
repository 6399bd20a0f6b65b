"""Granite: Llama with multipliers on the embedding, the scores, each branch and the logits."""

from dataclasses import replace

from minillm.arch.settings import TINY, Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    mixers = [settings.attention(layer, neox=False) for layer in settings.layers]
    if not settings.flag("rope.scaling.finetuned", True):  # this family's switch for RoPE
        mixers = [replace(attention, rope=None) for attention in mixers]
    return settings.model(
        mixers,
        embedding_scale=settings.number("embedding_scale", 0.0) or 1.0,
        residual_scale=settings.number("residual_scale", 0.0) or 1.0,
        logit_scale=1 / settings.number("logit_scale", least=TINY),
    )
