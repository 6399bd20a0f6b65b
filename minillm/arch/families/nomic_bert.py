"""nomic-embed-text: BERT with RoPE and a gated feed-forward."""

from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = [keys.attention(layer, neox=True, causal=False) for layer in keys.layers]
    return keys.model(mixers, layer_norms=True, segments=keys.segments())
