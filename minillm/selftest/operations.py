"""Every operation but the matmul and the experts', against the float64 reference backend.

Tolerances add up the worst error of each float32 step. For exp and division they take what Vulkan promises, which is
3 + 2|x| and 2.5 ulps. A CPU's exp is held to 2 ulps by a check of its own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from minillm import program as ops
from minillm.backends import top_k
from minillm.backends.base import KernelBackend
from minillm.backends.harness import Samples, evaluate, given, run_program, uniform
from minillm.backends.reference import Array, ReferenceEngine
from minillm.quant.weights import Weights
from minillm.selftest.check import ULP, Check, Result, compare

STEPS = (37, 1, 1, 6, 19)  # a prompt, single tokens, and more of each
TOKENS = sum(STEPS)
_WIDTH = 203  # fills no whole vector or workgroup
_SIGMOID_ERROR = 8 * ULP  # absolute: where exp's argument is large, the curve is flat
_SMALLEST_NORMAL = 2.0**-126


class Case(NamedTuple):
    output: ops.Op
    tolerance: Any  # absolute
    relative: float = 0.0
    steps: tuple[int, ...] = STEPS
    start: int = 0


def checks(backend: KernelBackend) -> Iterator[Check]:
    yield Check("EXP", partial(_exp if hasattr(backend, "exp") else _exp_through_sigmoid, backend))
    if hasattr(backend, "trial_finder"):
        yield Check("TOP_K", partial(_top_k, backend))
    for name, make in _cases(backend.attention_rounding).items():
        yield Check(name, partial(check_case, backend, make))


def _cases(rounding: float) -> dict[str, Callable[[Generator], Case]]:
    cases: dict[str, Callable[[Generator], Case]] = {
        "SOFTMAX": partial(_softmax, rounding),
        "SOFTCAP": _softcap,
        "ADD": _add,
        "CLAMP": lambda rng: Case(ops.Clamp(given(_wide(rng)), -3, 7), 0),
    }

    def add(name: str, make: Callable[..., Case], **settings: Any) -> None:
        cases[" ".join([name, *(f"{key}={value}" for key, value in settings.items())])] = partial(make, **settings)

    for activation in ("identity", "sigmoid", "silu", "gelu", "quick_gelu"):
        add("GATE", _gate, activation=activation)
    for activation in ("exact_gelu", "tanh", "relu2"):
        add("ACTIVATE", _activate, activation=activation)
    add("NORM", _layer_norm, size=_WIDTH, centred=True)
    for pooling in ("mean", "first", "last"):
        add("POOL", _pool, pooling=pooling)
    for pooling in ("mean", "joined"):
        add("MERGE", _merge, pooling=pooling, run=9)
    for type_name in ("F16", "BF16"):
        add("ROUNDED_MATMUL", _rounded_matmul, weights=type_name)
    add("OVERLAY", _overlay, width=_WIDTH)
    for size, heads in ((_WIDTH, 1), (4096, 1), (64, 9)):
        add("NORM", _norm, size=size, heads=heads)
    add("NORM", _norm, size=80, heads=6, groups=3)
    for style, turned in (("norm", 64), ("neox", 64), ("neox", 24)):
        add("ROPE", _rope, style=style, turned=turned, start=4000)
    attention = partial(_attention, rounding)
    add("ATTENTION", attention, tokens=600, heads=6, kv_heads=2, head_size=64)
    add("ATTENTION", attention, tokens=300, heads=2, kv_heads=2, head_size=128, window=70)
    add("ATTENTION", attention, tokens=140, heads=4, kv_heads=1, head_size=256, softcap=2)
    add("ATTENTION", attention, tokens=140, heads=8, kv_heads=1, head_size=20)
    add("ATTENTION", attention, tokens=300, heads=6, kv_heads=2, head_size=80, cache="q8_0")
    add("ATTENTION", attention, tokens=300, heads=4, kv_heads=2, head_size=64, sinks=True)
    add("ATTENTION", attention, tokens=600, heads=4, kv_heads=4, head_size=32, causal=False)
    add("ATTENTION", attention, tokens=600, heads=3, kv_heads=1, head_size=64, window=70, causal=False)
    add("LATENT_ATTENTION", _latent_attention, tokens=300, heads=20, key_size=64, value_size=512)
    add("LATENT_ATTENTION", _latent_attention, tokens=300, heads=3, key_size=40, value_size=84, cache="q8_0")
    add("SHORT_CONV", _short_conv, taps=3, activation="identity")
    add("SHORT_CONV", _short_conv, taps=4, activation="silu")
    add("SHORT_CONV", _short_conv, taps=4, activation="silu", bias=True)
    add("DELTA_NET", _delta_net, key_heads=2, value_heads=4, head_size=128)
    add("DELTA_NET", _delta_net, key_heads=1, value_heads=1, head_size=20)
    add("DELTA_NET", _delta_net, key_heads=2, value_heads=6, head_size=20, key_run=3)
    add("STATE_SPACE", _state_space, groups=1, heads=3, head_size=64, state_size=128)
    add("STATE_SPACE", _state_space, groups=2, heads=10, head_size=80, state_size=22)
    return cases


def check_case(backend: KernelBackend, make: Callable[[Generator], Case], rng: Generator) -> Result:
    output, tolerance, relative, steps, start = make(rng)
    program = ops.Program(output)
    expected = evaluate(ReferenceEngine(program, start + sum(steps)), steps, start)
    return compare(run_program(backend, program, steps, start), expected, tolerance + relative * np.abs(expected))


def _exp(backend: Any, rng: Generator) -> Result:
    """From results that underflow, through subnormal ones, to those that overflow."""
    x = np.vstack([rng.uniform(-110, 95, (512, 1024)), rng.uniform(-1, 1, (128, 1024))]).astype(np.float32)
    x[0, :8] = np.nan, np.inf, -np.inf, 0, 88.72283, 88.72284, 1e30, -1e30
    with np.errstate(over="ignore"):
        exact = np.exp(x.astype(np.float64))
    exact[exact > np.finfo(np.float32).max] = np.inf
    return _in_ulps(backend.exp(x.ravel()).reshape(x.shape), exact, 2)


def _top_k(backend: Any, rng: Generator) -> Result:
    def table(finder: top_k.Finder) -> Array:
        """A row for each trial: the ids, their logits or shares, and then zeros."""
        rows = [np.concatenate(finder(*trial)) for trial in trials]
        return np.array([np.pad(row, (0, 2 * max(count for _, count, _ in trials) - len(row))) for row in rows])

    trials = list(top_k.trials(rng))
    return compare(table(backend.trial_finder()), table(top_k.likeliest), 0)


def _exp_through_sigmoid(backend: KernelBackend, rng: Generator) -> Result:
    """A GPU's exp is its driver's, and is seen through 1 / (1 + exp(-x)), which adds a sum and a division."""
    x = uniform(rng, 256, 1024, limit=80)
    program = ops.Program(ops.Gate(given(x), given(np.ones_like(x)), "sigmoid"))
    exact = 1 / (1 + np.exp(-x.astype(np.float64)))
    # exp's ulp is up to twice the result's.
    result = _in_ulps(run_program(backend, program, [len(x)]), exact, 2 * (3 + 2 * np.abs(x) + 1) + 2.5)
    result.extras["through"] = "sigmoid"
    return result


def _in_ulps(actual: Any, exact: Array, allowed: Any) -> Result:
    finite = np.isfinite(exact)
    ulps = ULP * 2 ** np.floor(np.log2(np.maximum(np.where(finite, exact, 0), _SMALLEST_NORMAL)))
    result = compare(actual / ulps, exact / ulps, allowed)
    result.extras["unit"] = "ulp"
    return result


def _wide(rng: Generator) -> Any:
    """Mostly ordinary values, with zeros and the outliers that real models have."""
    x = uniform(rng, TOKENS, _WIDTH, limit=8)
    x[:, :6] = 0, 100, -100, 1e5, -1e5, 1e-20
    return x


def _gate(rng: Generator, activation: ops.Activation) -> Case:
    gate, x = _wide(rng), uniform(rng, TOKENS, _WIDTH)
    factor = 1 if activation == "sigmoid" else np.abs(gate)
    return Case(ops.Gate(given(gate), given(x), activation), _SIGMOID_ERROR * factor * np.abs(x))


def _activate(rng: Generator, activation: ops.Activation) -> Case:
    x = _wide(rng)
    if activation == "relu2":
        return Case(ops.Activate(given(x), activation), _SMALLEST_NORMAL, relative=ULP)
    return Case(ops.Activate(given(x), activation), _SIGMOID_ERROR * (2 if activation == "tanh" else np.abs(x)))


def _layer_norm(rng: Generator, size: int, centred: bool) -> Case:
    """The mean is of values below 6, and its error is divided by a deviation of over a half."""
    x = uniform(rng, TOKENS, size) + uniform(rng, TOKENS, 1, limit=5)
    return Case(ops.Norm(given(x), uniform(rng, size), 1e-12, centred), size / 2 * 12 * ULP, (size / 4 + 8) * ULP)


def _pool(rng: Generator, pooling: ops.Pooling, longest: int = 600) -> Case:
    """Each step is a pair of texts, whose rows are looked up by token, position and segment. They are below 3."""
    position, segment = (Weights.from_floats(uniform(rng, rows, _WIDTH)) for rows in (longest + TOKENS, 2))
    placed = ops.Add(ops.Embed(position, "position"), ops.Embed(segment, "segment"))
    x = ops.Add(given(uniform(rng, longest + TOKENS, _WIDTH)), placed)
    return Case(ops.OutputRows(x, pooling), 3 * (2 + longest / 2 * (pooling == "mean")) * ULP, steps=(longest, *STEPS))


def _merge(rng: Generator, pooling: ops.Pooling, run: int) -> Case:
    """Each step is a picture's patches, with values below 1."""
    output = ops.OutputRows(given(uniform(rng, TOKENS, _WIDTH)), pooling, run)
    return Case(output, run * ULP * (pooling == "mean"), steps=(70 * run, run, 3 * run))


def _rounded_matmul(rng: Generator, weights: str, k: int = 560) -> Case:
    """Rounding either side to 16 bits, as floats or as integers, errs by under 2**-11 of the rows' lengths."""
    x, w = uniform(rng, TOKENS, k), uniform(rng, 75, k)
    x[0], x[1, 1:], x[2, 300], x[3], w[0], w[1, 1:], w[2] = 0, 0, 3000, 1, 0, 0, 1  # and sums that are largest
    lengths = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    output = ops.RoundedMatmul(given(x), Weights.from_floats(w, weights))
    return Case(output, np.tile(2**-10 * lengths, (6, 1)), steps=(5 * TOKENS, *STEPS))


def _overlay(rng: Generator, width: int) -> Case:
    """Every third token has the id 0, and keeps its own row."""
    return Case(ops.Overlay(given(uniform(rng, 3, width)), "rows", by="token"), 0)


def _softcap(rng: Generator, cap: float = 3.0) -> Case:
    return Case(ops.Softcap(given(_wide(rng)), cap), 2 * cap * _SIGMOID_ERROR)


def _add(rng: Generator) -> Case:
    """With a slice, a scale and a bias. Three roundings, of values below 4."""
    x, y, bias = uniform(rng, TOKENS, _WIDTH + 9), uniform(rng, TOKENS, _WIDTH), uniform(rng, _WIDTH)
    return Case(ops.Add(ops.Affine(ops.Slice(given(x), 5, 5 + _WIDTH), 1.5, bias), given(y)), 3 * 4 * ULP)


def _norm(rng: Generator, size: int, heads: int, groups: int = 1) -> Case:
    """The root halves the error of the sum of squares, which rounds to nearest."""
    x = uniform(rng, TOKENS, size * heads)
    x[0], x[1, 0], x[2] = 0, 1e5, x[2] * 1e-3  # the last is small enough for epsilon to matter
    return Case(
        ops.Norm(given(x), uniform(rng, groups * size, limit=2), 1e-5, groups=groups), 0, relative=(size / 4 + 8) * ULP
    )


def _rope(rng: Generator, style: str, turned: int, start: int) -> Case:
    """Two products of rounded factors, and their sum. Angles made in float32 would fail this far out."""
    rotation = ops.Rotation(tuple(1e4 ** -(np.arange(0, turned, 2) / turned)), style == "neox", magnitude=1.25)
    return Case(ops.Rope(given(uniform(rng, TOKENS, 3 * 64)), 64, rotation), 6 * 1.25 * ULP, start=start)


def _softmax(rounding: float, rng: Generator, highest: int = 120) -> Case:
    """With one-hot keys and values, the queries are the scores and the output is their softmax."""
    scores = rng.uniform(highest - 40, highest, (TOKENS, TOKENS))  # exp overflows unless the maximum is taken off
    if rounding:  # queries become integers too, so give it those that it keeps
        scores = np.rint(scores * 127 / highest) * highest / 127
        scores[:, -1] = highest
    scores[::2] *= -1
    one_hot = given(np.eye(TOKENS))
    output = ops.Attention(given(scores), ops.KVCache(one_hot, one_hot, TOKENS), scale=1.0)
    return Case(output, _SMALLEST_NORMAL + rounding, relative=(2 * exp_ulps(highest) + TOKENS) * ULP)


def exp_ulps(largest: float) -> float:
    return 3 + 2 * largest


def _attention(
    rounding: float,
    rng: Generator,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    window: int = 0,
    softcap: int = 0,
    cache: ops.CacheType = "f16",
    sinks: bool = False,
    causal: bool = True,
) -> Case:
    scale = head_size**-0.5
    queries = uniform(rng, tokens, heads * head_size, limit=6)
    keys, values = (given(uniform(rng, tokens, kv_heads * head_size)) for _ in range(2))
    if cache == "q8_0":  # so that no rounding of the cache, which each backend does its own way, need be allowed for
        keys, values = (Samples(rng).exact_heads(kv_heads, head_size, tokens, mixed) for mixed in (True, False))
    sink_scores = np.linspace(-2, 8, heads, dtype=np.float32) if sinks else None
    kept = ops.KVCache(keys, values, head_size, cache)
    output = ops.Attention(given(queries), kept, scale, window, softcap, sink_scores, causal)
    # Each share errs by its score's error and exp's, and so does their sum. Keys and values are at most 1.
    largest = 8 * scale * np.linalg.norm(queries.reshape(tokens, heads, -1), axis=2).max()  # as for a matmul's sums
    share_error = (head_size / 2 * largest + exp_ulps(2 * largest)) * ULP + 2 * softcap * _SIGMOID_ERROR
    # What a token sees ahead ends with its step, so no step may be longer than any backend takes.
    steps = (tokens - TOKENS - 1, *STEPS, 1) if causal else (256, 200, 80, *STEPS)
    return Case(output, 2 * share_error + tokens * ULP, steps=steps)


def _latent_attention(
    rng: Generator, tokens: int, heads: int, key_size: int, value_size: int, cache: ops.CacheType = "f16"
) -> Case:
    """Every input is one that integers hold exactly. The keys are far larger than the values, as in real models."""
    exact, size, mixed = Samples(rng).exact_heads, key_size + value_size, cache == "q8_0"
    kept = ops.KVCache(
        ops.Affine(exact(1, key_size, tokens, mixed), 256), exact(1, value_size, tokens), key_size, cache, True
    )
    queries, scale = ops.Affine(exact(heads, key_size, tokens, mixed), 1 / 256), 4 * size**-0.5
    output = ops.LatentAttention(queries, kept, scale, latent_queries=exact(heads, value_size, tokens))
    largest = 8 * scale * size**0.5  # as for plain attention
    share_error = (size / 2 * largest + exp_ulps(2 * largest)) * ULP
    return Case(output, 2 * share_error + tokens * ULP, steps=(tokens - TOKENS - 1, *STEPS, 1))


def _short_conv(rng: Generator, taps: int, activation: ops.Activation, bias: bool = False) -> Case:
    """Each term of the sum is at most 1, and the activation's slope at most 1.1."""
    x, weights, terms = given(uniform(rng, TOKENS, _WIDTH)), uniform(rng, taps, _WIDTH), taps + bias
    output = ops.ShortConv(x, weights, activation, uniform(rng, _WIDTH) if bias else None)
    return Case(output, terms * (1.1 * terms * ULP + _SIGMOID_ERROR))


def _delta_net(rng: Generator, key_heads: int, value_heads: int, head_size: int, key_run: int = 1) -> Case:
    queries, keys = (
        given((x / np.linalg.norm(x, axis=2, keepdims=True)).reshape(TOKENS, -1))
        for x in uniform(rng, 2, TOKENS, key_heads, head_size)
    )
    values, decay, strength = (given(uniform(rng, TOKENS, value_heads * size)) for size in (head_size, 1, 1))
    rates = rng.uniform(-2, -1, value_heads).astype(np.float32)
    # Unit keys never stretch the memory, so both it and its error are geometric series in the slowest decay.
    series = 1 / (1 - np.exp(rates.max() * np.logaddexp(0, -1)))
    output = ops.DeltaNet(queries, keys, values, decay, rates, key_heads, key_run, strength)
    return Case(output, (head_size + 32) * ULP * series**2)


def _state_space(rng: Generator, groups: int, heads: int, head_size: int, state_size: int) -> Case:
    """As for the delta rule: queries and keys are at most of unit length, and a step is at most softplus(1)."""
    queries, keys = (given(x / state_size**0.5) for x in uniform(rng, 2, TOKENS, groups * state_size))
    values, decay = (given(uniform(rng, TOKENS, heads * size)) for size in (head_size, 1))
    rates = rng.uniform(-2, -1, heads).astype(np.float32)
    series = 1 / (1 - np.exp(rates.max() * np.logaddexp(0, -1)))
    output = ops.StateSpace(queries, keys, values, decay, rates, groups, heads // groups, uniform(rng, heads))
    return Case(output, np.logaddexp(0, 1) * (state_size + 32) * ULP * series**2)
