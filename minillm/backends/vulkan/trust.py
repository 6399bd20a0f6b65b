"""Checks each kernel against the reference before its first use on a driver, and remembers the verdict."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from minillm import program as ops
from minillm import storage
from minillm.backends.base import Engine
from minillm.backends.harness import Samples, beside_reference, given, uniform
from minillm.backends.vulkan.device import Device
from minillm.backends.vulkan.engine import VulkanTrial
from minillm.backends.vulkan.variants import MatVec, Variant
from minillm.picker.cost import Candidate
from minillm.program import Op, Program
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats

# Of the results' root mean square. Rounding both operands to f16 stays under 0.003; a lost term of k costs 0.03.
_TOLERANCE = 0.01


class Verdicts:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._path = storage.cache_folder() / "vulkan" / f"{device.identity}.json"
        self._known = self._read()

    def _read(self) -> dict[str, bool]:
        with suppress(OSError, ValueError, AttributeError):  # a damaged file costs only the checks
            return {key: value for key, value in json.loads(self._path.read_bytes()).items() if type(value) is bool}
        return {}

    def _verdict(self, key: str, check: Callable[[], bool]) -> bool:
        if key not in self._known:
            self._known = self._read() | self._known | {key: check()}
            with suppress(OSError), storage.atomic(self._path) as temporary:
                temporary.write_text(json.dumps(self._known, indent=0, sort_keys=True))
        return self._known[key]

    def known(self, candidate: Candidate, variant: Variant, routed: bool = False) -> bool | None:
        """The verdict, if there is one yet."""
        return self._known.get(_key(candidate, variant, routed))

    def product_is_right(self, candidate: Candidate, variant: Variant, routed: bool = False) -> bool:
        def check() -> bool:
            tokens = 2 * candidate.nr + 1
            program = (_expert_program if routed else _product_program)(candidate, variant, tokens)
            engine = VulkanTrial(self._device, program, tokens, lambda *_: (variant, candidate.split_k))
            return _agrees(engine, [tokens])

        return self._verdict(_key(candidate, variant, routed), check)

    def embedding_is_right(self, type_name: str) -> bool:
        rng = np.random.default_rng(0)
        return self._verdict(
            f"{type_name}/embed", lambda: self._runs(ops.Embed(random_weights(type_name, 9, 512, rng)), [9])
        )

    def other_kernels_are_right(self, cache_type: ops.CacheType) -> bool:
        return self._verdict(f"others/{cache_type}", lambda: self._runs(_other_operations(cache_type), [150, 1]))

    def routing_is_right(self) -> bool:
        return self._verdict("routing", lambda: all(self._runs(output, [5]) for output in _routing_operations(5)))

    def _runs(self, output: Op, steps: list[int]) -> bool:
        def no_products(*_: object) -> tuple[Variant, int]:
            raise AssertionError

        return _agrees(VulkanTrial(self._device, Program(output), sum(steps), no_products), steps)


def _key(candidate: Candidate, variant: Variant, routed: bool) -> str:
    return f"{candidate.key}{' routed' * routed} {variant.kernel(candidate.type).constants}"


def _several_steps(candidate: Candidate, variant: Variant) -> int:
    """A k that takes the kernel round its loop more than once."""
    unit = max(TYPES[candidate.type].block_size, candidate.k_multiple)
    return (8 * variant.threads + 300 if isinstance(variant, MatVec) else 300) // unit * unit + unit


def _product_program(candidate: Candidate, variant: Variant, tokens: int) -> Program:
    """Several tiles each way, with ragged edges. A mat-vec is compiled with and without its norm, so both are run."""
    rng, k = np.random.default_rng(0), _several_steps(candidate, variant)
    x = ops.Embed(random_weights("F32", tokens, k, rng))
    inputs: list[Op] = [ops.Affine(x, k**0.5)]
    if isinstance(variant, MatVec):
        inputs.append(ops.Norm(x, rng.uniform(0.5, 1.5, k).astype(np.float32), 1e-6))
    first, *rest = (ops.Matmul(x, random_weights(candidate.type, 2 * candidate.mr + 3, k, rng)) for x in inputs)
    return Program(ops.Add(first, *rest) if rest else first)


def _expert_program(candidate: Candidate, variant: Variant, tokens: int) -> Program:
    """A gated pair after a norm, and a product of slots. A mat-vec has kernels of its own for rows of broken octets."""
    samples, k, experts, used = Samples(), _several_steps(candidate, variant), 3, 2
    route, m = ops.Route(given(samples.floats(tokens, experts)), used), candidate.mr + 3

    def product(x: Op, k: int, *affine: Floats) -> Op:
        stack = tuple(random_weights(candidate.type, m, k, samples.rng) for _ in range(experts))
        return ops.ExpertMatmul(x, route, stack, *affine)

    def both(k: int) -> Op:
        x = ops.Norm(given(samples.floats(tokens, k)), 1 + uniform(samples.rng, k, limit=0.5), 1e-6)
        up = product(x, k, 1 + uniform(samples.rng, experts, limit=0.5), samples.floats(experts, m))
        return ops.Add(ops.Gate(product(x, k), up, "sigmoid"), product(given(samples.floats(tokens, used * k)), k))

    return Program(ops.Add(both(k), both(k - 3)) if TYPES[candidate.type].block_size == 1 else both(k))


def _routing_operations(tokens: int) -> Iterator[Op]:
    """With more experts than threads. Numbers would drown an error in the shares, so they are checked apart."""
    samples, experts, used = Samples(), 300, 6
    logits = given(samples.floats(tokens, experts))
    for route in (
        ops.Route(logits, used, normalised=False),
        ops.Route(logits, used, "sigmoid", samples.floats(experts)),
    ):
        yield ops.Slice(route, 0, used)
        yield ops.Combine(ops.Clamp(given(samples.floats(tokens, used * 9)), -1, 0.5), route)


def _other_operations(cache_type: ops.CacheType) -> Op:
    """Those that rely on subgroups."""
    rng = np.random.default_rng(0)
    queries, keys = (ops.Embed(random_weights("F32", 151, width, rng)) for width in (128, 64))
    values = Samples().exact_heads(1, 64, tokens=151)
    rotation = ops.Rotation(tuple(0.7 ** np.arange(32)), neox=True)
    queries_turned, keys_turned = (
        ops.Rope(ops.Norm(x, np.ones(64, np.float32), 1e-6), 64, rotation) for x in (queries, keys)
    )
    cache, sinks = ops.KVCache(keys_turned, values, 64, cache_type), np.array([3, -20], np.float32)
    attention = ops.Attention(queries_turned, cache, scale=0.125, sinks=sinks)
    return ops.Norm(attention, np.ones(128, np.float32), 1e-6)


def _agrees(engine: Engine, steps: list[int]) -> bool:
    actual, expected = beside_reference(engine, steps)
    return bool(np.all(np.abs(actual - expected) <= _TOLERANCE * np.sqrt(np.mean(expected**2))))  # NaN fails
