"""LFM2 with experts after its first layers, and a biased router."""

from minillm.arch.families import lfm2
from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    gating = keys.count("expert_gating_func", most=2)
    dense_layers = keys.count("leading_dense_block_count", 0, least=0)
    return lfm2.read(keys).with_experts(dense_layers, gating="softmax" if gating == 1 else "sigmoid", biased=True)
