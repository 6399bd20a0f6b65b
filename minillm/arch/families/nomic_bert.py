"""nomic-embed-text: BERT with RoPE and a gated feed-forward."""

from typing import Any

from minillm.arch.blocks import feed_forward
from minillm.arch.families import bert
from minillm.arch.keys import Keys
from minillm.arch.recipe import Config, encoder_keys, gated_names
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    return bert.encoder(keys, [keys.attention(layer, neox=True, causal=False) for layer in keys.layers], feed_forward)


def _keys(config: Config) -> dict[str, Any]:
    """Past the length that it was trained on, its makers' code changes RoPE's base from text to text."""
    keys = encoder_keys(config)
    return keys | {"context_length": min(keys["context_length"], config.integer("max_trained_positions", 2048))}


RECIPE = bert.RECIPE._replace(
    model_types=("nomic_bert",),
    keys=_keys,
    defaults={"rope_theta": 1000.0},
    aliases={"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_positions": "max_position_embeddings"}
    | {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"}
    | {"layer_norm_epsilon": "layer_norm_eps", "rotary_emb_base": "rope_theta"},
    requires={"activation_function": "swiglu", "rotary_emb_fraction": 1.0, "moe_every_n_layers": 0}
    | dict.fromkeys(("prenorm", "parallel_block", "causal", "use_rms_norm", "rotary_emb_interleaved"), False)
    | {"rotary_emb_scale_base": None},
    model_names={**bert.RECIPE.model_names, "token_embd_norm": "emb_ln"},
    layer_names={
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.out_proj",
        "attn_output_norm": "norm1",
        **gated_names("", "mlp", "fc12 fc11 fc2"),
        "layer_output_norm": "norm2",
    },
    activations=("silu", "swish"),
    classes="Model$",
    layer_prefix="encoder.layers.{}.",
)
