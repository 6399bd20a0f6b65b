"""Llama 1 to 3, TinyLlama, Mistral 7B, Mixtral and SmolLM2: the plain decoder."""

from minillm.arch.keys import Keys
from minillm.arch.recipe import Recipe, gated_names, neighbouring_pairs
from minillm.arch.spec import ModelSpec


def read(keys: Keys) -> ModelSpec:
    return keys.model([keys.attention(layer, neox=False) for layer in keys.layers])


RECIPE = Recipe(
    ("llama", "mistral", "mixtral", "idefics3", "smolvlm"),
    layer_names={
        "ffn_gate_inp": "block_sparse_moe.gate",
        **gated_names("_exps", "block_sparse_moe.experts.{}", "w1 w3 w2"),
    },
    orders=neighbouring_pairs,
    wrapper=r"(language|text)_model\.",
)
