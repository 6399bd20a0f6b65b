"""gpt-oss: experts with a clamped gate, attention sinks, and a sliding window in every other layer."""

from dataclasses import replace

from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    mixers = []
    for layer in keys.layers:
        attention = keys.attention(layer, neox=True, sinks=True)
        if keys.slides(layer, period=2):
            base = keys.number("rope.freq_base_swa", keys.number("rope.freq_base", 10000.0), least=2)
            attention = replace(attention.with_rope(base=base), window=keys.count("attention.sliding_window"))
        mixers.append(attention)
    return keys.model(mixers, activation="quick_gelu", gate_limit=7.0, ffn_norm="post_attention_norm")
