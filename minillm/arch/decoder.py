"""The forward pass of every family, from token ids to logits, or to a vector for each text.

Nothing is computed here: each line adds operations to a Program, which a backend then runs. Every value has one
row a token. Each tensor is asked for with its shape, which is how a file is checked.
"""

from dataclasses import replace

import numpy as np

from minillm import program as ops
from minillm.arch.parameters import Linear, Parameters, scaled
from minillm.arch.rope import DIVISOR_NAMES, rotation
from minillm.arch.spec import (
    AttentionSpec,
    ConvSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    ModelSpec,
    PoolingSpec,
    RopeSpec,
)
from minillm.program import Op, Program


class Decoder:
    def __init__(self, spec: ModelSpec, model: Parameters, context: int, cache_type: ops.CacheType = "f16") -> None:
        self.spec, self.model, self.context, self.cache_type = spec, model, context, cache_type
        self._caches: dict[int, ops.KVCache] = {}  # by layer
        self._rotations: dict[RopeSpec, ops.Rotation] = {}

    def forward(self) -> Program:
        spec, model = self.spec, self.model

        # Look each token up. x is the residual stream, which every layer reads and adds to.
        embedding = model.matrix("token_embd.weight", spec.width, spec.vocabulary)
        x = scaled(model.embed(embedding), spec.embedding_scale)
        x = self.placed(x) if spec.layer_norms else x
        layer_embeddings = self.layer_embeddings(x) if spec.layer_embedding else None

        streams = []
        for index in range(len(spec.layers)):
            streams.append(x)
            x = self.layer(index, x, layer_embeddings)
        if spec.pooling:
            return Program(
                self.pooled(spec.pooling, x if spec.layer_norms else model.norm(spec.output_norm, x)), streams
            )

        # Score every token of the vocabulary. Small models reuse the embedding for this.
        if "output.weight" in model:
            head = model.linear("output", spec.width, spec.vocabulary)
        else:
            head = model.adapted("output", Linear(embedding))
        logits = scaled(head(model.norm(spec.output_norm, x)), spec.logit_scale)
        return Program(ops.Softcap(logits, spec.logit_softcap) if spec.logit_softcap else logits, streams)

    def layer(self, index: int, x: Op, layer_embeddings: Op | None) -> Op:
        spec, block = self.spec, self.model.layer(index)
        pooling = spec.pooling.kind if spec.pooling else None
        last = index == len(spec.layers) - 1 and pooling != "mean"

        def join(x: Op, branch: Op, post_norm: str, layer_norm: str = "") -> Op:
            if spec.layer_norms:
                return block.layer_norm(layer_norm, ops.Add(x, branch))
            return ops.Add(x, scaled(block.norm(post_norm, branch) if spec.post_norms else branch, spec.residual_scale))

        # Let each token draw on the earlier ones.
        normed = x if spec.layer_norms else block.norm("attn_norm", x)
        match mixer := spec.layers[index].mixer:
            case AttentionSpec():
                mixed, projection = self.attention(index, mixer, block, normed), "attn_output"
            case DeltaNetSpec():
                mixed, projection = delta_net(mixer, block, normed), "ssm_out"
            case ConvSpec():
                mixed, projection = short_conv(mixer, block, normed), "shortconv.out_proj"
        if last:
            # Rows do not meet again, so those whose logits nobody wants can stop here.
            x, mixed = ops.OutputRows(x, pooling), ops.OutputRows(mixed, pooling)
        x = join(x, block.project(projection, mixed, x.width), "post_attention_norm", "attn_output_norm")

        # Transform each token by itself.
        x = join(x, self.feed_forward(spec.layers[index], block, x), "post_ffw_norm", "layer_output_norm")

        # Gemma 4 reminds each layer of which token this is.
        if layer_embeddings is not None:
            own = ops.Slice(layer_embeddings, index * spec.layer_embedding, (index + 1) * spec.layer_embedding)
            gate = block.project("inp_gate", x, own.width)
            reminder = ops.Gate(gate, ops.OutputRows(own, pooling) if last else own, spec.activation)
            x = join(x, block.project("proj", reminder, x.width), "post_norm")
        return scaled(x, block.multiplier("layer_output_scale.weight"))

    def attention(self, index: int, spec: AttentionSpec, block: Parameters, x: Op) -> Op:
        """Each query head averages the values of earlier tokens, weighted by how well their keys match it."""
        size = spec.head_size
        query_rows, key_rows = spec.heads * size * (2 if spec.gated else 1), spec.kv_heads * size
        # A layer that borrows its keys and values may still carry tensors for them.
        optional = ["attn_k", "attn_v"] if spec.borrows is not None else ["attn_v"] * spec.keys_as_values
        linears = block.linears("attn_qkv", x.width, optional, attn_q=query_rows, attn_k=key_rows, attn_v=key_rows)
        to_queries = linears["attn_q"]
        if spec.gated:
            rows = np.arange(query_rows).reshape(spec.heads, 2, size)
            to_queries, to_gate = to_queries.take(rows[:, 0].ravel()), to_queries.take(rows[:, 1].ravel())

        def place(heads: Op, norm: str, grows: bool) -> Op:
            """Turn heads by an angle that grows with position, so that a match depends on distance."""
            heads = block.norm(norm, heads, size) if spec.head_norms else heads
            return ops.Rope(heads, size, self.rotation(spec.rope, grows)) if spec.rope else heads

        queries = place(to_queries(x), "attn_q_norm", grows=True)
        if spec.borrows is None:
            keys = linears["attn_k"](x)
            values = linears["attn_v"](x) if "attn_v" in linears else keys
            if spec.value_norm:
                values = ops.Norm(values, np.ones(size, np.float32), block.epsilon)
            self._caches[index] = ops.KVCache(place(keys, "attn_k_norm", grows=False), values, size, self.cache_type)
        elif spec.head_norms:
            block.optional("attn_k_norm.weight", size)
        cache = self._caches[index if spec.borrows is None else spec.borrows]

        sinks = block.vector("attn_sinks.weight", spec.heads) if spec.sinks else None
        mixed = ops.Attention(queries, cache, spec.scale, spec.window, spec.softcap, sinks, spec.causal)
        return ops.Gate(to_gate(x), mixed, "sigmoid") if spec.gated else mixed

    def feed_forward(self, layer: LayerSpec, block: Parameters, x: Op) -> Op:
        normed, experts = x if self.spec.layer_norms else block.norm(self.spec.ffn_norm, x), layer.experts
        if experts is None:
            return self.dense(block, normed, layer.hidden)
        if not experts.beside_dense:
            return self.routed(experts, block, normed, block.project("ffn_gate_inp", normed, experts.count))
        # Gemma 4 runs both, and its router has a norm of its own.
        to_route = ops.Norm(x, block.vector("ffn_gate_inp.scale", x.width) * x.width**-0.5, block.epsilon)
        logits = block.linear("ffn_gate_inp", x.width, experts.count, scalable=False)(to_route)
        routed = self.routed(experts, block, block.norm("pre_ffw_norm_2", x), logits)
        dense = self.dense(block, normed, layer.hidden)
        return ops.Add(block.norm("post_ffw_norm_1", dense), block.norm("post_ffw_norm_2", routed))

    def dense(self, block: Parameters, x: Op, hidden: int, suffix: str = "") -> Op:
        """Widen twice, let one copy gate the other, and narrow again."""
        if not self.spec.gated:
            widened = ops.Activate(block.project("ffn_up", x, hidden), self.spec.activation)
            return block.project("ffn_down", widened, x.width)
        if self.spec.fused_gate:
            gate, up = block.linear("ffn_up", x.width, 2 * hidden).split(hidden, hidden)
        else:
            gate, up = (block.linear(f"ffn_{name}{suffix}", x.width, hidden) for name in ("gate", "up"))
        return block.project(f"ffn_down{suffix}", self.gated(gate(x), up(x)), x.width)

    def routed(self, spec: ExpertsSpec, block: Parameters, x: Op, logits: Op) -> Op:
        """The same, in only the few experts that the router's logits choose for each token."""
        bias = block.vector("exp_probs_b.bias", spec.count) if spec.biased else None
        route, hidden = ops.Route(logits, spec.used, spec.gating, bias), spec.hidden
        gate, up = block.gate_and_up_experts(x.width, hidden, spec.count)
        down = block.experts("ffn_down", hidden, x.width, spec.count)
        mixed = ops.Combine(down(self.gated(gate(x, route), up(x, route)), route), route)
        if not spec.shared:
            return mixed
        shared = self.dense(block, x, spec.shared, "_shexp")
        if spec.shared_gate:  # a route with one expert to choose from
            logit = block.adapted("ffn_gate_inp_shexp", Linear(block.matrix("ffn_gate_inp_shexp.weight", x.width)))(x)
            shared = ops.Combine(shared, ops.Route(logit, 1, "sigmoid", normalised=False))
        return ops.Add(mixed, shared)

    def gated(self, gate: Op, up: Op) -> Op:
        if limit := self.spec.gate_limit:
            gate, up = ops.Clamp(gate, -np.inf, limit), ops.Clamp(up, -limit, limit)
            up = ops.Affine(up, bias=np.ones(up.width, np.float32))
        return ops.Gate(gate, up, self.spec.activation)

    def placed(self, x: Op) -> Op:
        """BERT adds a row for each token's position, and one for which text of a pair it is in."""
        spec, model = self.spec, self.model
        if spec.segments and "token_types.weight" in model:
            table = model.small_table("token_types", x.width, spec.segments)
            paired = spec.segments > 1
            x = ops.Add(x, ops.Embed(table, "segment")) if paired else ops.Affine(x, bias=table.to_floats()[0])
        if spec.learned_positions:
            x = ops.Add(x, ops.Embed(model.small_table("position_embd", x.width, spec.context), "position"))
        return model.layer_norm("token_embd_norm", x)

    def pooled(self, spec: PoolingSpec, x: Op) -> Op:
        """One row a text, and then a head. A first or last row was already picked out in the last layer."""
        x = ops.OutputRows(x, "mean") if spec.kind == "mean" else x
        if spec.labels:
            x = ops.Activate(self.model.project("cls", x, x.width), "tanh") if "cls.weight" in self.model else x
            return self.model.project("cls.output", x, len(spec.labels))
        for number, (rows, activation) in enumerate(spec.dense, 2):
            x = self.model.project(f"dense_{number}", x, rows)
            x = x if activation == "identity" else ops.Activate(x, activation)
        return x

    def layer_embeddings(self, x: Op) -> Op:
        """A small embedding for every layer, side by side: one part looked up, one projected from the main one."""
        spec, model, size = self.spec, self.model, self.spec.layer_embedding
        table = model.matrix("per_layer_token_embd.weight", size * len(spec.layers), spec.vocabulary)
        looked_up = scaled(model.embed(table), size**0.5)
        projected = scaled(model.project("per_layer_model_proj", x, table.columns), spec.width**-0.5)
        return scaled(ops.Add(model.norm("per_layer_proj_norm", projected, size), looked_up), 0.5**0.5)

    def rotation(self, rope: RopeSpec, grows: bool) -> ops.Rotation:
        if rope not in self._rotations:
            divisors = [self.model.optional(name, rope.size // 2) if rope.divisors else None for name in DIVISOR_NAMES]
            self._rotations[rope] = rotation(rope, self.context, *divisors)
        if grows and rope.query_growth:
            return replace(self._rotations[rope], growth=rope.query_growth, growth_period=rope.original_context)
        return self._rotations[rope]


def delta_net(spec: DeltaNetSpec, block: Parameters, x: Op) -> Op:
    """In place of a growing cache, each head keeps a matrix from keys to values and corrects it with every token."""
    size, widths = spec.head_size, spec.widths
    linears = block.linears("attn_qkv_gate", x.width, attn_qkv=sum(widths), attn_gate=widths[2])
    linears |= block.linears("ssm_beta_alpha", x.width, ssm_beta=spec.value_heads, ssm_alpha=spec.value_heads)

    # Blend each column with its last few values.
    taps = np.split(block.taps("ssm_conv1d", spec.taps, sum(widths)), np.cumsum(widths[:2]), axis=1)
    queries, keys, values = (
        ops.ShortConv(linear(x), own_taps.copy(), "silu")
        for linear, own_taps in zip(linears["attn_qkv"].split(*widths), taps, strict=True)
    )

    def with_length(heads: Op, length: float) -> Op:
        return ops.Norm(heads, np.full(size, length * size**-0.5, np.float32), block.epsilon / size)

    decay = ops.Affine(linears["ssm_alpha"](x), bias=block.vector("ssm_dt.bias", spec.value_heads))
    strength, decay_rate = linears["ssm_beta"](x), block.vector("ssm_a", spec.value_heads)
    mixed = ops.DeltaNet(
        with_length(queries, size**-0.5), with_length(keys, 1), values, decay, strength, decay_rate, spec.key_heads
    )
    return ops.Gate(linears["attn_gate"](x), block.norm("ssm_norm", mixed, size), "silu")


def short_conv(spec: ConvSpec, block: Parameters, x: Op) -> Op:
    """Blend each column with its last few values, between two gates."""
    linears = block.linear("shortconv.in_proj", x.width, 3 * x.width).split(x.width, x.width, x.width)
    before, after, values = (linear(x) for linear in linears)
    taps = block.taps("shortconv.conv", spec.taps, x.width)
    return ops.Gate(after, ops.ShortConv(ops.Gate(before, values, "identity"), taps, "identity"), "identity")
