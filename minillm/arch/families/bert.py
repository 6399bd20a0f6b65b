"""BERT and XLM-RoBERTa: learned positions, LayerNorm after each branch, and a feed-forward with no gate."""

from dataclasses import replace
from functools import partial
from typing import Any

from minillm.arch.blocks import attention, head, mlp
from minillm.arch.keys import MAX_COUNT, RANKING, Keys
from minillm.arch.parameters import Layer, Parameters
from minillm.arch.recipe import Config, Recipe, encoder_keys
from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.errors import ModelError
from minillm.program import Add, Affine, Embed, Op, Pooling


def read(keys: Keys) -> ModelSpec:
    mixers = [keys.attention(layer, neox=True, causal=False, rope=None) for layer in keys.layers]
    return encoder(keys, mixers, partial(mlp, activation="exact_gelu"))


def encoder(keys: Keys, mixers: list[AttentionSpec], feed_forward: Layer) -> ModelSpec:
    spec = keys.model(mixers, partial(_forward, segments=keys.segments(), feed_forward=feed_forward), "layer_norm")
    return with_ranking_head(spec, keys, "first")


def with_ranking_head(spec: ModelSpec, keys: Keys, kind: Pooling) -> ModelSpec:
    if spec.pooling and (ranking := keys.tensors.get("cls.output.weight")):
        # llama.cpp's converter marks a BERT that ranks by nothing but its head.
        labels = ("score",) * (*ranking.shape, 1)[1] if ranking.size <= MAX_COUNT else ()
        spec = replace(spec, pooling=replace(spec.pooling, labels=spec.pooling.labels or labels))
    return replace(spec, pooling=replace(spec.pooling, kind=kind)) if spec.pooling and spec.pooling.labels else spec


def _forward(model: Parameters, segments: int, feed_forward: Layer) -> Op:
    def layer(x: Op, block: Parameters) -> Op:
        x = block.layer_norm("attn_output_norm", Add(x, attention(x, block)))
        return block.layer_norm("layer_output_norm", Add(x, feed_forward(x, block)))

    x = model.embed("token_embd")
    if segments and "token_types.weight" in model:  # a row for which text of a pair the token is in
        table = model.small_table("token_types", x.width, segments)
        x = Add(x, Embed(table, "segment")) if segments > 1 else Affine(x, bias=table.to_floats()[0])
    if not model.attention.rope:
        x = Add(x, Embed(model.small_table("position_embd", x.width, model.spec.context), "position"))
    return head(model.stack(model.layer_norm("token_embd_norm", x), layer), model)


def _keys(config: Config) -> dict[str, Any]:
    keys: dict[str, Any] = encoder_keys(config) | dict.fromkeys(("rope.dimension_count", "rope.freq_base"))
    if config["model_type"] != "bert":  # RoBERTa's positions start after its padding token's id
        keys["context_length"] -= config.integer("pad_token_id", 1) + 1
    return keys | ranking_keys(config)


def ranking_keys(config: Config) -> dict[str, Any]:
    if not any(name.endswith("Classification") for name in config.texts("architectures", [])):
        return {}
    if (labels := len(config.get("id2label") or ()) or config.integer("num_labels", 2)) != 1:
        raise ModelError(f"the model is a classifier with {labels} labels; minillm runs only heads that rank")
    return {"pooling_type": RANKING, "classifier.output_labels": ["score"]}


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
    activations=(),
    tokenizer="bert",
    classes="(Model|MaskedLM|PreTraining|SequenceClassification)$",
    layer_prefix="encoder.layer.{}.",
    wrapper=r"^(bert|roberta)\.",
    spare=r"(pooler|classifier|cls|lm_head)\.",
)
