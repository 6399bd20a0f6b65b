"""Generation's share of the machine's read bandwidth, with tokens and plain reads alternating.

    python benchmarks/bandwidth.py tinyllama:Q8_0 model.gguf

A shared machine's bandwidth moves from second to second, so each token is set beside the reads that follow it.
Memory is judged as a peer is, at its best access pattern. Run nothing else meanwhile.
"""

import argparse
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from minillm.backends.base import Span
from minillm.backends.cpu.timing import READ_PATTERNS, Roofline
from minillm.commands.tables import markdown
from minillm.measure.benchmark import Test, bytes_a_token
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

TEST = Test(n_prompt=0, n_gen=128, n_depth=0)


def one_round(path: Path, threads: int) -> np.ndarray:
    """Bytes a second: a row for each token, which holds its rate and then each pattern's."""
    with closing(Runtime(path, "cpu", threads, TEST.tokens, None)) as runtime:
        engine, roofline = runtime.runner.engine, Roofline(runtime.backend.team)
        token_bytes = bytes_a_token(engine.program, TEST)
        state, rates = engine.new_state(), []
        for position in [0, *range(TEST.tokens)]:  # the first only warms up
            start = time.perf_counter()
            engine.step([Span(state, position, [position], 1)])
            rates.append([token_bytes / (time.perf_counter() - start), *map(roofline.read_rate, READ_PATTERNS)])
    return np.array(rates[1:])


def shares(rounds: list[np.ndarray]) -> dict:
    best = 1 + np.median(np.vstack(rounds)[:, 1:], axis=0).argmax()
    paired = [np.median(rates[:, 0] / rates[:, best]) for rates in rounds]
    of_peak = [np.median(rates[:, 0]) / rates[:, 1:].max() for rates in rounds]
    return {
        "token GB/s": f"{np.median(np.vstack(rounds)[:, 0]) / 1e9:.1f}",
        "read GB/s": f"{np.median(np.vstack(rounds)[:, best]) / 1e9:.1f}",
        "share": f"{np.median(paired):.1%}",
        "rounds": f"{min(paired):.0%} to {max(paired):.0%}",
        "of the fastest read": f"{np.median(of_peak):.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["tinyllama:Q8_0"], help="GGUF files, or stand-ins as NAME:QUANT")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=9, help="rounds, each with a fresh load")
    options = parser.parse_args()

    rows = []
    for name in options.models:
        path = Path(name) if Path(name).is_file() else standin(*name.split(":"))
        rows.append({"model": name} | shares([one_round(path, options.threads) for _ in range(options.repetitions)]))
    print(markdown(rows))


if __name__ == "__main__":
    main()
