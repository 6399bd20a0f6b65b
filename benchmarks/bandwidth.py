"""Generation's share of the machine's read bandwidth, with tokens and plain reads alternating.

    python benchmarks/bandwidth.py tinyllama:Q8_0 model.gguf

It repeats the measurement behind `minillm bench`'s share, and shows its spread. Run nothing else meanwhile.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from minillm.commands.tables import markdown
from minillm.measure.benchmark import Bandwidth, Test, Trial, measure_bandwidth
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

TEST = Test(n_prompt=0, n_gen=128, n_depth=0)


def one_round(path: Path, threads: int) -> Bandwidth:
    with closing(Runtime(path, LoadOptions("cpu", threads, TEST.tokens))) as runtime:
        return measure_bandwidth(runtime.backend, Trial(runtime.runner.engine, TEST))


def shares(rounds: list[Bandwidth]) -> dict:
    token, read, share, fastest = np.array(rounds).T
    return {
        "token GB/s": f"{np.median(token) / 1e9:.1f}",
        "read GB/s": f"{np.median(read) / 1e9:.1f}",
        "share": f"{np.median(share):.1%}",
        "rounds": f"{min(share):.0%} to {max(share):.0%}",
        "of the fastest read": f"{np.median(token / fastest):.0%}",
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
