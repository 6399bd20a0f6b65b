"""Phi-3, Phi-3.5 and Phi-4: stacked projections, and RoPE factors for long and short contexts."""

from minillm.arch.settings import Settings
from minillm.arch.spec import ModelSpec


def read(settings: Settings) -> ModelSpec:
    # Published files disagree with their models on attention.sliding_window, so it is ignored, as llama.cpp does.
    return settings.model([settings.attention(layer, neox=True) for layer in settings.layers], fused_gate=True)
