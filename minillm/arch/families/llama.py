"""Llama 1 to 3, TinyLlama, Mistral 7B and SmolLM2: the plain decoder."""

from minillm.arch.settings import Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    return settings.model([settings.attention(layer, neox=False) for layer in settings.layers])
