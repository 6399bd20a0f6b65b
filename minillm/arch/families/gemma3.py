"""Gemma 3: five layers in six have a sliding window with a RoPE of its own; query and key heads are normalised."""

from dataclasses import replace

from minillm.arch.families import gemma2
from minillm.arch.settings import Settings
from minillm.arch.spec import AttentionSpec, ModelSpec

_LAYERS_OF_27B = 62


def read(settings: Settings) -> ModelSpec:
    windowed = settings.count("attention.sliding_window", 0, least=0) > 0
    mixers = []
    for layer in settings.layers:
        attention = gemma2.scale_27b(settings, settings.attention(layer, neox=True, head_norms=True), _LAYERS_OF_27B)
        mixers.append(sliding(settings, attention) if windowed and settings.slides(layer, period=6) else attention)
    return gemma2.model(settings, mixers, softcap=0.0)


def sliding(settings: Settings, attention: AttentionSpec) -> AttentionSpec:
    """A window never sees far, so its RoPE is not stretched."""
    base = settings.number("rope.freq_base_swa", 10000.0, least=2)
    attention = attention.with_rope(base=base, stretch=1.0, magnitude=1.0, divisors=False)
    return replace(attention, window=settings.count("attention.sliding_window"))
