"""BERT and XLM-RoBERTa: learned positions, LayerNorm after each branch, and a feed-forward with no gate."""

from typing import Any

from minillm.arch.keys import RANKING, Keys
from minillm.arch.recipe import Config, Recipe, encoder_keys
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError


def read(keys: Keys) -> ModelSpec:
    mixers = [keys.attention(layer, neox=True, causal=False, rope=None) for layer in keys.layers]
    return keys.model(
        mixers, layer_norms=True, segments=keys.segments(), learned_positions=True, gated=False, activation="exact_gelu"
    )


def _keys(config: Config) -> dict[str, Any]:
    keys: dict[str, Any] = encoder_keys(config) | dict.fromkeys(("rope.dimension_count", "rope.freq_base"))
    if config["model_type"] != "bert":  # RoBERTa's positions start after its padding token's id
        keys["context_length"] -= config.integer("pad_token_id", 1) + 1
    if not any(name.endswith("Classification") for name in config.texts("architectures", [])):
        return keys
    if (labels := len(config.get("id2label") or ()) or config.integer("num_labels", 2)) != 1:
        raise ModelError(f"the model is a classifier with {labels} labels; minillm runs only heads that rank")
    return keys | {"pooling_type": RANKING, "classifier.output_labels": ["score"]}


RECIPE = Recipe(
    ("bert", "xlm-roberta", "roberta"),
    _keys,
    requires={"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False},
    model_names={
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": ["classifier.dense", "pooler.dense"],
        "cls.output": ["classifier.out_proj", "classifier"],
    },
    layer_names={
        **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    },
    tokenizer="bert",
    classes="(Model|MaskedLM|PreTraining|SequenceClassification)$",
    layer_prefix="encoder.layer.{}.",
    wrapper=r"^(bert|roberta)\.",
    spare=r"(pooler|classifier|cls|lm_head)\.",
)
