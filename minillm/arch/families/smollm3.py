"""SmolLM3: Llama with no RoPE on every fourth layer."""

from dataclasses import replace

from minillm.arch.settings import Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    mixers = [settings.attention(layer, neox=False) for layer in settings.layers]
    mixers[3::4] = [replace(attention, rope=None) for attention in mixers[3::4]]
    return settings.model(mixers)
