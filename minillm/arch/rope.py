"""RoPE's frequencies under each kind of scaling."""

import math

import numpy as np

from minillm.arch.spec import RopeSpec
from minillm.errors import ModelError
from minillm.program import Rotation
from minillm.quant.maths import log, powers
from minillm.quant.weights import Floats

_MAX_FREQUENCY = 1e6  # radians a position; real models stay near or below 1
DIVISOR_NAMES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


def rotation(rope: RopeSpec, context: int, fixed: Floats | None, long: Floats | None, short: Floats | None) -> Rotation:
    """The context decides between long and short divisors once, since cached keys cannot be turned again.

    Both are checked, so that whether a file runs does not depend on the context.
    """
    near, far = (_rotation(rope, divisors if fixed is None else fixed) for divisors in (short, long))
    return far if context > rope.original_context else near


def _rotation(rope: RopeSpec, divisors: Floats | None) -> Rotation:
    pairs = np.arange(rope.size // 2)
    stretched = np.ones(len(pairs))  # how far each pair takes part in the stretch
    if rope.yarn_turns:
        fast, slow = (_pair_that_turns(rope, turns) for turns in rope.yarn_turns)
        fast, slow = (math.floor(fast), math.ceil(slow)) if rope.whole_pairs else (fast, slow)
        first, last = max(fast, 0), min(slow, rope.size - 1)
        stretched = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
    with np.errstate(all="ignore"):
        frequencies = powers(rope.base, -2 * pairs / rope.size) * (stretched / rope.stretch + 1 - stretched)
        frequencies /= 1 if divisors is None else divisors
    if not (np.abs(frequencies) < _MAX_FREQUENCY).all():
        raise ModelError("the model's RoPE factors are zero or not numbers; the file is damaged")
    return Rotation(tuple(frequencies.tolist()), rope.neox, rope.magnitude)


def _pair_that_turns(rope: RopeSpec, turns: float) -> float:
    """The index of the pair that makes this many full turns over the original context."""
    return rope.size / 2 * log(rope.original_context / (2 * math.pi * turns)) / log(rope.base)
