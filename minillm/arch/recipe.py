"""How a family's Hugging Face checkpoints become GGUF: config.json as keys, and where each tensor lies.

A family's file has a `RECIPE`, which `convert/` follows for models and for their adapters.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.arch.keys import MAX_LAYERS, MEAN
from minillm.arch.spec import AttentionSpec, Mixer
from minillm.files.metadata import Metadata

Order = tuple[NDArray[np.integer] | None, NDArray[np.integer] | None]  # the checkpoint's rows and columns, as GGUF's
_NONE: Mapping[str, Any] = {}


class Config(Metadata):
    """config.json, with a multimodal model's `text_config` at the top."""

    @property
    def layers(self) -> range:
        return range(min(self.integer("num_hidden_layers"), MAX_LAYERS))  # more are refused when the keys are read

    @property
    def head_size(self) -> int:
        return self.integer("head_dim", 0) or self.integer("hidden_size") // self.integer("num_attention_heads")

    @property
    def window(self) -> int:
        return self.integer("sliding_window", 0) if self.flag("use_sliding_window", True) else 0

    def rope(self, layer_type: str = "full_attention") -> Metadata:
        """Version 5 of transformers gathers into `rope_parameters` what earlier ones scatter."""
        stated = self.get("rope_parameters") or self.get("rope_scaling") or {}
        scattered = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        older = {"rope_theta": 10000.0, "rope_type": stated.get("type", "default")}
        older |= {key: self[key] for key in scattered if self.get(key) is not None}
        if layer_type == "sliding_attention":
            return Metadata(stated.get(layer_type) or {"rope_theta": self.get("rope_local_base_freq", 10000.0)})
        return Metadata(older | stated.get(layer_type, stated))

    def are(self, layer_type: str) -> NDArray[np.bool_]:
        return np.array([*map(current_name, self.texts("layer_types"))]) == layer_type


def current_name(layer_type: str) -> str:
    return "linear_attention" if layer_type == "mamba" else layer_type


class Source(NamedTuple):
    """A module of the checkpoint, or half of one. With `{}` in its name, each expert has its own."""

    name: str
    half: int | None = None  # of the rows: 0 or 1
    alternating: bool = False  # the halves take rows in turn
    transposed: bool = False
    shared: bool = False  # its rows are divided among several modules, by their orders


Names = Mapping[str, str | list[str | Source]]


def decoder_keys(config: Config) -> dict[str, Any]:
    """GGUF's keys for a plain decoder, without their prefix and but for RoPE's scaling. None leaves a key out."""
    heads, context = config.integer("num_attention_heads"), config.integer("max_position_embeddings", 2048)
    experts = config.integer("num_local_experts", config.integer("num_experts", 0))
    expert_keys = {
        "expert_count": experts,
        "expert_used_count": config.integer("num_experts_per_tok", None),
        "expert_feed_forward_length": config.integer("moe_intermediate_size", None),
    }
    return (expert_keys if experts else {}) | {
        # A family with no sliding window in GGUF equals a model that has one only inside it.
        "context_length": min(context, config.window or context),
        "vocab_size": config.integer("vocab_size"),
        "embedding_length": config.integer("hidden_size"),
        "feed_forward_length": config.integer("intermediate_size", None),
        "block_count": config.integer("num_hidden_layers"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads),
        **head_keys(config.head_size),
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }


def routing_keys(config: Config) -> dict[str, Any]:
    """For a router in DeepSeek's style."""
    return {
        "expert_group_count": config.integer("n_group", 1),
        "expert_group_used_count": config.integer("topk_group", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "expert_weights_scale": config.number("routed_scaling_factor", 1.0),
    }


def encoder_keys(config: Config) -> dict[str, Any]:
    return decoder_keys(config) | {
        "attention.layer_norm_rms_epsilon": None,
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
        "pooling_type": MEAN,  # what sentence-transformers does with a bare encoder
    }


def head_keys(size: int, suffix: str = "") -> dict[str, Any]:
    return {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}


def windowed_keys(config: Config) -> dict[str, Any]:
    context = config.integer("max_position_embeddings")
    return decoder_keys(config) | {"context_length": context, "attention.sliding_window": config.window}


def gated_names(suffix: str, module: str, parts: str = "gate_proj up_proj down_proj") -> Names:
    roles = ("gate", "up", "down")
    return {f"ffn_{role}{suffix}": f"{module}.{part}" for role, part in zip(roles, parts.split(), strict=True)}


def neighbouring_pairs(mixer: Mixer) -> dict[str, Order]:
    """transformers' RoPE pairs a head's two halves, and that of GGUF's llama pairs neighbours."""
    if not isinstance(mixer, AttentionSpec):
        return {}
    heads = {"attn_q": mixer.heads, "attn_k": mixer.kv_heads}
    rows = {name: np.arange(count * mixer.head_size).reshape(count, 2, -1) for name, count in heads.items()}
    return {name: (halves.swapaxes(1, 2).ravel(), None) for name, halves in rows.items()}


DECAY_RATES = {"ssm_a$": lambda logarithm: -np.exp(logarithm, dtype=float)}  # among a recurrent family's `values`
# GGUF's module, or whole tensor, and the checkpoint's; of a list, the first that it has.
MODEL_NAMES: Names = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **{name: name for name in ("dense_2", "dense_3")},  # sentence-transformers' steps, from files of their own
}
LAYER_NAMES: Names = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **gated_names("", "mlp"),
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": ["mlp.experts.{}.gate_proj", Source("mlp.experts.gate_up_proj", 0)],
    "ffn_up_exps": ["mlp.experts.{}.up_proj", Source("mlp.experts.gate_up_proj", 1)],
    "ffn_down_exps": ["mlp.experts.{}.down_proj", "mlp.experts.down_proj"],
}


class Reranker(NamedTuple):
    """A decoder that was taught to answer yes or no. Its files are a chat model's, so only its name tells."""

    name: str  # a pattern
    template: str


class Recipe(NamedTuple):
    """What differs from a plain decoder."""

    model_types: tuple[str, ...]
    keys: Callable[[Config], dict[str, Any]] = decoder_keys
    suits: Callable[[Config], bool] = lambda _: True  # chooses among the families that have one model type
    defaults: Mapping[str, Any] = _NONE  # for what config.json leaves out
    aliases: Mapping[str, str] = _NONE  # the usual names of settings that config.json has under others
    requires: Mapping[str, Any] = _NONE  # settings that GGUF cannot state: the one value that runs, or none
    activations: tuple[str, ...] = ("silu", "swish")  # the values of hidden_act that run; none if it is not read
    yarn_settings: tuple[str, ...] = ()  # which `keys` carries over; any other must have its usual value
    model_names: Names = _NONE
    layer_names: Names = _NONE
    orders: Callable[[Mixer], dict[str, Order]] | None = None  # by module, for a layer's mixer
    values: Mapping[str, Callable[[Any], Any]] = _NONE  # changes to the tensors whose names match a pattern
    tokenizer: str = ""  # GGUF's name for it, where its files cannot tell
    classes: str = "CausalLM$|ConditionalGeneration$"  # a pattern for config.json's `architectures`
    layer_prefix: str = "model.layers.{}."
    head_prefix: str = "(?!)"  # a pattern, for the tensors of a prediction head that becomes one more block
    wrapper: str = r"language_model\."  # a pattern, which is removed from the checkpoint's names
    spare: str = "(?!)"  # a pattern for the tensors that may go unused, with {} for the number of layers
    unrounded: tuple[str, ...] = ()  # tensors that stay F16 in every quant
    reranker: Reranker | None = None
