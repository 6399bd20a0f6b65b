"""Ministral 3: Llama with YaRN, and queries that grow with position."""

from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    growth = keys.number("attention.temperature_scale", 0.0)
    mixers = [keys.attention(layer, neox=False) for layer in keys.layers]
    return keys.model([attention.with_rope(query_growth=growth) for attention in mixers])
