"""The tiny programs that a kernel must get right before its first use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, get_args

import numpy as np

from minillm import program as ops
from minillm.backends.harness import Samples, given, uniform
from minillm.backends.vulkan.attention import AttentionShape
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.variants import MatVec, Variant
from minillm.picker.cost import Candidate
from minillm.program import Op
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats, Weights


class Probe(NamedTuple):
    output: Op
    steps: tuple[int, ...] = (Samples.TOKENS, 1, 2)
    attention: AttentionShape | None = None  # in place of the one that would be chosen


def has_probes(kernel: Kernel) -> bool:
    """One with none of its own is proved by the probes that run it: of a product, a table or attention."""
    stores_q8_0 = kernel.shader == "heads" and kernel.constants[1]  # which only attention can read
    return kernel.shader in _PROBES and not stores_q8_0


def probes_of(kernel: Kernel) -> Iterator[Probe]:
    """They are made from the kernel's constants, so that they run that very kernel."""
    return _PROBES[kernel.shader](Samples(), *kernel.constants)


def _pointwise(samples: Samples, *_: int) -> Iterator[Probe]:
    x, y = samples.rows(), samples.rows()
    yield Probe(ops.Softcap(ops.Clamp(ops.Add(ops.Affine(x, 0.7, samples.floats(x.width)), y), -2, 1), 1.5))
    for activation in get_args(ops.Activation):
        yield Probe(ops.Gate(x, ops.Activate(y, activation), activation), (3,))
    position, segment = (Weights.from_floats(samples.floats(rows, x.width)) for rows in (2 * samples.TOKENS, 2))
    placed = ops.Add(x, ops.Add(ops.Embed(position, "position"), ops.Embed(segment, "segment")))
    yield Probe(ops.OutputRows(placed, "mean"))
    yield Probe(ops.OutputRows(placed, "first"))


def _overlay(samples: Samples, *_: int) -> Iterator[Probe]:
    yield Probe(ops.Overlay(samples.rows(), "rows", by="token"))


def _heads(samples: Samples, threads: int, *_: int) -> Iterator[Probe]:
    size = 2 * threads - 2
    x, gain = ops.Affine(samples.rows(2 * size), 0.7, 1 + samples.floats(2 * size)), samples.floats(size)
    yield Probe(ops.Add(ops.Norm(x, gain, 1e-6, centred=True), samples.rows(2 * size)))
    yield Probe(ops.Norm(x, samples.floats(2 * size), 1e-6, groups=2), (3,))
    for neox in (False, True):
        yield Probe(ops.Rope(ops.Norm(x, gain, 1e-6), size, ops.Rotation(tuple(0.9 ** np.arange(size // 3)), neox)))


def _attention(samples: Samples, *constants: int) -> Iterator[Probe]:
    """A past of more than one round of the threads, in parts and whole."""
    shape = AttentionShape._make((*constants, 1))
    size, heads, tokens, rounded = shape.key_size, 2 * shape.heads, shape.threads + 23, bool(shape.q8_0)
    sides = (size, rounded), (shape.size, False)
    keys, values = (samples.exact_heads(2 - shape.latent, width, tokens, mixed) for width, mixed in sides)
    cache = ops.KVCache(keys, values, size, "q8_0" if rounded else "f16", bool(shape.latent))
    queries, sinks = samples.rows(heads * size), np.linspace(5, -20, heads, dtype=np.float32)
    attention: Callable[..., Op] = partial(ops.Attention, queries, cache, shape.size**-0.5)
    if shape.latent:
        latent_queries = samples.rows(heads * shape.size)
        attention = partial(ops.LatentAttention, queries, cache, shape.size**-0.5, latent_queries=latent_queries)
    yield Probe(attention(sinks=sinks), (tokens - 1, 1), shape._replace(parts=2))
    yield Probe(attention(window=9, softcap=0 if shape.latent else 0.5, causal=False), (21,), shape)


def _short_conv(samples: Samples, *_: int) -> Iterator[Probe]:
    x = samples.rows()
    yield Probe(ops.ShortConv(x, samples.floats(4, x.width), "silu", samples.floats(x.width)))


def _delta_net(samples: Samples, threads: int, key_size: int, *_: int) -> Iterator[Probe]:
    queries, keys = (given(samples.floats(samples.TOKENS, 2 * key_size) * key_size**-0.5) for _ in range(2))
    values, decay, strength = (samples.rows(4 * width) for width in (threads + 3, 1, 1))
    yield Probe(ops.DeltaNet(queries, keys, values, decay, -abs(samples.floats(4)), 2, 1, strength))


def _state_space(samples: Samples, threads: int, key_size: int, *_: int) -> Iterator[Probe]:
    queries, keys, values, decay = map(samples.rows, (2 * key_size, 2 * key_size, 4 * (threads + 3), 4))
    yield Probe(ops.StateSpace(queries, keys, values, decay, -abs(samples.floats(4)), 2, 2, samples.floats(4)))


def _route(samples: Samples, *_: int) -> Iterator[Probe]:
    """With more experts than threads. Numbers would drown an error in the shares, so they are checked apart."""
    logits, used = samples.rows(300), 6
    biased = ops.Route(logits, used, "sigmoid", samples.floats(logits.width), groups=10, groups_used=3)
    for route in (ops.Route(logits, used, normalised=False), biased):
        yield Probe(ops.Slice(route, 0, used), (5,))
        yield Probe(ops.Combine(samples.rows(used * 9), route), (5,))


_PROBES: dict[str, Callable[..., Iterator[Probe]]] = {
    "attention": _attention,
    "delta_net": _delta_net,
    "heads": _heads,
    "overlay": _overlay,
    "pointwise": _pointwise,
    "route": _route,
    "short_conv": _short_conv,
    "state_space": _state_space,
}


def table_probe(type_name: str) -> Probe:
    return Probe(ops.Embed(random_weights(type_name, 9, 512, np.random.default_rng(0))), (9,))


def product_probe(candidate: Candidate, variant: Variant, routed: bool) -> Probe:
    """Several tiles each way, with ragged edges, and a k that takes the kernel round its loop more than once."""
    tokens, unit = 2 * candidate.nr + 1, max(TYPES[candidate.type].block_size, candidate.k_multiple)
    k = (8 * variant.threads + 300 if isinstance(variant, MatVec) else 300) // unit * unit + unit
    return Probe(_experts(candidate, tokens, k) if routed else _product(candidate, variant, tokens, k), (tokens,))


def _product(candidate: Candidate, variant: Variant, tokens: int, k: int) -> Op:
    """A mat-vec is compiled with and without its norm, so both are run."""
    rng = np.random.default_rng(0)
    x = ops.Embed(random_weights("F32", tokens, k, rng))
    inputs: list[Op] = [ops.Affine(x, k**0.5)]
    if isinstance(variant, MatVec):
        inputs.append(ops.Norm(x, rng.uniform(0.5, 1.5, k).astype(np.float32), 1e-6))
    first, *rest = (ops.Matmul(x, random_weights(candidate.type, 2 * candidate.mr + 3, k, rng)) for x in inputs)
    return ops.Add(first, *rest) if rest else first


def _experts(candidate: Candidate, tokens: int, k: int, experts: int = 3, used: int = 2) -> Op:
    """A gated pair after a norm, and a product of slots. A mat-vec has kernels of its own for rows of broken octets."""
    samples = Samples()
    route, m = ops.Route(given(samples.floats(tokens, experts)), used), candidate.mr + 3

    def product(x: Op, k: int, *affine: Floats) -> Op:
        stack = tuple(random_weights(candidate.type, m, k, samples.rng) for _ in range(experts))
        return ops.ExpertMatmul(x, route, stack, *affine)

    def both(k: int) -> Op:
        x = ops.Norm(given(samples.floats(tokens, k)), 1 + uniform(samples.rng, k, limit=0.5), 1e-6)
        up = product(x, k, 1 + uniform(samples.rng, experts, limit=0.5), samples.floats(experts, m))
        return ops.Add(ops.Gate(product(x, k), up, "sigmoid"), product(given(samples.floats(tokens, used * k)), k))

    return ops.Add(both(k), both(k - 3)) if TYPES[candidate.type].block_size == 1 else both(k)
