"""Qwen2, Qwen2.5 and their distils. Their QKV biases need no setting: any projection may have one."""

from minillm.arch.keys import Keys
from minillm.arch.recipe import Recipe
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    return keys.model([keys.attention(layer, neox=True) for layer in keys.layers])


RECIPE = Recipe(("qwen2",))
