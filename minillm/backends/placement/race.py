"""Times a model's first layers on a GPU and on the CPU, and remembers the result."""

import hashlib
import json
from contextlib import closing, suppress
from time import perf_counter
from typing import NamedTuple

from minillm import storage
from minillm.backends.base import Engine, KernelBackend
from minillm.backends.spans import Span
from minillm.program import OutputRows, Program
from minillm.progress import waiting

_VERSION = 1
_SAMPLE_BYTES = 256 << 20  # of weights that a token reads: more than a cache holds
_STEP_SECONDS = 0.15  # that a step is sized to take. Each side takes three sizes, twice.
_MOST_TOKENS = 256
_TYPICAL_PROMPT, _TYPICAL_ANSWER = 512, 256


class Speed(NamedTuple):
    """Tokens a second, for the whole model."""

    prompt: float
    generation: float

    @property
    def seconds(self) -> float:
        """For a typical exchange."""
        return _TYPICAL_PROMPT / self.prompt + _TYPICAL_ANSWER / self.generation


def speeds_of(program: Program, *backends: KernelBackend) -> list[Speed]:
    shapes = [(weights.type.name, weights.rows, weights.columns) for _, weights in program.active]
    key = hashlib.sha256(repr([_VERSION, shapes, [each.identity for each in backends]]).encode()).hexdigest()[:32]
    path = storage.cache_folder() / "speeds" / f"{key}.json"
    with suppress(OSError, ValueError, TypeError):
        known = [Speed(*map(float, pair)) for pair in json.loads(path.read_bytes())]
        if len(known) == len(backends) and min(map(min, known)) > 0:
            return known
    sample = _sample(program)
    with waiting("Timing the GPU and the CPU (first run only)"):
        speeds = [_measure(backend, sample, _bytes(sample) / _bytes(program)) for backend in backends]
    with suppress(OSError), storage.atomic(path) as temporary:
        temporary.write_text(json.dumps(speeds), encoding="utf-8")
    return speeds


def _bytes(program: Program) -> int:
    return max(1, sum(weights.data.nbytes for _, weights in program.active))


def _sample(program: Program) -> Program:
    """A few layers. A model that is hardly more is timed whole."""
    count = max(1, len(program.layers) * _SAMPLE_BYTES // _bytes(program))
    if count >= len(program.layers):
        return program
    return Program(OutputRows(program.layers[count], "mean" if program.pooled else None))


def _measure(backend: KernelBackend, sample: Program, share: float) -> Speed:
    """Each size comes from the speed of the one before, so a slow device is never given long work."""
    with closing(backend.bind(sample, min(_MOST_TOKENS, sample.indices.get("position", _MOST_TOKENS)))) as engine:
        count, seconds = 1, (token_seconds := _seconds(engine, 1))
        for _ in range(2):
            if (more := min(engine.batch, engine.context, int(count * _STEP_SECONDS / seconds))) > count:
                count, seconds = more, _seconds(engine, more)
    return Speed(share * count / seconds, share / token_seconds)


def _seconds(engine: Engine, count: int) -> float:
    """The first step of a size also compiles and records."""
    span, times = Span(engine.new_state(), 0, [at % engine.program.vocabulary for at in range(count)], 1), list[float]()
    while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < _STEP_SECONDS / 2):
        start = perf_counter()
        engine.step([span])
        times.append(perf_counter() - start)
    return min(times)
