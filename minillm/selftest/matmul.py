"""Every matmul variant against a float64 sample."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from minillm.backends.base import KernelBackend
from minillm.backends.harness import given, milliseconds, spans, uniform
from minillm.backends.reference import Array
from minillm.picker.cost import Candidate
from minillm.program import Matmul, Program
from minillm.quant.formats import FAST_TYPES
from minillm.quant.random import random_weights
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats, Weights
from minillm.selftest.check import ULP, Check, Result, compare
from minillm.selftest.dequant import label

# (m, n, k), in the log's order
LOG_SHAPES = (
    *((8, 8, 8), (100, 46, 576), (623, 111, 128), (100, 46, 558), (512, 1, 256), (128, 110, 622), (511, 511, 127)),
    *((511, 511, 7), (511, 511, 17), (49, 49, 128), (128, 49, 49), (4096, 49, 4096), (11008, 49, 4096)),
    *((4096, 49, 11008), (32000, 49, 4096), (512, 512, 128), (128, 512, 512), (4096, 512, 4096), (11008, 512, 4096)),
    *((4096, 512, 11008), (32000, 512, 4096)),
)
_LOG_BATCH = 2
_LARGE = 4096  # weight rows
_MODEL_SHAPES = ((517, 1, 11008), (261, 67, 4096))  # for every variant, with --full
_ROWS_A_PASS = 1024  # bounds the reference's float64 copy of the weights
# By Hoeffding's inequality, terms of random sign sum to over this many times their 2-norm with probability 2e-14.
_DEVIATIONS = 8
_F16_ROUNDED, _F16_TRUNCATED = 2.0**-11, 2.0**-10  # an activation's relative error; a dequantised weight's


class Sample(NamedTuple):
    weights: Weights
    x: Floats  # (n, k), within [-1, 1], of random sign
    expected: Array  # (n, m)
    row_norms: Array  # (m,)

    @classmethod
    def of(cls, weights: Weights, x: Floats, rounded_x: Floats) -> "Sample":
        products, norms = [], []
        for first in range(0, weights.rows, _ROWS_A_PASS):
            rows = weights.take(slice(first, first + _ROWS_A_PASS)).to_floats().astype(np.float64)
            products.append(rounded_x.astype(np.float64) @ rows.T)
            norms.append(np.linalg.norm(rows, axis=1))
        return cls(weights, x, np.hstack(products), np.hstack(norms))

    def tolerance(self, candidate: Candidate) -> Array:
        """No partial sum passes _DEVIATIONS row norms, and each of k additions errs by at most an ulp of that.

        Rounding the operands adds k errors of random sign, to which the same inequality applies.
        """
        operands = _F16_ROUNDED + _F16_TRUNCATED * (candidate.type != "F16") if "f16" in candidate.traits else 0
        return _DEVIATIONS * self.row_norms * (self.weights.columns * ULP + operands)


def log_checks(backend: KernelBackend, full: bool) -> Iterator[Check]:
    batches = lru_cache(maxsize=1)(_log_batch)  # six lines in a row share a shape

    def check(candidate: Candidate, shape: tuple[int, int, int], _: np.random.Generator) -> Result:
        return _check(backend, candidate, batches(*shape), timed=True)

    for m, n, k in (shape for shape in LOG_SHAPES if full or shape[0] < _LARGE):
        for split_k, tile in itertools.product((1, 4), "SML"):
            fitting = [variant for variant in backend.variants("F16") if tile in variant.traits and variant.fits(k)]
            if not fitting:  # past the device's limits, so inference cannot use it either
                continue
            # The tile at its plainest, but aligned where k allows.
            plain = min(fitting, key=lambda v: (len(set(v.traits) - {"aligned"}), -v.k_multiple, v.split_k != split_k))
            name = f"F16_F32_{'ALIGNED_' * ('aligned' in plain.traits)}{tile}"
            yield Check(
                f"{name} m={m} n={n} k={k} batch={_LOG_BATCH} split_k={split_k}",
                partial(check, replace(plain, split_k=split_k), (m, n, k)),
            )


def _log_batch(m: int, n: int, k: int) -> list[Sample]:
    rng = np.random.default_rng([m, n, k])
    products = []
    for _ in range(_LOG_BATCH):
        weights = Weights("", TYPES["F16"], k, uniform(rng, m, k).astype(np.float16).view(np.uint8))
        x = uniform(rng, n, k)
        products.append(Sample.of(weights, x, x))
    return products


def variant_checks(backend: KernelBackend, full: bool) -> Iterator[Check]:
    @lru_cache(maxsize=1 + len(_MODEL_SHAPES))  # a type's variants share them
    def sample(type_name: str, m: int, n: int, k: int) -> Sample:
        rng = np.random.default_rng([TYPES[type_name].id, m, n, k])
        weights = random_weights(type_name, m, k, rng)
        most = 40 if type_name.startswith(("IQ2", "IQ3")) else 126  # their kernels bound the sum of 16 sizes
        return Sample.of(weights, *_activations(n, k, backend.activation_block(type_name), most, rng))

    def check(variant: Candidate, shape: tuple[int, int, int], _: np.random.Generator) -> Result:
        return _check(backend, variant, [sample(variant.type, *shape)], timed=False)

    for type_name in FAST_TYPES:
        variants = backend.variants(type_name)
        if all(variant.split_k == 1 for variant in variants):  # the backend splits by shape, whatever the variant
            variants = [*variants, replace(variants[0], split_k=4)]
        for variant in variants:
            # Whole tiles and a part of one each way, and an odd number of blocks of k. Cache blocks are crossed too.
            unit = math.lcm(TYPES[type_name].block_size, variant.k_multiple)
            k = unit * max(3, (2400 if variant.token_block else 260) // unit | 1)
            m, n = max(variant.mr, 64) + 5, max(variant.nr, variant.token_block) * (1 + variant.overlaps) + 1
            for shape in [(m, n, k), *(_MODEL_SHAPES if full else ())]:
                name = "MATMUL {} {} m={} n={} k={}".format(label(type_name), variant.name, *shape)
                yield Check(f"{name} split_k={variant.split_k}", partial(check, variant, shape))


def _activations(n: int, k: int, block: int, most: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Values, and what rounding to int8 blocks must make of them, so that its loss need not be allowed for."""
    if not block:
        x = uniform(rng, n, k)
        return x, x
    codes = rng.integers(-most, most + 1, (n * k // block, block))
    pairs = codes.reshape(-1, 2)
    pairs[abs(pairs.sum(axis=1)) > 126, 1] *= -1  # some kernels bound the sum of each pair too
    remainders = rng.uniform(-0.4, 0.4, codes.shape)
    peaks = np.arange(len(codes)), rng.integers(block, size=len(codes))
    codes[peaks[0], peaks[1] ^ 1] = 0
    codes[peaks], remainders[peaks] = rng.choice([-127, 127], len(codes)), 0
    # A block's step is a whole number of 4,096ths of its row's largest.
    multipliers = rng.integers(1024, 4097, (n, k // block))
    multipliers[np.arange(n), rng.integers(k // block, size=n)] = 4096
    steps = (multipliers * rng.uniform(0.5, 1, (n, 1))).reshape(-1, 1) / (4096 * 127)
    x, rounded = ((values * steps).astype(np.float32).reshape(n, k) for values in (codes + remainders, codes))
    return x, rounded


def _check(backend: KernelBackend, candidate: Candidate, batch: Sequence[Sample], timed: bool) -> Result:
    if backend.name == "cpu":
        backend.candidates(candidate.type)  # kernels that pass this enter the cache, and are not compiled again
    actual, partials, taken = [], [], 0.0
    for sample in batch:
        n, program = len(sample.x), Program(Matmul(given(sample.x), sample.weights))
        with closing(backend.bind_trial(program, n, candidate)) as engine:
            steps = [
                (engine.step([span]), engine.partials() if candidate.split_k > 1 else None)
                for span in spans(engine, candidate.trial_steps(n))
            ]
            actual.append(np.vstack([output for output, _ in steps]))
            partials.append([slices for _, slices in steps if slices is not None])
            taken += milliseconds(engine, n, "matmul") if timed else 0
    tolerance = np.stack([sample.tolerance(candidate) for sample in batch])[:, None]
    result = compare(np.stack(actual), np.stack([sample.expected for sample in batch]), tolerance)
    result.timing = f"matmul {taken:.3f}ms" * timed
    if result.failure and partials[result.failure.batch]:
        for index, part in enumerate(np.hstack(partials[result.failure.batch])):
            result.failure.add_window(f"Split-k partial {index}", part)
    return result
