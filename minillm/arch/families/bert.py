"""BERT and XLM-RoBERTa: learned positions, LayerNorm after each branch, and a feed-forward with no gate."""

from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = [keys.attention(layer, neox=True, causal=False, rope=None) for layer in keys.layers]
    return keys.model(
        mixers, layer_norms=True, segments=keys.segments(), learned_positions=True, gated=False, activation="exact_gelu"
    )
