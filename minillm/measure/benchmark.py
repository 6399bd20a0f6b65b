"""Timing a bound model as llama-bench does, and setting the result beside the machine's limits."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minillm.backends.base import Backend, Engine, KernelBackend, Limits, Span
from minillm.picker.cost import Shape
from minillm.picker.profile import load_cost_model
from minillm.program import Attention, ExpertMatmul, Op, Program
from minillm.progress import track
from minillm.quant.packed import packed_type
from minillm.rounding import ceil_div


class Test(NamedTuple):
    """`n_prompt` tokens at once or `n_gen` one by one, after `n_depth` that are not timed."""

    n_prompt: int
    n_gen: int
    n_depth: int

    @property
    def tokens(self) -> int:
        return self.n_prompt + self.n_gen

    def __str__(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


class Trial:
    """A test on random tokens, warmed up and ready to be repeated. Nothing is tokenized or sampled."""

    def __init__(self, engine: Engine, test: Test) -> None:
        self._engine, self._test, self._state = engine, test, engine.new_state()
        self._tokens = np.random.default_rng(0).integers(0, engine.program.vocabulary, sum(test)).tolist()
        self._state.pinned = [test.n_depth]
        for span in self._spans(0, test.n_depth, engine.batch):
            engine.step([span])
        self._snapshot = self._state.snapshot()
        self._timed = self._spans(test.n_depth, sum(test), engine.batch if test.n_prompt else 1)
        engine.step(self._timed[:1])

    def _spans(self, start: int, stop: int, size: int) -> list[Span]:
        pieces = [(at, self._tokens[at : min(at + size, stop)]) for at in range(start, stop, size)]
        return [Span(self._state, at, tokens, int(size == 1 or at + size >= stop)) for at, tokens in pieces]

    def _repeat(self, run: Callable[[list[Span]], object]) -> float:
        self._state.restore(self._snapshot)
        start = time.perf_counter()
        for span in self._timed:
            run([span])
        return time.perf_counter() - start

    def seconds(self) -> float:
        return self._repeat(self._engine.step)

    def profile(self) -> list[dict[str, Any]]:
        """Where a token's time goes, largest first."""
        seconds: Counter[str] = Counter()
        self._repeat(lambda spans: seconds.update(self._engine.profile(spans)))
        test, total = self._test, sum(seconds.values())
        return [
            {"test": str(test), "work": work, "us_a_token": 1e6 * taken / test.tokens, "share": taken / total}
            for work, taken in seconds.most_common()
        ]


def time_test(backend: Backend, engine: Engine, test: Test, repetitions: int) -> tuple[list[float], Limits | None]:
    """Each run's seconds, and the limits: the better of just before and just after, since a shared machine drifts."""
    trial = Trial(engine, test)
    before = backend.measure_limits()
    seconds = [trial.seconds() for _ in track(range(repetitions), str(test))]
    after = backend.measure_limits()
    return seconds, Limits(*map(max, before, after)) if before and after else None


def limit(program: Program, test: Test, limits: Limits) -> float:
    """Tokens a second if reading (for generation) or the layers' multiply-adds (for a prompt) were all there was."""
    if test.n_prompt:
        layers = [weights for op, weights in program.active if op not in program.output_only]
        return limits.multiply_adds_per_second / sum(weights.rows * weights.columns for weights in layers)
    return limits.bytes_per_second / bytes_a_token(program, test)


def bytes_a_token(program: Program, test: Test) -> float:
    """What generating one token reads, on average: the active weights and the KV cache."""
    length = test.n_depth + test.n_gen / 2
    caches = sum(
        op.cache.position_bytes * min(length, op.window or length) for op in program.ops if isinstance(op, Attention)
    )
    return caches + sum(w.rows * packed_type(w.type.name).row_bytes(w.columns) for _, w in program.active)


def _tokens(program: Program, op: Op, count: int) -> int:
    """How many of a step's tokens a product meets. An expert meets its even share."""
    count = 1 if op in program.output_only else count
    return ceil_div(count * op.route.used, op.route.experts) if isinstance(op, ExpertMatmul) else count


def compare_kernels(backend: KernelBackend, program: Program, counts: list[int], rounds: int) -> list[dict[str, Any]]:
    """Each candidate's predicted and measured time, for each of the model's matmul shapes."""
    costs = load_cost_model(backend.family, backend.hardware)
    shapes = {
        Shape(w.type.name, w.rows, _tokens(program, op, n), w.columns) for op, w in program.active for n in counts
    }
    rows = []
    for shape in track(sorted(shapes), "Timing kernels"):
        candidates = [candidate for candidate in backend.candidates(shape.type) if candidate.fits(shape.k)]
        predicted = costs.predict(candidates, shape.m, shape.n, shape.k, backend.workers)
        measured = backend.time_matmul(shape, candidates, rounds)
        for index, candidate in enumerate(candidates):
            prediction = float(1e6 * predicted[index]) if np.isfinite(predicted[index]) else None
            times = {"predicted_us": prediction, "measured_us": 1e6 * measured[index]}
            rows.append(
                shape._asdict() | {"kernel": candidate.name, **times, "picked": index == int(predicted.argmin())}
            )
    return rows
