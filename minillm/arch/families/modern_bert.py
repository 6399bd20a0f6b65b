"""ModernBERT: LayerNorm before each branch, RoPE, a gated feed-forward, and a window in two layers of three."""

from dataclasses import replace
from functools import partial
from typing import Any

from minillm.arch.blocks import attend, head, kv_cache
from minillm.arch.families import bert
from minillm.arch.keys import MEAN, Keys
from minillm.arch.parameters import Parameters, scaled
from minillm.arch.recipe import Config, Recipe, encoder_keys
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError
from minillm.program import Activate, Activation, Add, Gate, Norm, Op, output_rows

_FIRST = 2  # as a pooling_type
_ACTIVATIONS: dict[str, Activation] = {"gelu": "exact_gelu", "silu": "silu", "swish": "silu", "tanh": "tanh"}
_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def read(keys: Keys) -> ModelSpec:
    window, pattern = keys.count("attention.sliding_window", 0, least=0), "attention.sliding_window_pattern"
    mixers = []
    for layer in keys.layers:
        mixer = keys.attention(layer, neox=True, causal=False)
        # Here it is the first layer of each period that sees everything.
        if window and keys.slides(layer if keys.is_array(pattern) else layer - 1, period=3):
            base = keys.number("rope.freq_base_swa", 10000.0, least=2)
            mixer = replace(mixer.with_rope(base=base), window=window // 2 + 1)
        mixers.append(mixer)
    gating, ranking = (keys.choice(key, _ACTIVATIONS, "gelu") for key in ("hidden_activation", "classifier.activation"))
    spec = keys.model(mixers, partial(_forward, gating=gating, ranking=ranking), "layer_norm")
    by_mean = keys.count("classifier.pooling_type", MEAN, most=_FIRST) == MEAN
    return bert.with_ranking_head(spec, keys, "mean" if by_mean else "first")


def _forward(model: Parameters, gating: Activation, ranking: Activation) -> Op:
    def layer(x: Op, block: Parameters) -> Op:
        normed = _norm("attn_norm", x, block) if block.index or "attn_norm.weight" in block else x
        queries, keys, values = _stacked("attn_qkv", normed, block, x.width, 3)
        x = Add(x, block.project("attn_output", attend(queries, kv_cache(keys, values, block), block), x.width))
        gate, up = _stacked("ffn_up", _norm("ffn_norm", x, block), block, block.layer.hidden, 2)
        return Add(x, block.project("ffn_down", Gate(gate, up, gating), x.width))

    x = model.stack(_norm("token_embd_norm", model.embed("token_embd"), model), layer)
    x, pooling = _norm("output_norm", x, model), model.spec.pooling
    if not (pooling and pooling.labels):
        return head(x, model)
    x = Activate(model.project("cls", output_rows(x, pooling.kind), x.width), ranking)
    return model.project("cls.output", _norm("cls.norm", x, model), len(pooling.labels))


def _stacked(name: str, x: Op, block: Parameters, rows: int, count: int) -> list[Op]:
    return [linear(x) for linear in block.linear(name, x.width, count * rows).split(*[rows] * count)]


def _norm(name: str, x: Op, block: Parameters) -> Op:
    """LayerNorm, which in the published models has no bias."""
    normed = Norm(x, block.vector(f"{name}.weight", x.width), block.spec.epsilon, centred=True)
    return scaled(normed, 1, block.optional(f"{name}.bias", x.width))


def _keys(config: Config) -> dict[str, Any]:
    local = config.rope("sliding_attention")
    if {config.rope()["rope_type"], local.get("rope_type", "default")} != {"default"}:
        raise ModelError("minillm cannot run ModernBERT with RoPE scaling")
    period = config.integer("global_attn_every_n_layers", 3)
    return encoder_keys(config) | {
        "context_length": config.integer("max_position_embeddings"),
        "attention.layer_norm_epsilon": config.number("norm_eps", 1e-5),
        "attention.sliding_window": config.window,
        "attention.sliding_window_pattern": config.are("sliding_attention") if config.get("layer_types") else period,
        "rope.freq_base_swa": local.number("rope_theta"),
        "hidden_activation": config.text("hidden_activation", "gelu"),
        "classifier.activation": config.text("classifier_activation", "gelu"),
        "classifier.pooling_type": {"cls": _FIRST, "mean": MEAN}[config.text("classifier_pooling", "cls")],
        **bert.ranking_keys(config),
    }


RECIPE = Recipe(
    ("modernbert",),
    _keys,
    defaults={"rope_theta": 160000.0, "sliding_window": 128},
    aliases={"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"}
    | {"local_attention": "sliding_window"},
    model_names={
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    },
    layer_names={
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    },
    activations=(),
    classes=bert.RECIPE.classes,
    layer_prefix="layers.{}.",
    wrapper=r"^model\.",
    spare=r"(head|decoder|classifier)\.",
)
