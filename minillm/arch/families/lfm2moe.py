"""LFM2 with experts after its first layers, and a biased router."""

from typing import Any

from minillm.arch.families import lfm2
from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, gated_names
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    gating = keys.count("expert_gating_func", most=2)
    dense_layers = keys.count("leading_dense_block_count", 0, least=0)
    return lfm2.read(keys).with_experts(dense_layers, gating="softmax" if gating == 1 else "sigmoid", biased=True)


def _keys(config: Config) -> dict[str, Any]:
    dense_layers = config.integer("num_dense_layers", 2)
    return lfm2.checkpoint_keys(config) | {"leading_dense_block_count": dense_layers, "expert_gating_func": 2}


RECIPE = lfm2.RECIPE._replace(
    model_types=("lfm2_moe",),
    keys=_keys,
    defaults={"rope_theta": 1e6},
    requires={"conv_bias": False, "norm_topk_prob": True, "use_expert_bias": True, "routed_scaling_factor": 1},
    layer_names={
        **lfm2.RECIPE.layer_names,
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        **gated_names("_exps", "feed_forward.experts.{}", "w1 w3 w2"),
    },
)
