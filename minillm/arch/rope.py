"""RoPE's frequencies under each kind of scaling."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from minillm.arch.parameters import Parameters
from minillm.arch.spec import RopeSpec
from minillm.errors import ModelError
from minillm.program import Rotation
from minillm.quant.maths import log, powers

_MAX_FREQUENCY = 1e6  # radians a position; real models stay near or below 1
DIVISOR_NAMES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def rotation(rope: RopeSpec, model: Parameters, of_queries: bool) -> Rotation:
    held = (model.optional(name, rope.size // 2) if rope.divisors else None for name in DIVISOR_NAMES)
    fixed, long, short = (None if each is None else tuple(each.tolist()) for each in held)
    growth = rope.query_growth * of_queries
    near, far = (_rotation(rope, fixed or divisors, growth) for divisors in (short, long))
    return near if near == far else replace(near, long=far, short_length=rope.original_context)


@lru_cache(maxsize=16)  # most layers have the same
def _rotation(rope: RopeSpec, divisors: tuple[float, ...] | None, growth: float) -> Rotation:
    pairs = np.arange(rope.size // 2)
    stretched = np.ones(len(pairs))  # how far each pair takes part in the stretch
    if rope.yarn_turns:
        fast, slow = (_pair_that_turns(rope, turns) for turns in rope.yarn_turns)
        fast, slow = (math.floor(fast), math.ceil(slow)) if rope.whole_pairs else (fast, slow)
        first, last = max(fast, 0), min(slow, rope.size - 1)
        stretched = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
    with np.errstate(all="ignore"):
        frequencies = powers(rope.base, -2 * pairs / rope.size) * (stretched / rope.stretch + 1 - stretched)
        frequencies /= divisors or 1
    if not (np.abs(frequencies) < _MAX_FREQUENCY).all():
        raise ModelError("the model's RoPE factors are zero or not numbers; the file is damaged")
    axes = _interleaved(len(pairs), *rope.planar_pairs) if rope.planar_pairs else ()
    return Rotation(tuple(frequencies.tolist()), rope.neox, rope.magnitude, growth, rope.original_context, axes=axes)


def _interleaved(pairs: int, rows: int, columns: int) -> tuple[str, ...]:
    """M-RoPE: the axes take turns, until a picture's have had their shares. For text it is plain RoPE."""
    shares = (0, rows, columns)
    return tuple(("position", "row", "column")[pair % 3 * (pair // 3 < shares[pair % 3])] for pair in range(pairs))


def planar_rotation(size: int, base: float, axes: tuple[str, str]) -> Rotation:
    """An image encoder's: each axis has half of a head's pairs, with the same frequencies."""
    frequencies = _rotation(RopeSpec(size // 2, base, neox=True), None, 0).frequencies
    return Rotation(2 * frequencies, neox=True, axes=tuple(axis for axis in axes for _ in frequencies))


def _pair_that_turns(rope: RopeSpec, turns: float) -> float:
    """The index of the pair that makes this many full turns over the original context."""
    return rope.size / 2 * log(rope.original_context / (2 * math.pi * turns)) / log(rope.base)
