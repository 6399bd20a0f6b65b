"""Latent attention, as DeepSeek V2 introduced it.

A token's keys and values, for every head, are projections of one short latent vector. Only that is cached, beside one
key for RoPE that all heads share. So a query is projected back to meet the latent, and the average of the latents is
projected on to a value.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from minillm import program as ops
from minillm.arch.parameters import ExpertLinear, Parameters
from minillm.arch.rope import rotation
from minillm.arch.spec import AttentionSpec
from minillm.program import Op
from minillm.quant.weights import Weights


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """`head_size` is the part of a key that RoPE turns."""

    plain_size: int  # the rest of a key
    value_size: int
    rank: int  # the latent's width
    query_rank: int  # if not 0, queries have a latent of their own

    def rows(self, second_size: int) -> list[NDArray[np.integer]]:
        """In a projection that gives each head a plain key or query and then something else, the rows of each."""
        rows = np.arange(self.heads * (self.plain_size + second_size)).reshape(self.heads, -1)
        return [part.ravel() for part in np.hsplit(rows, [self.plain_size])]


def latent_attention(stream: Op, block: Parameters) -> Op:
    """Of the residual stream, so with its norm."""
    spec = cast(LatentSpec, block.attention)

    def turned(heads: Op) -> Op:
        assert spec.rope
        return ops.Rope(heads, spec.head_size, rotation(spec.rope, block.model, False))

    def every_head() -> ops.Route:
        """Heads are experts that are all chosen, whatever the logits."""
        return ops.Route(ops.Slice(stream, 0, spec.heads), spec.heads)

    x = block.norm("attn_norm", stream)
    latent, key = block.linear("attn_kv_a_mqa", x.width, spec.rank + spec.head_size).split(spec.rank, spec.head_size)
    cache = ops.KVCache(turned(key(x)), block.norm("attn_kv_a_norm", latent(x)), spec.head_size, block.cache_type, True)
    if spec.query_rank:
        x = block.norm("attn_q_a_norm", block.project("attn_q_a", x, spec.query_rank))
    size = spec.plain_size + spec.head_size
    queries = block.linear("attn_q_b" if spec.query_rank else "attn_q", x.width, spec.heads * size)
    plain, to_turn = (queries.take(rows)(x) for rows in spec.rows(spec.head_size))
    to_latent, to_value = _projections(block, spec)
    mixed = ops.LatentAttention(turned(to_turn), cache, spec.scale, latent_queries=to_latent(plain, every_head()))
    return block.project("attn_output", to_value(mixed, every_head()), stream.width)


def _projections(block: Parameters, spec: LatentSpec) -> tuple[ExpertLinear, ExpertLinear]:
    """Each head's key projection, transposed, and its value projection. Older files have both in one tensor."""
    heads, rank, plain, value = spec.heads, spec.rank, spec.plain_size, spec.value_size
    if "attn_kv_b.weight" in block:
        both = block.matrix("attn_kv_b.weight", rank, heads * (plain + value)).stack(heads)
        keys = tuple(_transposed(each.take(slice(plain))) for each in both)
        values = tuple(each.take(slice(plain, None)) for each in both)
    else:
        keys = block.matrix("attn_k_b.weight", plain, rank, heads).stack(heads)
        values = block.matrix("attn_v_b.weight", rank, value, heads).stack(heads)
    key_terms, value_terms = block.terms("attn_k_b", plain, rank, heads), block.terms("attn_v_b", rank, value, heads)
    return ExpertLinear(keys, terms=key_terms), ExpertLinear(values, terms=value_terms)


def _transposed(weights: Weights) -> Weights:
    """Blocks run along rows, so a quantised matrix becomes F16."""
    return Weights.from_floats(weights.to_floats().T, "F32" if weights.type.name == "F32" else "F16", weights.name)
