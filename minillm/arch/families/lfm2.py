"""LFM2 and LFM2.5: a gated short convolution in the layers that have no key heads."""

from minillm.arch.keys import MAX_TAPS, Keys
from minillm.arch.spec import ConvSpec, Mixer, ModelSpec


def read(keys: Keys) -> ModelSpec:
    convolution = ConvSpec(taps=keys.count("shortconv.l_cache", least=2, most=MAX_TAPS))
    window = keys.count("attention.sliding_window", 0, least=0)
    mixers: list[Mixer] = [
        keys.attention(layer, neox=True, head_norms=True, window=window)
        if keys.per_layer("attention.head_count_kv", layer, least=0)
        else convolution
        for layer in keys.layers
    ]
    return keys.model(mixers, output_norm="token_embd_norm")
