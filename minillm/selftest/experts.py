"""Routing and the experts' products, against the float64 reference backend."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from minillm import program as ops
from minillm.backends.base import KernelBackend
from minillm.backends.harness import Samples, given, run_program, uniform
from minillm.quant.random import random_weights
from minillm.selftest.check import ULP, Check, Result, compare
from minillm.selftest.dequant import label
from minillm.selftest.operations import STEPS, TOKENS, Case, check_case, exp_ulps

_ROUTERS: list[tuple[ops.Gating, int, int]] = [("softmax", 128, 8), ("softmax", 5, 5), ("sigmoid", 37, 4)]
_DEVIATIONS = 8  # as for a matmul
_F16_OPERANDS = 2.0**-11 + 2.0**-10  # a GPU may round both sides of a prompt's products


def checks(backend: KernelBackend) -> Iterator[Check]:
    for gating, experts, used in _ROUTERS:
        case = partial(_route, gating, experts, used)
        yield Check(f"ROUTE gating={gating} experts={experts} used={used}", partial(check_case, backend, case))
    for gating, _, used in _ROUTERS[::2]:
        case = partial(_grouped_route, gating, used)
        yield Check(f"ROUTE gating={gating} groups=8 used={used}", partial(check_case, backend, case))
    yield Check("ROUTE_NOT_FINITE", partial(_not_finite, backend))
    yield Check("ROUTE_NOT_FINITE groups=4", partial(_not_finite, backend, experts=12, groups=(4, 2)))
    for type_name, m, slots in (("Q4_K", 128, 1), ("Q8_0", 75, 3), ("F16", 33, 3)):
        case = partial(_experts, backend, type_name, m, slots)
        yield Check(f"EXPERTS {label(type_name)} m={m} inputs={slots}", partial(check_case, backend, case))
    yield Check("COMBINE", partial(check_case, backend, _combine))


def _logits(rng: Generator, experts: int, tokens: int = TOKENS) -> ops.Op:
    """Of at most 4, and either tied or too far apart for rounding to change the choice."""
    return given(rng.integers(-32, 33, (tokens, experts)) / 8)


def _route(gating: ops.Gating, experts: int, used: int, rng: Generator) -> Case:
    """A bias of 2 outweighs any share."""
    bias = 2 * rng.integers(-1, 2, experts).astype(np.float32) if gating == "sigmoid" else None
    return Case(ops.Route(_logits(rng, experts), used, gating, bias), 0, (2 * exp_ulps(8) + used + 8) * ULP)


def _grouped_route(gating: ops.Gating, used: int, rng: Generator, groups: int = 8, size: int = 5) -> Case:
    """Shares of seven logits, whose sums by twos are tied or over 0.001 apart."""
    logits = rng.choice([-3, -2, -1.25, -0.5, 0.25, 1.5, 3.5], (TOKENS, groups, size))
    output = ops.Route(given(logits.reshape(TOKENS, -1)), used, gating, groups=groups, groups_used=3)
    return Case(output, 0, (2 * exp_ulps(8) + used + 8) * ULP)


def _not_finite(
    backend: KernelBackend, rng: Generator, experts: int = 13, used: int = 4, groups: tuple[int, int] = (1, 1)
) -> Result:
    """Kernels index by the numbers, so they must be distinct and in range. NaN must reach the shares."""
    logits = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 3e38, 0], (TOKENS, experts))
    logits[0], logits[1], logits[2] = np.nan, np.inf, -np.inf
    route = ops.Route(given(logits), used, groups=groups[0], groups_used=groups[1])
    routes = run_program(backend, ops.Program(route), STEPS)
    sound = np.isin(routes[:, :used], range(experts)) & (np.diff(routes[:, :used], prepend=-1) > 0)
    sound[0] &= np.isnan(routes[0, used:])
    return compare(sound.astype(np.float32), np.ones(sound.shape), 0)


def _experts(backend: KernelBackend, type_name: str, m: int, slots: int, rng: Generator, k: int = 512) -> Case:
    """Over 128 tokens go to an expert in the prompt. Those with slots have scales and biases."""
    steps = (300, *STEPS)
    x = ops.Affine(Samples(rng).exact_inputs(slots * k, sum(steps)), 2.0**-8)  # within [-1, 1]
    experts = tuple(random_weights(type_name, m, k, rng) for _ in range(6))
    extras = (uniform(rng, 6), uniform(rng, 6, m)) if slots > 1 else (None, None)
    norm = max(np.linalg.norm(each.to_floats(), axis=1).max() for each in experts)
    rounds = any("f16" in variant.traits for variant in backend.variants(type_name))
    output = ops.ExpertMatmul(x, ops.Route(_logits(rng, 6, sum(steps)), 3), experts, *extras)
    return Case(output, _DEVIATIONS * norm * ((k + 2) * ULP + _F16_OPERANDS * rounds), steps=steps)


def _combine(rng: Generator, used: int = 4) -> Case:
    """The shares add up to 1, and the values are at most 1."""
    output = ops.Combine(given(uniform(rng, TOKENS, used * 203)), ops.Route(_logits(rng, 9), used))
    return Case(output, (2 * exp_ulps(8) + 3 * used + 8) * ULP)
