"""Gemma 4: two head sizes, late layers that borrow an earlier layer's cache, and an embedding for each layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from minillm.arch.families import gemma2, gemma3
from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, Source, head_keys
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError


def read(keys: Keys) -> ModelSpec:
    depth = len(keys.layers)
    first_borrower = depth - keys.count("attention.shared_kv_layers", 0, least=0, most=depth - 1)
    lenders: dict[bool, int] = {}  # the last layer with a cache of its own, sliding or not
    mixers = []
    for layer in keys.layers:
        slides = keys.slides(layer, period=6)
        attention = keys.attention(layer, neox=True, suffix="_swa" if slides else "", scale=1.0)
        attention = replace(attention, head_norms=True, value_norm=True, keys_as_values=not slides)
        if layer < first_borrower:
            lenders[slides] = layer
        elif slides in lenders:
            attention = replace(attention, borrows=lenders[slides])
        else:
            raise ModelError(f"the model's layer {layer} shares keys and values, but no layer of its kind has any")
        mixers.append(gemma3.sliding(keys, attention) if slides else attention)
    layer_embedding = keys.count("embedding_length_per_layer_input", least=0)
    model = gemma2.model(keys, mixers, softcap=30.0).with_experts(beside_dense=True)
    return replace(model, layer_embedding=layer_embedding)


def _keys(config: Config) -> dict[str, Any]:
    keys, slides = gemma3.checkpoint_keys(config), config.are("sliding_attention")
    # The full-attention layers' own settings, in the newer way or the older.
    full = Config(next(iter((config.get("per_layer_config") or {}).values()), {}))
    size = full.integer("head_dim", config.integer("global_head_dim", config.head_size))
    kv_heads = keys["attention.head_count_kv"]
    older = config.integer("num_global_key_value_heads", kv_heads) if config.get("attention_k_eq_v") else kv_heads
    borrowers = config.integer("num_kv_shared_layers", 0)
    doubled = (np.arange(len(slides))[::-1] < borrowers) & config.flag("use_double_wide_mlp", False)
    return (
        keys
        | head_keys(size)
        | head_keys(config.head_size, "_swa")
        | {
            "rope.dimension_count": size,
            "rope.dimension_count_swa": config.head_size,
            "attention.head_count_kv": np.where(slides, kv_heads, full.integer("num_key_value_heads", older)),
            "attention.sliding_window_pattern": slides,
            "attention.shared_kv_layers": borrowers,
            "feed_forward_length": config.integer("intermediate_size") * (1 + doubled),
            "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0),
            "expert_count": keys.get("expert_count") if config.get("enable_moe_block") else None,
            "expert_used_count": config.integer("top_k_experts", None) if config.get("enable_moe_block") else None,
        }
    )


RECIPE = gemma2.RECIPE._replace(
    model_types=("gemma4", "gemma4_text"),
    keys=_keys,
    defaults={},
    model_names={
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    },
    layer_names={
        **gemma2.RECIPE.layer_names,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale": "layer_scalar",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_gate_exps": [Source("experts.gate_up_proj", 0)],
        "ffn_up_exps": [Source("experts.gate_up_proj", 1)],
        "ffn_down_exps": "experts.down_proj",
        "ffn_down_exps.scale": "router.per_expert_scale",
    },
    values={},
    tokenizer="gemma4",
)
