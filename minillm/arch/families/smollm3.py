"""SmolLM3: Llama with no RoPE on every fourth layer."""

from dataclasses import replace

from minillm.arch.keys import Keys
from minillm.arch.recipe import Recipe, neighbouring_pairs
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = [keys.attention(layer, neox=False) for layer in keys.layers]
    mixers[3::4] = [replace(attention, rope=None) for attention in mixers[3::4]]
    return keys.model(mixers)


RECIPE = Recipe(("smollm3",), orders=neighbouring_pairs)
