"""Qwen2, Qwen2.5 and their distils. Their QKV biases need no setting: any projection may have one."""

from minillm.arch.settings import Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    return settings.model([settings.attention(layer, neox=True) for layer in settings.layers])
