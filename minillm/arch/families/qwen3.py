"""Qwen3: a norm on each query and key head."""

from minillm.arch.settings import Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    return settings.model([settings.attention(layer, neox=True, head_norms=True) for layer in settings.layers])
