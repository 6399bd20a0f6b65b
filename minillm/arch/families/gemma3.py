"""Gemma 3: five layers in six have a sliding window with a RoPE of its own; query and key heads are normalised."""

from dataclasses import replace

from minillm.arch.families import gemma2
from minillm.arch.keys import Keys
from minillm.arch.spec import AttentionSpec, ModelSpec

_LAYERS_OF_27B = 62


def read(keys: Keys) -> ModelSpec:
    windowed = keys.count("attention.sliding_window", 0, least=0) > 0
    mixers = []
    for layer in keys.layers:
        attention = gemma2.scale_27b(keys, keys.attention(layer, neox=True, head_norms=True), _LAYERS_OF_27B)
        mixers.append(sliding(keys, attention) if windowed and keys.slides(layer, period=6) else attention)
    return gemma2.model(keys, mixers, softcap=0.0)


def sliding(keys: Keys, attention: AttentionSpec) -> AttentionSpec:
    """A window never sees far, so its RoPE is not stretched."""
    base = keys.number("rope.freq_base_swa", 10000.0, least=2)
    attention = attention.with_rope(base=base, stretch=1.0, magnitude=1.0, divisors=False)
    return replace(attention, window=keys.count("attention.sliding_window"))
