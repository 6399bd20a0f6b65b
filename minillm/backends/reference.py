"""What each operation means, in NumPy and float64. Slow, and the standard that kernels are held to."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from minillm import program as ops
from minillm.backends.base import Backend, Engine, Outputs, State
from minillm.backends.spans import Span
from minillm.program import Op, Program

Array = NDArray[np.float64]
F16_MAX = 65504.0
LEAST_SHARES = 2.0**-14  # a sum of sigmoids may vanish; llama.cpp divides by no less
HADAMARD = (-1.0) ** np.bitwise_count(np.arange(32)[:, None] & np.arange(32))


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "exact_gelu": lambda x: 0.5 * x * np.vectorize(math.erfc, otypes=[float])(-x / np.sqrt(2)),
    "tanh": np.tanh,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}
POOLINGS: dict[str | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "mean": lambda x: x.mean(axis=0, keepdims=True),
    "first": lambda x: x[:1],
    "last": lambda x: x[-1:],
    "joined": lambda x: x.reshape(1, -1),
}


class ReferenceState(State):
    def __init__(self) -> None:
        # Arrays are replaced and never changed, so copies can share them.
        self.caches: dict[Op, Array] = {}  # (positions, heads, a key and then a value)
        self.memories: dict[Op, Array] = {}

    def snapshot(self) -> dict[Op, Array]:
        return dict(self.memories)

    def restore(self, snapshot: dict[Op, Array]) -> None:
        self.memories = dict(snapshot)

    def copy_cache(self, source: "ReferenceState", length: int) -> None:
        self.caches = {op: cache[:length] for op, cache in source.caches.items()}


class ReferenceEngine(Engine):
    def __init__(self, program: Program, context: int) -> None:
        super().__init__(program, context, batch=512)
        self._matrices = {weights: weights.to_floats() for weights in program.matrices}
        tables = [op.table for op in program.ops if isinstance(op, ops.Embed)]
        self._files = {weights.mapping for weights in (*tables, *program.matrices) if weights.mapping}

    def new_state(self) -> ReferenceState:
        return ReferenceState()

    def _run(self, spans: Sequence[Span]) -> Outputs:
        for file in self._files:
            file.check()
        with np.errstate(all="ignore"):
            outputs = self.program.outputs
            rows = [[results[op] for op in outputs.values()] for results in map(self.evaluate, spans)]
            return {name: np.concatenate(each, dtype=np.float32) for name, *each in zip(outputs, *rows, strict=True)}

    def evaluate(self, span: Span) -> dict[Op, Array]:
        """Every operation's result, unrounded."""
        if span.start == 0:
            span.state.memories = {}
        results: dict[Op, Array] = {}
        for op in self.program.ops:
            results[op] = self.apply(op, span, *(results[source] for source in op.inputs))
        return results

    def apply(self, op: Op, span: Span, *inputs: Array) -> Array:
        if isinstance(op, ops.Embed):
            return op.table.take(np.array(self.inputs.indices(op.by, span), int)).to_floats().astype(np.float64)
        if isinstance(op, ops.Input):
            return self.inputs.rows(op.name, span).astype(np.float64)
        if isinstance(op, ops.SharedCache):
            return span.state.caches[op.source][: span.stop]
        x = inputs[0]
        match op:
            case ops.Matmul():
                return x @ self._matrices[op.weights].T
            case ops.Route():
                return _route(op, x)
            case ops.ExpertMatmul():
                return self._experts(op, *inputs)
            case ops.Combine():
                return (x.reshape(len(x), op.route.used, op.width) * inputs[1][:, op.route.used :, None]).sum(axis=1)
            case ops.Activate():
                return ACTIVATIONS[op.activation](x)
            case ops.Clamp():
                return x.clip(op.low, op.high)
            case ops.Norm():
                runs = x.reshape(-1, op.size)
                runs = runs - runs.mean(axis=1, keepdims=True) if op.centred else runs
                runs = runs / np.sqrt((runs**2).mean(axis=1, keepdims=True) + op.epsilon)
                return (runs.reshape(-1, len(op.gain)) * op.gain).reshape(x.shape)
            case ops.Affine():
                return x * op.scale + (0 if op.bias is None else op.bias)
            case ops.Add():
                return x + inputs[1]
            case ops.Gate():
                return ACTIVATIONS[op.activation](x) * inputs[1]
            case ops.Softcap():
                return op.cap * np.tanh(x / op.cap)
            case ops.Slice():
                return x[:, op.start : op.stop]
            case ops.Overlay():
                chosen = np.array(self.inputs.indices(op.by, span), bool)
                return np.where(chosen[:, None], self.inputs.rows(op.name, span), x)
            case ops.OutputRows() if op.run:
                return np.concatenate([POOLINGS[op.pooling](run) for run in x.reshape(-1, op.run, op.x.width)])
            case ops.OutputRows():
                return POOLINGS[op.pooling](x[len(x) - span.outputs :])
            case ops.Rope():
                rotation = op.rotation.for_length(max(span.length, span.stop))
                return _rope(op, rotation.table(self.inputs.positions(rotation, span)), x)
            case ops.KVCache():
                return _append(op, span, *inputs)
            case ops.Attention():
                return _attention(op, span, *inputs)
            case ops.ShortConv():
                return _short_conv(op, span.state, x)
            case ops.DeltaNet() | ops.StateSpace():
                return _recurrence(op, span.state, *inputs)
        raise NotImplementedError(type(op))

    def _experts(self, op: ops.ExpertMatmul, x: Array, route: Array) -> Array:
        used, m, k = op.route.used, op.experts[0].rows, op.experts[0].columns
        chosen, out = route[:, :used].astype(int), np.empty((len(x), used, m))
        slots = np.broadcast_to(x.reshape(len(x), op.x.width // k, k), (len(x), used, k))
        for expert in np.unique(chosen):
            out[chosen == expert] = slots[chosen == expert] @ self._matrices[op.experts[expert]].T
        out *= 1 if op.scales is None else op.scales[chosen, None]
        return (out + (0 if op.biases is None else op.biases[chosen])).reshape(len(x), op.width)


def _route(op: ops.Route, logits: Array) -> Array:
    shares = (
        np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True)) if op.gating == "softmax" else sigmoid(logits)
    )
    scores = (shares + (0 if op.bias is None else op.bias)).reshape(len(logits), op.groups, op.experts // op.groups)
    leaders = np.sort(scores)[..., -1 if op.gating == "softmax" else -2 :].sum(axis=2)
    np.put_along_axis(scores, np.argsort(-leaders, kind="stable")[:, op.groups_used :, None], -np.inf, axis=1)
    chosen = np.sort(np.argsort(-scores.reshape(logits.shape), kind="stable")[:, : op.used])
    shares = np.take_along_axis(shares, chosen, axis=1)
    total = np.maximum(shares.sum(axis=1, keepdims=True), LEAST_SHARES) if op.normalised else 1
    return np.hstack([chosen, shares / total])


def _rope(op: ops.Rope, table: Array, x: Array) -> Array:
    pairs = np.arange(len(op.rotation.frequencies))
    left, right = (pairs, pairs + len(pairs)) if op.rotation.neox else (2 * pairs, 2 * pairs + 1)
    cos, sin = table.transpose(1, 0, 2)[:, :, None]
    heads = x.reshape(len(x), -1, op.head_size)
    turned = heads.copy()
    turned[..., left] = heads[..., left] * cos - heads[..., right] * sin
    turned[..., right] = heads[..., left] * sin + heads[..., right] * cos
    return turned.reshape(x.shape)


def _append(op: ops.KVCache, span: Span, keys: Array, values: Array) -> Array:
    sides = (x.reshape(len(x), op.heads, -1).clip(-F16_MAX, F16_MAX) for x in (keys, values))
    keys, values = (x.astype(np.float16).astype(np.float64) for x in sides)
    for side in (keys, values) if op.type == "q8_0" else ():
        for block in np.split(side, range(32, side.shape[-1], 32), axis=-1):
            mixed = side is keys and block.shape[-1] == 32
            block[:] = _as_q8_0(block @ HADAMARD / 4) @ HADAMARD / 8 if mixed else _as_q8_0(block)
    new = np.concatenate([keys, values], axis=-1)
    span.state.caches[op] = np.concatenate([span.state.caches.get(op, new)[: span.start], new])
    return span.state.caches[op]


def _as_q8_0(block: Array) -> Array:
    scale = np.abs(block).max(axis=-1, keepdims=True) / 127
    return np.rint(block / np.where(scale > 0, scale, 1)) * scale.astype(np.float16)


def _attention(op: ops.Attention, span: Span, queries: Array, cache: Array, *latent_queries: Array) -> Array:
    held = cache.repeat(op.group, axis=1).transpose(1, 0, 2)  # (heads, positions, a key and then a value)
    heads = np.dstack([x.reshape(len(x), op.heads, -1) for x in (queries, *latent_queries)]).transpose(1, 0, 2)
    keys, values = held[..., : heads.shape[-1]], held[..., op.cache.head_size :]
    scores = heads @ keys.transpose(0, 2, 1) * op.scale
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
    age = np.arange(span.start, span.stop)[:, None] - np.arange(len(cache))
    causal = op.causal and (span.causal or op.always_causal)
    scores = np.where(((age >= 0) | (not causal)) & (abs(age) < (op.window or np.inf)), scores, -np.inf)
    sinks = -np.inf if op.sinks is None else op.sinks[:, None, None]
    peaks = np.maximum(scores.max(axis=2, keepdims=True), sinks)
    shares = np.exp(scores - peaks)
    shares /= shares.sum(axis=2, keepdims=True) + np.exp(sinks - peaks)
    return (shares @ values).transpose(1, 0, 2).reshape(len(queries), op.width)


def _short_conv(op: ops.ShortConv, state: ReferenceState, x: Array) -> Array:
    history = np.concatenate([state.memories.get(op, np.zeros((len(op.taps) - 1, op.width))), x])
    state.memories[op] = history[len(x) :]
    blended = np.sum([tap * history[i : i + len(x)] for i, tap in enumerate(op.taps)], axis=0)
    return ACTIVATIONS[op.activation](blended + (0 if op.bias is None else op.bias))


def _recurrence(op: ops.DeltaNet | ops.StateSpace, state: ReferenceState, *inputs: Array) -> Array:
    heads, key_size, value_size = op.memory_shape
    key_head = np.arange(heads) // op.key_run % op.key_heads
    memory = state.memories.get(op, np.zeros(op.memory_shape))
    out = []
    for query, key, value, decay, *strength in zip(*inputs, strict=True):
        query, key = (x.reshape(-1, key_size, 1)[key_head] for x in (query, key))
        value, step = value.reshape(heads, value_size), np.logaddexp(0, decay)
        memory = memory * np.exp(op.decay_rate * step)[:, None, None]
        if isinstance(op, ops.DeltaNet):
            written, skipped = sigmoid(*strength)[:, None] * (value - (memory * key).sum(axis=1)), 0
        else:
            written, skipped = step[:, None] * value, op.skip[:, None] * value
        memory = memory + key * written[:, None, :]
        out.append(((memory * query).sum(axis=1) + skipped).ravel())
    state.memories[op] = memory
    return np.array(out)


class ReferenceBackend(Backend):
    name = "reference"
    description = "NumPy, float64"

    def bind(self, program: Program, context: int) -> ReferenceEngine:
        return ReferenceEngine(program, context)
