"""Qwen3.5 with experts, and a shared one that has a gate."""

from typing import Any

from minillm.arch.families import qwen35
from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, gated_names
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    shared = keys.count("expert_shared_feed_forward_length", 0, least=0) or keys.count("feed_forward_length")
    return qwen35.read(keys).with_experts(shared=shared, shared_gate=True)


def _keys(config: Config) -> dict[str, Any]:
    shared = config.integer("shared_expert_intermediate_size")
    return qwen35.checkpoint_keys(config) | {"expert_shared_feed_forward_length": shared}


RECIPE = qwen35.RECIPE._replace(
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    keys=_keys,
    layer_names={
        **qwen35.RECIPE.layer_names,
        **gated_names("_shexp", "mlp.shared_expert"),
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    },
)
