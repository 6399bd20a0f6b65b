"""Gemma 2: every other layer has a sliding window, and scores and logits are softly capped."""

from dataclasses import replace

from minillm.arch.settings import Settings
from minillm.arch.spec import AttentionSpec, ModelSpec

_LAYERS_OF_27B = 46


def read(settings: Settings) -> ModelSpec:
    softcap = settings.number("attn_logit_softcapping", 50.0)
    mixers = []
    for layer in settings.layers:
        attention = settings.attention(layer, neox=True, softcap=softcap)
        if settings.slides(layer, period=2):
            attention = replace(attention, window=settings.count("attention.sliding_window", 4096))
        mixers.append(scale_27b(settings, attention, _LAYERS_OF_27B))
    return model(settings, mixers, softcap=30.0)


def scale_27b(settings: Settings, attention: AttentionSpec, layers: int) -> AttentionSpec:
    """The 27B models scale scores by width / heads and not by head size. Only their depth gives them away."""
    return (
        replace(attention, scale=(attention.heads / settings.width) ** 0.5)
        if len(settings.layers) == layers
        else attention
    )


def model(settings: Settings, mixers: list[AttentionSpec], softcap: float) -> ModelSpec:
    """What all Gemmas share. `softcap` is the cap on logits where the file gives none."""
    return settings.model(
        mixers,
        activation="gelu",
        post_norms=True,
        embedding_scale=settings.width**0.5,
        logit_softcap=settings.number("final_logit_softcapping", softcap),
    )
