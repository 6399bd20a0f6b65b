"""Feeds chosen numbers to the kernels that inference runs, by way of small programs.

`selftest` uses it, and so does each backend's check of a kernel before its first use.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from minillm.backends.base import Engine, KernelBackend
from minillm.backends.reference import HADAMARD, Array, ReferenceEngine
from minillm.backends.spans import Span
from minillm.program import Embed, Op, Program
from minillm.quant.weights import Floats, Weights
from minillm.rounding import ceil_div


def given(values: NDArray[np.floating]) -> Op:
    """An operation whose result for token i is row i."""
    return Embed(Weights.from_floats(values))


class Samples:
    """Seeded inputs for a probe: the tiny program that a kernel must get right before its first use."""

    TOKENS = 19

    def __init__(self, rng: "np.random.Generator | None" = None) -> None:
        self.rng = rng or np.random.default_rng(0)

    def floats(self, *shape: int) -> Floats:
        return self.rng.standard_normal(shape, np.float32)

    def rows(self, width: int = 140) -> Op:
        return given(self.floats(self.TOKENS, width))

    def exact_inputs(self, width: int, tokens: int = TOKENS) -> Op:
        """Activations that the CPU's int8 holds exactly, in any run of whole blocks of 256."""
        blocks = ceil_div(width, 256)
        codes = self.rng.integers(-127, 128, (tokens, blocks, 256))
        codes[..., 1::2] = -abs(codes[..., 1::2]) * np.sign(codes[..., ::2])  # a pair's sum is no larger than its parts
        codes //= 4  # nor do their sizes add up to much
        codes[..., ::32], codes[..., 1::32] = 127, 0
        scales = 2.0 ** self.rng.integers(0, 3, (tokens, blocks, 1)) * self.rng.uniform(0.1, 0.4, (tokens, 1, 1))
        return given(np.multiply(codes, scales).reshape(tokens, -1)[:, :width])

    def exact_heads(self, heads: int, size: int, tokens: int = TOKENS, q8_0_keys: bool = False) -> Op:
        """Of about [-1, 1], and held exactly by a cache."""
        codes = self.rng.integers(-127, 128, (tokens, heads, size))
        codes[..., ::32] = self.rng.choice([-127, 127], codes[..., ::32].shape)
        values = codes / 128
        for first in range(0, size - 31, 32) if q8_0_keys else ():
            values[..., first : first + 32] @= HADAMARD / 8
        return given(values.reshape(tokens, -1))


def uniform(rng: "np.random.Generator", *shape: int, limit: float = 1.0) -> Floats:
    return (2 * rng.random(shape, np.float32) - 1) * np.float32(limit)


def spans(engine: Engine, steps: Sequence[int], start: int = 0) -> Iterator[Span]:
    """One sequence that cycles through the token ids, in steps of these sizes or the most that the engine takes.

    For a program that pools, each step is a pair of texts instead, whose first fifth is not pooled;
    or if it pools runs, a whole number of those.
    """
    state, program = engine.new_state(), engine.program
    # A stream for each input, so that a token's rows do not depend on the steps.
    rngs = {name: np.random.default_rng(seed) for seed, name in enumerate(program.rows)}
    for first, stop in pairwise(accumulate(steps, initial=0)):
        for at in range(first, stop, engine.batch):
            tokens = [index % program.vocabulary for index in range(at, min(at + engine.batch, stop))]
            count = len(tokens)
            if program.pooled:
                segments = (np.arange(count) >= count // 3) % program.indices.get("segment", 1)
                yield Span(state, 0, tokens, count if program.run else count - count // 5, {"segment": segments})
            else:
                rows = {name: uniform(rngs[name], count, width) for name, width in program.rows.items()}
                yield Span(state, start + at, tokens, count, rows, length=start + sum(steps))


def run(engine: Engine, steps: Sequence[int], start: int = 0) -> Floats:
    return np.concatenate([engine.step([span]) for span in spans(engine, steps, start)])


def beside_reference(engine: Engine, steps: Sequence[int]) -> tuple[Floats, Floats]:
    """The engine's results, and what they should be."""
    return run(engine, steps), run(ReferenceEngine(engine.program, engine.context), steps)


def run_program(backend: KernelBackend, program: Program, steps: Sequence[int], start: int = 0) -> Floats:
    with closing(backend.bind_trial(program, start + sum(steps))) as engine:
        return run(engine, steps, start)


def evaluate(engine: ReferenceEngine, steps: int | Sequence[int], start: int = 0) -> Array:
    every = spans(engine, [steps] if isinstance(steps, int) else steps, start)
    return np.concatenate([engine.evaluate(span)[engine.program.output] for span in every])


def milliseconds(engine: Engine, count: int, work: str) -> float:
    """The time of one kind of work, without that of feeding it and fetching its results."""
    profiles = (engine.profile([span]) for span in spans(engine, [count]))
    return 1e3 * sum(seconds for profile in profiles for kind, seconds in profile.items() if work in kind.lower())
