"""Checks each kernel against the reference before its first use on a driver, and remembers the verdict."""

import json
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from minillm import program as ops
from minillm import storage
from minillm.backends.base import Engine
from minillm.backends.harness import Samples, beside_reference
from minillm.backends.vulkan.device import Device
from minillm.backends.vulkan.engine import VulkanTrial
from minillm.backends.vulkan.variants import MatVec, Variant
from minillm.picker.cost import Candidate
from minillm.program import Op, Program
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES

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

    def known(self, candidate: Candidate, variant: Variant) -> bool | None:
        """The verdict, if there is one yet."""
        return self._known.get(_key(candidate, variant))

    def product_is_right(self, candidate: Candidate, variant: Variant) -> bool:
        def check() -> bool:
            tokens = 2 * candidate.nr + 1
            program = _product_program(candidate, variant, tokens)
            engine = VulkanTrial(self._device, program, tokens, lambda *_: (variant, candidate.split_k))
            return _agrees(engine, [tokens])

        return self._verdict(_key(candidate, variant), check)

    def embedding_is_right(self, type_name: str) -> bool:
        rng = np.random.default_rng(0)
        return self._verdict(
            f"{type_name}/embed", lambda: self._runs(ops.Embed(random_weights(type_name, 9, 512, rng)), [9])
        )

    def other_kernels_are_right(self, cache_type: ops.CacheType) -> bool:
        return self._verdict(f"others/{cache_type}", lambda: self._runs(_other_operations(cache_type), [150, 1]))

    def _runs(self, output: Op, steps: list[int]) -> bool:
        def no_products(*_: object) -> tuple[Variant, int]:
            raise AssertionError

        return _agrees(VulkanTrial(self._device, Program(output), sum(steps), no_products), steps)


def _key(candidate: Candidate, variant: Variant) -> str:
    return f"{candidate.key} {variant.kernel(candidate.type).constants}"


def _product_program(candidate: Candidate, variant: Variant, tokens: int) -> Program:
    """Several tiles each way, with ragged edges. A mat-vec is compiled with and without its norm, so both are run."""
    rng = np.random.default_rng(0)
    unit = max(TYPES[candidate.type].block_size, candidate.k_multiple)
    k = (8 * variant.threads + 300 if isinstance(variant, MatVec) else 300) // unit * unit + unit
    x = ops.Embed(random_weights("F32", tokens, k, rng))
    inputs: list[Op] = [ops.Affine(x, k**0.5)]
    if isinstance(variant, MatVec):
        inputs.append(ops.Norm(x, rng.uniform(0.5, 1.5, k).astype(np.float32), 1e-6))
    first, *rest = (ops.Matmul(x, random_weights(candidate.type, 2 * candidate.mr + 3, k, rng)) for x in inputs)
    return Program(ops.Add(first, *rest) if rest else first)


def _other_operations(cache_type: ops.CacheType) -> Op:
    """Those that rely on subgroups."""
    rng = np.random.default_rng(0)
    queries, keys = (ops.Embed(random_weights("F32", 151, width, rng)) for width in (128, 64))
    values = Samples().exact_heads(1, 64, tokens=151)
    rotation = ops.Rotation(tuple(0.7 ** np.arange(32)), neox=True)
    queries_turned, keys_turned = (
        ops.Rope(ops.Norm(x, np.ones(64, np.float32), 1e-6), 64, rotation) for x in (queries, keys)
    )
    attention = ops.Attention(queries_turned, ops.KVCache(keys_turned, values, 64, cache_type), scale=0.125)
    return ops.Norm(attention, np.ones(128, np.float32), 1e-6)


def _agrees(engine: Engine, steps: list[int]) -> bool:
    actual, expected = beside_reference(engine, steps)
    return bool(np.all(np.abs(actual - expected) <= _TOLERANCE * np.sqrt(np.mean(expected**2))))  # NaN fails
