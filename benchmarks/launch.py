"""Launch to first token, and peak memory, beside llama-cpp-python. Linux only.

    python benchmarks/launch.py [MODEL] [--first-run]

Contenders alternate. Each is launched twice in a row and the second launch counts, so that both find the file, their
own code and the memory they need as warm as the other does.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from minillm.standin import standin

PROMPT = "Once upon a time"
PEER = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_threads=2, n_threads_batch=2, verbose=False)
print(repr(model(sys.argv[2], max_tokens=1, temperature=0)["choices"][0]["text"]), flush=True)
"""


def launch(command: list, **environment: str) -> tuple[float, float]:
    """Seconds to the first byte of output, and peak resident MiB."""
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as run:
        run.stdout.read(1)
        seconds = time.perf_counter() - start
        run.stdout.read()
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return seconds, usage.ru_maxrss / 1024


def shared_mebibytes(path: Path, count: int = 4) -> float:
    """The proportional set sizes, added up, of processes that start together and have each generated a little."""
    script = "import sys, minillm; m = minillm.load(sys.argv[1]); print(len([*m.generate('a', max_tokens=4)])); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [subprocess.Popen([sys.executable, "-uc", script, path], **pipes) for _ in range(count)]
    for run in runs:
        run.stdout.readline()
    total = sum(psutil.Process(run.pid).memory_full_info().pss for run in runs)
    for run in runs:
        run.communicate(b"\n")
    return total / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("-r", "--repetitions", type=int, default=9)
    parser.add_argument("--first-run", action="store_true", help="also time a launch with an empty cache")
    options = parser.parse_args()
    path = options.model or standin()
    minillm = [sys.executable, "-m", "minillm"]
    commands = {
        "minillm": [*minillm, "run", path, "--raw", "-p", PROMPT, "-n", "1", "-t", "2", "--temp", "0"],
        "llama-cpp-python": [sys.executable, "-c", PEER, path, PROMPT],
        "minillm --help": [*minillm, "--help"],
    }
    rounds = [
        [(launch(command), launch(command))[1] for command in commands.values()] for _ in range(options.repetitions)
    ]
    print(f"{path.name}: {path.stat().st_size / 2**20:.0f} MiB")
    for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
        seconds, peaks = zip(*results, strict=True)
        print(f"{name}: {statistics.median(seconds):.2f} s, peak {max(peaks):.0f} MiB")
    print(f"median ratio of times: {statistics.median(ours[0] / theirs[0] for ours, theirs, _ in rounds):.2f}")
    print(f"four processes together: {shared_mebibytes(path):.0f} MiB")
    if options.first_run:
        with tempfile.TemporaryDirectory() as empty:
            print("first run: {:.1f} s, peak {:.0f} MiB".format(*launch(commands["minillm"], MINILLM_CACHE=empty)))


if __name__ == "__main__":
    main()
