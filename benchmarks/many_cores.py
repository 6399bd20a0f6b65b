"""PREDICTS generation speed on more cores than this machine has, by replaying one thread's measured task times.

    python benchmarks/many_cores.py tinyllama:Q4_0 model.gguf --bandwidth 50,100,400

Each task of a token's step is timed on one thread, in order, so that its weights are cold. A stage on N cores then
takes as long as its busiest core plus a barrier, or as long as its weights take at the bandwidth, whichever is more.
Python's time between steps is added. One and two real threads check the model, at this machine's own bandwidth.
It knows nothing of NUMA, shared caches or slower clocks, and gives no credit for prefetching by idle threads.
"""

import argparse
import ctypes
import heapq
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from minillm.backends.cpu.native.stages import Job, Stage
from minillm.backends.cpu.timing import Roofline
from minillm.backends.spans import Span
from minillm.commands.tables import markdown
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

CORES = (4, 8, 16, 32, 64)
DEPTH, TOKENS = 64, 16  # of the prompt before the timed tokens, and of those


class Timed(NamedTuple):
    """A stage."""

    tasks: np.ndarray  # seconds
    bytes: float  # of weights


def records(kind: type, address: int, count: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * (count * kind.dtype().itemsize)).from_address(address), kind.dtype())


def function(address: int, words: int):
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * words)(address)


class Replay:
    """Calls a step's tasks one by one, as a team of many threads would divide them."""

    def __init__(self, runtime: Runtime) -> None:
        engine = runtime.runner.engine
        self._engine, self._state, schedule = engine, engine.new_state(), vars(engine)["_schedule"]
        self._next_token()
        self._stages = [
            records(Job, int(stage["jobs"]), stage["job_count"]).copy()
            for stage in records(Stage, schedule.stages, len(schedule.labels))
        ]
        pieces = np.array([sum(map(self._pieces, jobs)) for jobs in self._stages])
        self._bytes = pieces / pieces.sum() * sum(weights.data.nbytes for _, weights in engine.program.active)

    def _next_token(self) -> None:
        self._engine.step([Span(self._state, 0, range(300, 300 + DEPTH), 1)])
        self._engine.step([Span(self._state, DEPTH, [300], 1)])

    @staticmethod
    def _pieces(job: np.void) -> int:
        """A job's weights, in proportion."""
        count, prefetch = 0, function(int(job["prefetch"]), 3)
        while job["prefetch"] and prefetch(int(job["job"]), 0, count):
            count += 1
        return bool(job["prefetch"]) * (count + 1) * int(job["tasks"])

    def time(self) -> list[Timed]:
        clock, stages = time.perf_counter, []
        for jobs, size in zip(self._stages, self._bytes, strict=True):
            seconds = []
            for job in jobs:
                run, count = function(int(job["run"]), 4), function(int(job["count"]), 4)
                record, tasks = int(job["job"]), int(job["tasks"])
                for task in range(tasks):
                    count(record, 1, 0, 0)
                    began = clock()
                    count(record, 1, 0, 0)  # does next to nothing, and so measures the call
                    called = clock()
                    run(record, task, tasks, 0)
                    seconds.append(max(0.0, clock() - called - (called - began)))
            stages.append(Timed(np.array(seconds), size))
        return stages


def predicted(stages: list[Timed], cores: int, bandwidth: float, barrier: float) -> float:
    total = 0.0
    for tasks, size in stages:
        busy = [0.0] * cores
        for seconds in tasks:
            heapq.heapreplace(busy, busy[0] + seconds)
        total += max(max(busy) + barrier * (cores > 1 and len(tasks) > 1), size / bandwidth)
    return total


def token_seconds(runtime: Runtime) -> tuple[float, float]:
    """A real token's time, and the part of it outside the native call."""
    team, native = runtime.backend.team, []
    run = team.run

    def timed(stages: int, count: int) -> None:
        began = time.perf_counter()
        run(stages, count)
        native.append((began, time.perf_counter()))

    team.run = timed
    settings = runtime.defaults.updated({"max_tokens": TOKENS + 1, "seed": 1, "speculate": False})
    list(runtime.stream(runtime.request([*range(300, 300 + DEPTH)], settings)))
    del team.run
    begins, ends = np.array(native).T
    return float(np.median(np.diff(ends))), float(np.median(begins[1:] - ends[:-1]))


def study(path: Path, bandwidths: list[float], barrier: float, rounds: int) -> list[dict]:
    one, two, many = (Runtime(path, LoadOptions("cpu", threads, 2 * DEPTH)) for threads in (1, 2, max(CORES)))
    with closing(one), closing(two), closing(many):
        replay, roofline = Replay(many), Roofline(two.backend.team)
        samples = [(token_seconds(one), token_seconds(two), roofline.limits(1), replay.time()) for _ in range(rounds)]
    real_one, real_two, limits, replays = zip(*samples, strict=True)
    stages = [Timed(np.median([s.tasks for s in same], axis=0), same[0].bytes) for same in zip(*replays, strict=True)]
    python, own = median(outside for _, outside in real_one), median(limit[0] for limit in limits)

    def speed(cores: int, bandwidth: float) -> float:
        return 1 / (predicted(stages, cores, bandwidth, barrier) + python)

    for cores, real in enumerate((real_one, real_two), 1):
        measured, guess = 1 / median(whole for whole, _ in real), speed(cores, own)
        print(f"{path.stem}, -t {cores}: measured {measured:.1f}, predicted {guess:.1f} ({guess / measured - 1:+.0%})")
    alone, token = sum(tasks[0] for tasks, _ in stages if len(tasks) == 1), median(whole for whole, _ in real_one)
    print(
        f"{path.stem}: {(alone + python) / token:.2%} of a one-thread token cannot be shared: {alone * 1e6:.0f} us in "
        f"one-task stages and {python * 1e6:.0f} us of Python. Two threads read {own / 1e9:.0f} GB/s."
    )
    return [
        {"model": path.stem, "GB/s": f"{each:g}"} | {f"{n} cores": f"{speed(n, each * 1e9):.0f}" for n in CORES}
        for each in bandwidths
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["tinyllama:Q4_0"], help="GGUF files, or stand-ins as NAME:QUANT")
    parser.add_argument("--bandwidth", type=lambda text: [*map(float, text.split(","))], default=[50, 100, 400])
    parser.add_argument("--barrier", type=float, default=2, help="microseconds to start and end a shared stage")
    parser.add_argument("-r", "--repetitions", type=int, default=7)
    options = parser.parse_args()
    paths = [Path(name) if Path(name).is_file() else standin(*name.split(":")) for name in options.models]
    rows = [row for path in paths for row in study(path, options.bandwidth, options.barrier / 1e6, options.repetitions)]
    print(f"\nPredictions, not measurements, in tokens a second:\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
