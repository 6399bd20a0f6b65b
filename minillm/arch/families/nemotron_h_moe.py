"""Nemotron 3 with experts. They have no gate, and may work in a space narrower than the residual stream."""

from functools import partial
from typing import Any

from minillm.arch.blocks import mlp, route
from minillm.arch.families import nemotron_h
from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters, scaled
from minillm.arch.recipe import Config, routing_keys
from minillm.arch.spec import ModelSpec
from minillm.program import Activate, Add, Combine, Op

NAME = "nemotron_h_moe"


def read(keys: Keys) -> ModelSpec:
    keys.count("expert_count")  # which other families may leave out
    spec = nemotron_h.read(keys, partial(_experts, latent=keys.count("moe_latent_size", 0, least=0)))
    shared = keys.count("expert_shared_feed_forward_length")
    return spec.with_experts(gating="sigmoid", biased=True, shared=shared, **keys.routing())


def _experts(x: Op, block: Parameters, latent: int) -> Op:
    spec = block.layer.experts
    assert spec
    chosen = route(block.project("ffn_gate_inp", x, spec.count), block)
    narrow = block.project("ffn_latent_down", x, latent) if latent else x
    up = block.experts("ffn_up", narrow.width, spec.hidden, spec.count)
    down = block.experts("ffn_down", spec.hidden, narrow.width, spec.count)
    routed = scaled(Combine(down(Activate(up(narrow, chosen), "relu2"), chosen), chosen), spec.scale)
    routed = block.project("ffn_latent_up", routed, x.width) if latent else routed
    return Add(routed, mlp(x, block, "relu2", spec.shared, "_shexp"))


def _keys(config: Config) -> dict[str, Any]:
    keys = nemotron_h.checkpoint_keys(config, "E", "moe_intermediate_size") | routing_keys(config)
    return keys | {
        "expert_count": config.integer("n_routed_experts"),
        "expert_used_count": config.integer("num_experts_per_tok"),
        "expert_feed_forward_length": config.integer("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.integer("moe_shared_expert_intermediate_size"),
        "moe_latent_size": config.integer("moe_latent_size", None),
    }


RECIPE = nemotron_h.RECIPE._replace(
    suits=lambda config: not nemotron_h.RECIPE.suits(config),
    keys=_keys,
    layer_names={
        **nemotron_h.RECIPE.layer_names,
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        **{f"ffn_{x}_exps": [f"mixer.experts.{{}}.{x}_proj", f"mixer.experts.{x}_proj"] for x in ("up", "down")},
        **{f"ffn_{x}_shexp": f"mixer.shared_experts.{x}_proj" for x in ("up", "down")},
    },
)
