"""GPT-2: learned positions, LayerNorm before each branch, and a feed-forward with no gate."""

from typing import Any

from minillm.arch.blocks import attention, head, mlp
from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Config, Recipe, Source, decoder_keys
from minillm.arch.spec import ModelSpec
from minillm.program import Add, Embed, Op


def read(keys: Keys) -> ModelSpec:
    return keys.model([keys.attention(layer, neox=True, rope=None) for layer in keys.layers], _forward, "layer_norm")


def _forward(model: Parameters) -> Op:
    x = model.embed("token_embd")
    x = Add(x, Embed(model.small_table("position_embd", x.width, model.spec.context), "position"))
    return head(model.layer_norm("output_norm", model.stack(x, _layer)), model)


def _layer(x: Op, block: Parameters) -> Op:
    x = Add(x, attention(block.layer_norm("attn_norm", x), block))
    return Add(x, mlp(block.layer_norm("ffn_norm", x), block, "gelu"))


def _keys(config: Config) -> dict[str, Any]:
    return decoder_keys(config) | {
        **dict.fromkeys(("rope.dimension_count", "rope.freq_base", "attention.layer_norm_rms_epsilon")),
        "attention.layer_norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
        "feed_forward_length": config.integer("n_inner", 4 * config.integer("hidden_size")),
    }


_PROJECTIONS = {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
RECIPE = Recipe(
    ("gpt2",),
    _keys,
    aliases={"n_embd": "hidden_size", "n_positions": "max_position_embeddings"}
    | {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads"},
    requires={"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    model_names={"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
    layer_names={
        "attn_norm": "ln_1",
        "ffn_norm": "ln_2",
        **{name: [Source(own, transposed=True)] for name, own in _PROJECTIONS.items()},
    },
    unrounded=("token_embd.",),  # it is the head too, whose input has outliers of a hundred times the rest
    classes="LMHeadModel$",
    layer_prefix="h.{}.",
    wrapper=r"^transformer\.",
    spare=r"h\.\d+\.attn\.(masked_)?bias$",  # the causal mask
)
