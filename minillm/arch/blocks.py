"""What families build their layers from: attention, convolutions, feed-forward networks, experts and the head."""

from collections.abc import Callable, Container, Sequence
from itertools import accumulate, pairwise

from minillm import program as ops
from minillm.arch.parameters import Linear, Parameters, scaled
from minillm.arch.rope import rotation
from minillm.program import Op
from minillm.quant.weights import Floats

Gating = Callable[[Op, Op], Op]


def attention(x: Op, block: Parameters, sinks: Floats | None = None) -> Op:
    """Each query head averages the values of earlier tokens, weighted by how well their keys match it."""
    queries, keys, values = (linear(x) for linear in qkv(x, block).values())
    return block.project("attn_output", attend(queries, kv_cache(keys, values, block), block, sinks), x.width)


def qkv(x: Op, block: Parameters, optional: Container[str] = (), query_parts: int = 1) -> dict[str, Linear]:
    spec = block.attention
    queries, keys = query_parts * spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return block.linears("attn_qkv", x.width, optional, attn_q=queries, attn_k=keys, attn_v=keys)


def kv_cache(keys: Op, values: Op, block: Parameters) -> ops.KVCache:
    return ops.KVCache(_positioned(keys, block, "attn_k"), values, block.attention.head_size, block.cache_type)


def attend(
    queries: Op, cache: ops.KVCache | ops.SharedCache, block: Parameters, sinks: Floats | None = None
) -> ops.Attention:
    spec, queries = block.attention, _positioned(queries, block, "attn_q")
    return ops.Attention(queries, cache, spec.scale, spec.window, spec.softcap, sinks, spec.causal)


def _positioned(heads: Op, block: Parameters, name: str) -> Op:
    """Turn heads by an angle that grows with position, so that a match depends on distance."""
    spec = block.attention
    heads = block.norm(f"{name}_norm", heads, spec.head_size) if spec.head_norms else heads
    return ops.Rope(heads, spec.head_size, rotation(spec.rope, block.model, name == "attn_q")) if spec.rope else heads


def convolved(parts: Sequence[Op], block: Parameters, count: int, biased: bool = False) -> list[Op]:
    """Blend each column with its last few values, as recurrent mixers do. One tensor has all the parts' taps."""
    edges = [*accumulate((x.width for x in parts), initial=0)]
    taps = block.taps("ssm_conv1d", count, edges[-1])
    bias = block.vector("ssm_conv1d.bias", edges[-1]) if biased else None
    return [
        ops.ShortConv(x, taps[:, start:stop].copy(), "silu", None if bias is None else bias[start:stop])
        for x, (start, stop) in zip(parts, pairwise(edges), strict=True)
    ]


def swiglu(gate: Op, up: Op) -> Op:
    return ops.Gate(gate, up, "silu")


def feed_forward(x: Op, block: Parameters, gating: Gating = swiglu) -> Op:
    """The layer's dense network, or else its experts and the shared one, which every token uses."""
    if not (spec := block.layer.experts):
        return gated_mlp(x, block, block.layer.hidden, gating)
    routed = experts(x, block, block.project("ffn_gate_inp", x, spec.count), gating)
    return ops.Add(routed, gated_mlp(x, block, spec.shared, gating, "_shexp")) if spec.shared else routed


def mlp(x: Op, block: Parameters, activation: ops.Activation, hidden: int = 0, suffix: str = "") -> Op:
    widened = block.project(f"ffn_up{suffix}", x, hidden or block.layer.hidden)
    return block.project(f"ffn_down{suffix}", ops.Activate(widened, activation), x.width)


def gated_mlp(x: Op, block: Parameters, hidden: int, gating: Gating = swiglu, suffix: str = "") -> Op:
    """Widen twice, let one copy gate the other, and narrow again."""
    gate, up = (block.project(f"ffn_{name}{suffix}", x, hidden) for name in ("gate", "up"))
    return block.project(f"ffn_down{suffix}", gating(gate, up), x.width)


def experts(x: Op, block: Parameters, scores: Op, gating: Gating = swiglu) -> Op:
    """The same, in only the few experts that the router's scores choose for each token."""
    spec = block.layer.experts
    assert spec
    chosen = route(scores, block)
    gate, up = block.gate_and_up_experts(x.width, spec.hidden, spec.count)
    down = block.experts("ffn_down", spec.hidden, x.width, spec.count)
    return scaled(ops.Combine(down(gating(gate(x, chosen), up(x, chosen)), chosen), chosen), spec.scale)


def route(scores: Op, block: Parameters) -> ops.Route:
    spec = block.layer.experts
    assert spec
    bias = block.vector("exp_probs_b.bias", spec.count) if spec.biased else None
    return ops.Route(scores, spec.used, spec.gating, bias, spec.normalised, spec.groups, spec.groups_used)


def logits(x: Op, model: Parameters, name: str = "output") -> Op:
    spec = model.spec
    if f"{name}.weight" in model:
        scores = model.linear(name, x.width, spec.vocabulary)
    else:  # small models reuse the embedding
        scores = model.tied(name, "token_embd", x.width, spec.vocabulary)
    return (scores.take(slice(spec.scored)) if spec.scored else scores)(x)


def head(x: Op, model: Parameters) -> Op:
    """Logits for the rows that are asked for. A model that pools gives each text one vector, or its labels' scores."""
    pooling = model.spec.pooling
    x = ops.output_rows(x, pooling.kind if pooling else None)
    if not pooling:
        model.offer_hidden(x)
        return logits(x, model)
    if pooling.labels:
        x = ops.Activate(model.project("cls", x, x.width), "tanh") if "cls.weight" in model else x
        return model.project("cls.output", x, len(pooling.labels))
    for number, (rows, activation) in enumerate(pooling.dense, 2):
        x = model.project(f"dense_{number}", x, rows)
        x = x if activation == "identity" else ops.Activate(x, activation)
    return x
