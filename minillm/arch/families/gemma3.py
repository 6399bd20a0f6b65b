"""Gemma 3: five layers in six have a sliding window with a RoPE of its own; query and key heads are normalised."""

from dataclasses import replace
from typing import Any

from minillm.arch.families import gemma2
from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, windowed_keys
from minillm.arch.spec import AttentionSpec, ModelSpec

_LAYERS_OF_27B = 62


def read(keys: Keys) -> ModelSpec:
    windowed = keys.count("attention.sliding_window", 0, least=0) > 0
    mixers = []
    for layer in keys.layers:
        attention = gemma2.scale_27b(keys, keys.attention(layer, neox=True, head_norms=True), _LAYERS_OF_27B)
        mixers.append(sliding(keys, attention) if windowed and keys.slides(layer, period=6) else attention)
    return gemma2.model(keys, mixers, softcap=0.0)


def sliding(keys: Keys, attention: AttentionSpec) -> AttentionSpec:
    """A window never sees far, so its RoPE is not stretched."""
    base = keys.number("rope.freq_base_swa", 10000.0, least=2)
    attention = attention.with_rope(base=base, stretch=1.0, magnitude=1.0, divisors=False)
    return replace(attention, window=keys.count("attention.sliding_window"))


def checkpoint_keys(config: Config) -> dict[str, Any]:
    return windowed_keys(config) | {
        "rope.freq_base_swa": config.rope("sliding_attention").number("rope_theta"),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
        "attention.sliding_window_pattern": config.integer("sliding_window_pattern", None),
    }


RECIPE = gemma2.RECIPE._replace(
    model_types=("gemma3", "gemma3_text"),
    keys=checkpoint_keys,
    requires={**gemma2.RECIPE.requires, "use_bidirectional_attention": False},
    # The multimodal checkpoints state only what differs from these.
    defaults={"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window": 4096, "query_pre_attn_scalar": 256},
)
