"""LFM2 and LFM2.5: a gated short convolution in the layers that have no key heads."""

from minillm.arch.settings import MAX_TAPS, Settings
from minillm.arch.spec import ConvSpec, Mixer, ModelSpec


def read(settings: Settings) -> ModelSpec:
    convolution = ConvSpec(taps=settings.count("shortconv.l_cache", least=2, most=MAX_TAPS))
    window = settings.count("attention.sliding_window", 0, least=0)
    mixers: list[Mixer] = [
        settings.attention(layer, neox=True, head_norms=True, window=window)
        if settings.per_layer("attention.head_count_kv", layer, least=0)
        else convolution
        for layer in settings.layers
    ]
    return settings.model(mixers, output_norm="token_embd_norm")
