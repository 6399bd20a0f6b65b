"""Qwen3.5 with experts, and a shared one that has a gate."""

from minillm.arch.families import qwen35
from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    shared = keys.count("expert_shared_feed_forward_length", 0, least=0) or keys.count("feed_forward_length")
    return qwen35.read(keys).with_experts(shared=shared, shared_gate=True)
