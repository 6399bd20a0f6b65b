"""Llama 1 to 3, TinyLlama, Mistral 7B, Mixtral and SmolLM2: the plain decoder."""

from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    return keys.model([keys.attention(layer, neox=False) for layer in keys.layers])
