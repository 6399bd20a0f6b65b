"""Timing a bound model as llama-bench does, and setting the result beside the machine's limits."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from minillm.backends.base import Backend, Engine, KernelBackend, Limits
from minillm.backends.spans import Span
from minillm.picker.cost import Shape
from minillm.picker.profile import load_cost_model
from minillm.program import Attention, ExpertMatmul, Op, Program
from minillm.progress import track, waiting
from minillm.quant.packed import packed_type
from minillm.rounding import ceil_div

if TYPE_CHECKING:
    from minillm.backends.cpu.backend import CpuBackend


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
        self.engine, self.test, self._state = engine, test, engine.new_state()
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

    def seconds(self) -> float:
        self._state.restore(self._snapshot)
        start = time.perf_counter()
        for span in self._timed:
            self.engine.step([span])
        return time.perf_counter() - start

    def steps(self) -> Iterator[float]:
        """Each step's seconds. What the caller does between them is not timed."""
        self._state.restore(self._snapshot)
        for span in self._timed:
            start = time.perf_counter()
            self.engine.step([span])
            yield time.perf_counter() - start

    def profile(self) -> list[dict[str, Any]]:
        """Where a token's time goes, largest first."""
        seconds: Counter[str] = Counter()
        self._state.restore(self._snapshot)
        for span in self._timed:
            seconds.update(self.engine.profile([span]))
        test, total = self.test, sum(seconds.values())
        return [
            {"test": str(test), "work": work, "us_a_token": 1e6 * taken / test.tokens, "share": taken / total}
            for work, taken in seconds.most_common()
        ]


class Bandwidth(NamedTuple):
    """Medians, in bytes a second, from tokens and plain reads that alternate."""

    token: float
    read: float
    share: float  # of each token's rate in that of the read beside it
    fastest_read: float


def measure_bandwidth(backend: "CpuBackend", trial: Trial) -> Bandwidth:
    """A shared machine's bandwidth moves from second to second, so each token is set beside the reads that follow it.

    Memory is judged as a peer is, at its best access pattern.
    """
    from minillm.backends.cpu.timing import READ_PATTERNS, Roofline

    roofline, size = Roofline(backend.team), bytes_a_token(trial.engine.program, trial.test)
    rates = np.array([[size / seconds, *map(roofline.read_rate, READ_PATTERNS)] for seconds in trial.steps()])
    tokens, reads = rates[:, 0], rates[:, 1 + np.median(rates[:, 1:], axis=0).argmax()]
    return Bandwidth(*map(float, [np.median(tokens), np.median(reads), np.median(tokens / reads), rates[:, 1:].max()]))


class Timing(NamedTuple):
    seconds: list[float]  # of each run
    limits: Limits | None
    limit: float | None  # in tokens a second


def time_test(backend: Backend, engine: Engine, test: Test, repetitions: int) -> Timing:
    """Limits are the better of just before and just after. A CPU's generation has its reads between tokens instead."""
    trial = Trial(engine, test)
    before = backend.measure_limits()
    seconds = [trial.seconds() for _ in track(range(repetitions), str(test))]
    if before and test.n_gen and backend.name == "cpu":
        with waiting("Reading memory between tokens"):
            bandwidth = measure_bandwidth(cast("CpuBackend", backend.only), trial)
        # The share holds while the bandwidth moves, so it also gives the limit that the timed runs had.
        speed = statistics.mean(test.tokens / taken for taken in seconds)
        return Timing(seconds, before._replace(bytes_per_second=bandwidth.read), speed / bandwidth.share)
    if not (before and (after := backend.measure_limits())):
        return Timing(seconds, None, None)
    limits = Limits(*map(max, before, after))
    return Timing(seconds, limits, limit(engine.program, test, limits))


def limit(program: Program, test: Test, limits: Limits) -> float:
    """Tokens a second if reading (for generation) or the layers' multiply-adds (for a prompt) were all there was."""
    if test.n_prompt:
        layers = [weights for op, weights in program.active if op not in program.output_only]
        return limits.multiply_adds_per_second / sum(weights.rows * weights.columns for weights in layers)
    return limits.bytes_per_second / bytes_a_token(program, test)


def bytes_a_token(program: Program, test: Test) -> float:
    """What generating one token reads, on average: the active weights and the KV cache."""
    length = test.n_depth + test.n_gen / 2
    attention = (op for op in program.ops if isinstance(op, Attention))
    caches = sum(op.cache.position_bytes * min(length, op.window or length) for op in attention)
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
        picked = int(costs.pick(candidates, shape.m, shape.n, shape.k, backend.workers))
        for index, candidate in enumerate(candidates):
            prediction = float(1e6 * predicted[index]) if np.isfinite(predicted[index]) else None
            times = {"predicted_us": prediction, "measured_us": 1e6 * measured[index]}
            rows.append(shape._asdict() | {"kernel": candidate.name, **times, "picked": index == picked})
    return rows
