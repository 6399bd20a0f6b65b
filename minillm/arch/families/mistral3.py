"""Ministral 3: Llama with YaRN, and queries that grow with position."""

from minillm.arch.settings import Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    growth = settings.number("attention.temperature_scale", 0.0)
    mixers = [settings.attention(layer, neox=False) for layer in settings.layers]
    return settings.model([attention.with_rope(query_growth=growth) for attention in mixers])
