"""Qwen3: a norm on each query and key head."""

from minillm.arch.keys import Keys
from minillm.arch.recipe import Recipe
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    return keys.model([keys.attention(layer, neox=True, head_norms=True) for layer in keys.layers])


RECIPE = Recipe(("qwen3",), defaults={"head_dim": 128})
