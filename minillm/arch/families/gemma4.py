"""Gemma 4: two head sizes, late layers that share an earlier layer's KV cache, and an embedding for each layer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minillm.arch.blocks import attend, experts, gated_mlp, kv_cache, logits, qkv
from minillm.arch.families import gemma2, gemma3
from minillm.arch.images import with_images
from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters, Target, scaled
from minillm.arch.recipe import Config, Source, head_keys
from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.program import Add, Input, KVCache, Norm, Op, SharedCache, Slice, output_rows


def _mixer(keys: Keys, layer: int) -> AttentionSpec:
    slides = keys.slides(layer, period=6)
    attention = keys.attention(layer, neox=True, suffix="_swa" if slides else "", scale=1.0, head_norms=True)
    return gemma3.sliding(keys, attention) if slides else attention


def read(keys: Keys) -> ModelSpec:
    depth, mixers = len(keys.layers), [_mixer(keys, layer) for layer in keys.layers]
    own_caches = depth - keys.count("attention.shared_kv_layers", 0, least=0, most=depth - 1)
    size, softcap = keys.count("embedding_length_per_layer_input", least=0), keys.number("final_logit_softcapping", 30)
    return keys.model(mixers, partial(_forward, own_caches=own_caches, size=size, softcap=softcap))


def _forward(model: Parameters, own_caches: int, size: int, softcap: float) -> Op:
    """The first `own_caches` layers have a KV cache. `size` is the width of each layer's embedding."""
    x, caches = with_images(gemma2.embedding(model), model), dict[bool, KVCache]()
    embeddings = _layer_embeddings(x, model, size) if size else None

    def layer(x: Op, block: Parameters) -> Op:
        mixed = _attention(block.norm("attn_norm", x), block, caches, shares=block.index >= own_caches)
        x = Add(x, block.norm("post_attention_norm", mixed))
        x = Add(x, block.norm("post_ffw_norm", _feed_forward(x, block)))
        if embeddings:  # remind the layer of which token this is
            own = Slice(embeddings, block.index * size, (block.index + 1) * size)
            gated = gemma2.geglu(block.project("inp_gate", x, size), own)
            x = Add(x, block.norm("post_norm", block.project("proj", gated, x.width)))
        return scaled(x, block.multiplier("layer_output_scale.weight"))

    return gemma2.capped_head(model.stack(x, layer), model, softcap)


def _layer_embeddings(x: Op, model: Parameters, size: int) -> Op:
    """Side by side: one part looked up, and one projected from the main embedding."""
    looked_up = scaled(model.embed("per_layer_token_embd", size * len(model.spec.layers)), size**0.5)
    projected = scaled(model.project("per_layer_model_proj", x, looked_up.width), x.width**-0.5)
    return scaled(Add(model.norm("per_layer_proj_norm", projected, size), looked_up), 0.5**0.5)


def _attention(x: Op, block: Parameters, caches: dict[bool, KVCache], shares: bool) -> Op:
    """`caches` has the latest of a layer that slides, and of one that does not."""
    size, slides = block.attention.head_size, block.attention.window > 0
    # A layer that shares a cache may still carry tensors for its own, and a full layer's keys may be its values too.
    linears = qkv(x, block, optional=["attn_k", "attn_v"] if shares else [] if slides else ["attn_v"])
    if shares:
        block.optional("attn_k_norm.weight", size)
        if slides not in caches:
            raise ModelError(
                f"the model's layer {block.index} shares keys and values, but no layer of its kind has any"
            )
    else:
        keys = linears["attn_k"](x)
        values = linears["attn_v"](x) if "attn_v" in linears else keys
        caches[slides] = kv_cache(keys, Norm(values, np.ones(size, np.float32), block.spec.epsilon), block)
    # The tokens of a picture may see each other, but only in the layers that slide.
    mixed = replace(attend(linears["attn_q"](x), caches[slides], block), always_causal=not slides)
    return block.project("attn_output", mixed, x.width)


def _feed_forward(x: Op, block: Parameters) -> Op:
    """Where there are experts, they run beside the dense network, and each branch and the router has its own norms."""
    normed = block.norm("ffn_norm", x)
    if not block.layer.experts:
        return gated_mlp(normed, block, block.layer.hidden, gemma2.geglu)
    to_route = Norm(x, block.vector("ffn_gate_inp.scale", x.width) * x.width**-0.5, block.spec.epsilon)
    scores = block.linear("ffn_gate_inp", x.width, block.layer.experts.count, scalable=False)(to_route)
    routed = experts(block.norm("pre_ffw_norm_2", x), block, scores, gemma2.geglu)
    dense = gated_mlp(normed, block, block.layer.hidden, gemma2.geglu)
    return Add(block.norm("post_ffw_norm_1", dense), block.norm("post_ffw_norm_2", routed))


def read_head(target: Target, metadata: Metadata) -> ModelSpec:
    """The assistant: narrow layers in a file of their own, which have no cache and read the model's."""
    if metadata.text("general.architecture") != "gemma4-assistant":
        raise ModelError("it is not a gemma4-assistant")
    keys = Keys(metadata, {}, of_head=True)
    spec = keys.model([_mixer(keys, layer) for layer in keys.layers], partial(_predict, target))
    return replace(spec, vocabulary=target.model.spec.vocabulary)


def _predict(target: Target, head: Parameters) -> Op:
    def layer(x: Op, block: Parameters) -> Op:
        mixed = _borrowed_attention(block.norm("attn_norm", x), block, target)
        x = Add(x, block.norm("post_attention_norm", mixed))
        x = Add(x, block.norm("post_ffw_norm", _feed_forward(x, block)))
        return scaled(x, block.multiplier("layer_output_scale.weight"))

    width = target.model.spec.width
    narrow = head.linear("nextn.pre_projection", 2 * width, head.spec.width)
    x = head.stack(narrow.of_pair(gemma2.embedding(target.model), Input("hidden", width)), layer)
    x = output_rows(head.norm("output_norm", x))
    head.offer_hidden(head.project("nextn.post_projection", x, width))
    return logits(x, head)


def _borrowed_attention(x: Op, block: Parameters, target: Target) -> Op:
    """Over the model's last cache of the layer's kind. The token is not in it yet, so a window holds one less."""
    spec, windows = block.attention, list(target.program.windows.values())
    for index in [index for index, window in enumerate(windows) if bool(window) == bool(spec.window)][-1:]:
        if (cache := SharedCache(target.program, index)).head_size == spec.head_size:
            queries = block.project("attn_q", x, spec.heads * spec.head_size)
            window = spec.window and max(1, min(spec.window, windows[index]) - 1)
            return block.project("attn_output", replace(attend(queries, cache, block), window=window), x.width)
    raise ModelError(f"the model has no KV cache that layer {block.index} could read")


def _keys(config: Config) -> dict[str, Any]:
    keys, slides = gemma3.checkpoint_keys(config), config.are("sliding_attention")
    # The full-attention layers' own settings, in the newer way or the older.
    full = Config(next(iter((config.get("per_layer_config") or {}).values()), {}))
    size = full.integer("head_dim", config.integer("global_head_dim", config.head_size))
    kv_heads = keys["attention.head_count_kv"]
    older = config.integer("num_global_key_value_heads", kv_heads) if config.get("attention_k_eq_v") else kv_heads
    sharing = config.integer("num_kv_shared_layers", 0)
    doubled = (np.arange(len(slides))[::-1] < sharing) & config.flag("use_double_wide_mlp", False)
    return keys | {
        **head_keys(size),
        **head_keys(config.head_size, "_swa"),
        "rope.dimension_count": size,
        "rope.dimension_count_swa": config.head_size,
        "attention.head_count_kv": np.where(slides, kv_heads, full.integer("num_key_value_heads", older)),
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": sharing,
        "feed_forward_length": config.integer("intermediate_size") * (1 + doubled),
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0),
        "expert_count": keys.get("expert_count") if config.get("enable_moe_block") else None,
        "expert_used_count": config.integer("top_k_experts", None) if config.get("enable_moe_block") else None,
    }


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
