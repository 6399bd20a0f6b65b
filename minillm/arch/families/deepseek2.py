"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts after the first layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from minillm.arch.blocks import feed_forward
from minillm.arch.keys import MAX_HEAD_SIZE, Keys
from minillm.arch.latent import LatentSpec, latent_attention
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Config, Order, Recipe, Source, decoder_keys, gated_names, routing_keys
from minillm.arch.spec import Mixer, ModelSpec
from minillm.arch.transformer import transformer
from minillm.errors import ModelError
from minillm.program import MAX_EXPERTS_USED, Add, Op
from minillm.quant.maths import log

_SOFTMAX, _SIGMOID = 1, 2  # as an expert_gating_func
_GATINGS = {"softmax": _SOFTMAX, "sigmoid": _SIGMOID}


def read(keys: Keys) -> ModelSpec:
    if keys.number("attention.temperature_scale", 0.0):
        raise ModelError("the model's latent queries grow with position (temperature_scale), which minillm cannot run")
    suffix = "_mla" * ("attention.key_length_mla" in keys)  # older files state the heads' own sizes alone
    key, value = (keys.count(f"attention.{name}_length{suffix}", most=MAX_HEAD_SIZE) for name in ("key", "value"))
    rope, scale = keys.rope(keys.count("rope.dimension_count", least=2, most=key - 1), neox=False), key**-0.5
    if rope.yarn_turns and (multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0.0)):
        # YaRN then sharpens the whole score, and not only RoPE's part.
        rope, scale = replace(rope, magnitude=1.0), scale * (1 + multiplier * log(max(rope.stretch, 1))) ** 2
    mixer = LatentSpec(
        heads=keys.count("attention.head_count", most=MAX_EXPERTS_USED),
        kv_heads=1,
        head_size=rope.size,
        scale=scale,
        rope=rope,
        plain_size=key - rope.size,
        value_size=value,
        rank=keys.count("attention.kv_lora_rank", most=MAX_HEAD_SIZE),
        query_rank=keys.count("attention.q_lora_rank", 0, least=0),
    )
    spec = keys.model([mixer] * len(keys.layers), partial(transformer, layer=_layer))
    # Many files do not name the gating. Only the routers with a sigmoid have a bias.
    biased = any(name.endswith("exp_probs_b.bias") for name in keys.tensors)
    sigmoid = (keys.count("expert_gating_func", 0, least=0, most=_SIGMOID) or _SOFTMAX + biased) == _SIGMOID
    return spec.with_experts(
        keys.count("leading_dense_block_count", 0, least=0),
        gating="sigmoid" if sigmoid else "softmax",
        biased=biased if keys.tensors else sigmoid,
        shared=keys.count("expert_shared_count", 0, least=0) * keys.count("expert_feed_forward_length", 0, least=0),
        **keys.routing(),
    )


def _layer(x: Op, block: Parameters) -> Op:
    x = Add(x, latent_attention(x, block))
    return Add(x, feed_forward(block.norm("ffn_norm", x), block))


def _keys(config: Config) -> dict[str, Any]:
    rope, v2 = config.rope(), config["model_type"] == "deepseek_v2"
    rank, turned = config.integer("kv_lora_rank"), config.integer("qk_rope_head_dim")
    if rope["rope_type"] == "yarn" and rope.get("mscale") != rope.get("mscale_all_dim"):
        raise ModelError("config.json gives YaRN an mscale and an mscale_all_dim that differ, which GGUF cannot state")
    dense = config.integer("first_k_dense_replace", 0 if v2 else 3)
    if config["model_type"] == "glm4_moe_lite":
        kinds = config.texts("mlp_layer_types", ["dense"])
        if "dense" in kinds[(dense := kinds.count("dense")) :]:
            raise ModelError("config.json has dense layers after those with experts, which GGUF cannot state")
    keys = decoder_keys(config) | routing_keys(config)
    if v2 and config.text("topk_method", "greedy") == "greedy":
        keys |= {"expert_group_count": 1, "expert_group_used_count": 1}
    return keys | {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": config.integer("qk_nope_head_dim") + turned,
        "attention.value_length_mla": config.integer("v_head_dim"),
        "attention.kv_lora_rank": rank,
        "attention.q_lora_rank": config.integer("q_lora_rank", 0),
        "rope.dimension_count": turned,
        "rope.scaling.yarn_log_multiplier": 0.1 * rope.number("mscale_all_dim", 0.0),
        "leading_dense_block_count": dense,
        "expert_shared_count": config.integer("n_shared_experts"),
        "expert_gating_func": _GATINGS[config.text("scoring_func", "softmax" if v2 else "sigmoid")],
        "expert_weights_norm": config.flag("norm_topk_prob", not v2),
    }


def _orders(mixer: Mixer) -> dict[str, Order]:
    assert isinstance(mixer, LatentSpec)
    keys, values = mixer.rows(mixer.value_size)
    return {"attn_k_b": (keys, None), "attn_v_b": (values, None)}


RECIPE = Recipe(
    ("deepseek_v2", "deepseek_v3", "glm4_moe_lite"),
    _keys,
    aliases={"n_routed_experts": "num_local_experts"},
    requires={"rope_interleave": True, "moe_layer_freq": 1},
    yarn_settings=("mscale",),
    layer_names={
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b")},
        **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_k_b": [Source("self_attn.kv_b_proj", transposed=True, shared=True)],
        "attn_v_b": [Source("self_attn.kv_b_proj", shared=True)],
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **gated_names("_shexp", "mlp.shared_experts"),
    },
    orders=_orders,
    spare=r"model\.layers\.{}\.",  # a prediction head
)
