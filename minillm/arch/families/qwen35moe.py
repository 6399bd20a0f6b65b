"""Qwen3.5 with experts, and a shared one that has a gate."""

from functools import partial
from typing import Any

from minillm.arch.blocks import feed_forward, gated_mlp
from minillm.arch.families import qwen35
from minillm.arch.keys import Keys
from minillm.arch.parameters import Layer, Linear, Parameters, Target
from minillm.arch.recipe import Config, gated_names
from minillm.arch.spec import ModelSpec
from minillm.files.metadata import Metadata
from minillm.program import Add, Combine, Op, Route


def read(keys: Keys, layout: type[qwen35.DeltaNetSpec] = qwen35.DeltaNetSpec) -> ModelSpec:
    return qwen35.read(keys, _with_shared(keys), layout).with_experts(shared=0)


def read_head(target: Target, metadata: Metadata) -> ModelSpec:
    return qwen35.read_head(target, metadata, _with_shared(Keys(metadata, {})))


def _with_shared(keys: Keys) -> Layer:
    shared = keys.count("expert_shared_feed_forward_length", 0, least=0) or keys.count("feed_forward_length")
    return partial(_feed_forward, shared=shared)


def _feed_forward(x: Op, block: Parameters, shared: int) -> Op:
    routed, common = feed_forward(x, block), gated_mlp(x, block, shared, suffix="_shexp")
    logit = block.adapted("ffn_gate_inp_shexp", Linear(block.matrix("ffn_gate_inp_shexp.weight", x.width)))(x)
    return Add(routed, Combine(common, Route(logit, 1, "sigmoid", normalised=False)))  # a route with one choice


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
