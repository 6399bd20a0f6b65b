"""Qwen3.5: three gated delta-net layers to each layer of gated attention."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from minillm.arch.blocks import attend, convolved, feed_forward, kv_cache, logits, qkv
from minillm.arch.families import qwen3vl
from minillm.arch.keys import MAX_STATE_SIZE, MAX_TAPS, Keys
from minillm.arch.parameters import Layer, Linear, Parameters, Target
from minillm.arch.recipe import DECAY_RATES, Config, Order, Recipe, decoder_keys
from minillm.arch.spec import AttentionSpec, Mixer, ModelSpec
from minillm.arch.transformer import transformer
from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.program import Add, Affine, DeltaNet, Gate, Input, Norm, Op, output_rows


@dataclass(frozen=True)
class DeltaNetSpec(Mixer):
    kind = "linear_attention"
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.head_size
        return keys, keys, self.value_heads * self.head_size

    @property
    def key_run(self) -> int:
        """How many neighbouring value heads read one key head."""
        return 1

    def linears(self, block: Parameters, columns: int) -> dict[str, Linear]:
        linears = block.linears("attn_qkv_gate", columns, attn_qkv=sum(self.widths), attn_gate=self.widths[2])
        return linears | block.linears("ssm_beta_alpha", columns, ssm_beta=self.value_heads, ssm_alpha=self.value_heads)


def read(keys: Keys, feed_forward: Layer = feed_forward, layout: type[DeltaNetSpec] = DeltaNetSpec) -> ModelSpec:
    delta_net = layout(
        key_heads=keys.count("ssm.group_count"),
        value_heads=keys.count("ssm.time_step_rank"),
        head_size=keys.count("ssm.state_size", most=MAX_STATE_SIZE),
        taps=keys.count("ssm.conv_kernel", least=2, most=MAX_TAPS),
    )
    mixers: list[Mixer] = [
        delta_net
        if keys.marked(layer, "attention.recurrent_layers", "full_attention_interval", period=4)
        else qwen3vl.attention(keys, layer)
        for layer in keys.layers
    ]
    return keys.model(mixers, partial(transformer, layer=partial(_layer, feed_forward=feed_forward)))


def _layer(x: Op, block: Parameters, feed_forward: Layer) -> Op:
    mixer, normed = block.layer.mixer, block.norm("attn_norm", x)
    x = Add(x, _delta_net(normed, block, mixer) if isinstance(mixer, DeltaNetSpec) else _gated_attention(normed, block))
    return Add(x, feed_forward(block.norm("post_attention_norm", x), block))


def _gated_attention(x: Op, block: Parameters) -> Op:
    """Each query head's rows are followed by those of a gate for its output."""
    both, to_keys, to_values = qkv(x, block, query_parts=2).values()
    rows = np.arange(both.weights.rows).reshape(block.attention.heads, 2, -1)
    queries, gate = (both.take(rows[:, part].ravel())(x) for part in range(2))
    mixed = attend(queries, kv_cache(to_keys(x), to_values(x), block), block)
    return block.project("attn_output", Gate(gate, mixed, "sigmoid"), x.width)


def _delta_net(x: Op, block: Parameters, spec: DeltaNetSpec) -> Op:
    """In place of a growing cache, each head keeps a matrix from keys to values and corrects it with every token."""
    size, widths, linears = spec.head_size, spec.widths, spec.linears(block, x.width)
    queries, keys, values = convolved([linear(x) for linear in linears["attn_qkv"].split(*widths)], block, spec.taps)

    def with_length(heads: Op, length: float) -> Op:
        return Norm(heads, np.full(size, length * size**-0.5, np.float32), block.spec.epsilon / size)

    decay = Affine(linears["ssm_alpha"](x), bias=block.vector("ssm_dt.bias", spec.value_heads))
    strength, decay_rate = linears["ssm_beta"](x), block.vector("ssm_a", spec.value_heads)
    normalised = with_length(queries, size**-0.5), with_length(keys, 1)
    mixed = DeltaNet(*normalised, values, decay, decay_rate, spec.key_heads, spec.key_run, strength)
    return block.project("ssm_out", Gate(linears["attn_gate"](x), block.norm("ssm_norm", mixed, size), "silu"), x.width)


def read_head(target: Target, metadata: Metadata, feed_forward: Layer = feed_forward) -> ModelSpec:
    """The prediction head is the block after the last, and has the sizes of the model's attention layers."""
    spec = target.model.spec
    like = [layer for layer in spec.layers if isinstance(layer.mixer, AttentionSpec)][-1:]
    if not like or metadata.text("general.architecture") != spec.architecture:
        raise ModelError(f"it is not the head of a {spec.architecture} model")
    return replace(spec, layers=(*spec.layers, *like), forward=partial(_predict, target.model, feed_forward))


def _predict(model: Parameters, feed_forward: Layer, head: Parameters) -> Op:
    block, width = replace(head, index=len(model.spec.layers)), model.spec.width
    token = block.embed("nextn.embed_tokens") if "nextn.embed_tokens.weight" in block else model.embed("token_embd")
    pair = block.norm("nextn.enorm", token), block.norm("nextn.hnorm", Input("hidden", width))
    x = _layer(block.linear("nextn.eh_proj", 2 * width, width).of_pair(*pair), block, feed_forward)
    own_norm = "nextn.shared_head_norm.weight" in block
    x = output_rows(block.norm("nextn.shared_head_norm", x) if own_norm else model.norm("output_norm", x))
    head.offer_hidden(x)
    return logits(x, block, "nextn.shared_head_head") if "nextn.shared_head_head.weight" in block else logits(x, model)


def checkpoint_keys(config: Config) -> dict[str, Any]:
    size, value_heads = config.integer("linear_key_head_dim"), config.integer("linear_num_value_heads")
    if config.integer("linear_value_head_dim") != size:
        raise ModelError("the model's linear attention has key and value heads of two sizes, which minillm cannot run")
    return decoder_keys(config) | {
        "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
        "ssm.state_size": size,
        "ssm.group_count": config.integer("linear_num_key_heads"),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * size,
        "full_attention_interval": config.integer("full_attention_interval", 4),
        "attention.recurrent_layers": config.are("linear_attention") if config.get("layer_types") else None,
        **qwen3vl.section_keys(config, [11, 11, 10]),
    }


def _values_in_turn(mixer: Mixer) -> dict[str, Order]:
    """In a checkpoint the value heads that share a key head are neighbours. In GGUF the key heads take turns."""
    if not isinstance(mixer, DeltaNetSpec):
        return {}
    heads = np.arange(mixer.value_heads).reshape(mixer.key_heads, -1).T.ravel()
    values = (heads[:, None] * mixer.head_size + np.arange(mixer.head_size)).ravel()
    stacked = np.concatenate([np.arange(first := 2 * mixer.widths[0]), first + values])
    rows = {"attn_qkv": stacked, "ssm_conv1d": stacked, "attn_gate": values}
    rows |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), heads)
    return {"ssm_out": (None, values), **{name: (order, None) for name, order in rows.items()}}


RECIPE = Recipe(
    ("qwen3_5", "qwen3_5_text"),
    checkpoint_keys,
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25},
    layer_names={
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "nextn.eh_proj": "fc",
        "nextn.enorm": "pre_fc_norm_embedding",
        "nextn.hnorm": "pre_fc_norm_hidden",
        "nextn.shared_head_norm": "norm",
    },
    head_prefix=r"(model\.)?mtp\.(layers\.0\.)?",
    orders=_values_in_turn,
    values={r"(?<!ssm_)norm\.weight": lambda gain: gain + 1, **DECAY_RATES},
)
