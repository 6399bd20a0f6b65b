"""What a step of n tokens costs, beside its floor: the larger of a one-token step, and n tokens of a 64-token step.

python benchmarks/steps.py tinyllama:Q4_0 model.gguf ...
"""

import argparse
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from minillm.backends.spans import Span
from minillm.commands.tables import markdown
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

LONG = 64


def measure(path: Path, sizes: list[int], threads: int, rounds: int) -> list[dict]:
    """Every token gets logits, as guesses do. The sizes take turns, and each is set beside its own round's floor."""
    with closing(Runtime(path, LoadOptions("cpu", threads, LONG))) as runtime:
        engine = runtime.runner.engine
        state = engine.new_state()

        def seconds(n: int) -> float:
            began = time.perf_counter()
            engine.step([Span(state, 0, range(300, 300 + n), n)])
            return time.perf_counter() - began

        times = np.array([[seconds(n) for n in (1, *sizes, LONG)] for _ in range(rounds + 1)])[1:]
    floors = np.maximum(times[:, :1], times[:, -1:] / LONG * [1, *sizes, LONG])
    rows = {"ms": np.median(1e3 * times, axis=0), "to floor": np.median(times / floors, axis=0)}
    return [
        {"model": path.stem, "": name} | {str(n): f"{x:.2f}" for n, x in zip((1, *sizes, LONG), row, strict=True)}
        for name, row in rows.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["tinyllama:Q4_0", "tinyllama:Q4_K_M", "tinyllama:Q8_0"])
    parser.add_argument("-n", "--sizes", type=lambda text: [*map(int, text.split(","))], default=[*range(2, 17)])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=9)
    options = parser.parse_args()
    paths = [Path(name) if Path(name).is_file() else standin(*name.split(":")) for name in options.models]
    print(
        markdown([row for path in paths for row in measure(path, options.sizes, options.threads, options.repetitions)])
    )


if __name__ == "__main__":
    main()
