"""Check a GPU: run `minillm selftest --full`, then alternate minillm with llama.cpp's Vulkan backend.

    python benchmarks/vulkan_check.py --llama-bench PATH [MODEL ...]

With no model it uses the Q4_0 stand-in. llama.cpp is credited with the better of flash attention on and off.
"""

import argparse
import json
import subprocess
import sys
import time
from statistics import mean, median

import numpy as np

import minillm
from minillm.standin import standin

FLOORS = {"prompt": 0.8, "generation": 1.5}  # of llama.cpp's speed


def minillm_speeds(model: minillm.Model, options: argparse.Namespace) -> dict[str, float]:
    """Tokens a second, by llama-bench's method: random tokens, no sampling, the mean of the runs after a warm-up."""
    rng, session = np.random.default_rng(0), model.session()

    def tokens(count: int) -> list[int]:
        return rng.integers(len(model.tokenizer), size=count).tolist()

    def speed(batches: list[list[int]]) -> float:
        session.rewind(0)
        if options.depth:
            session.eval(tokens(options.depth))
        start = time.perf_counter()
        for batch in batches:
            session.eval(batch)
        return sum(map(len, batches)) / (time.perf_counter() - start)

    work = {"prompt": [tokens(options.prompt)], "generation": [[token] for token in tokens(options.generate)]}
    return {name: mean([speed(batches) for _ in range(options.repeats + 1)][1:]) for name, batches in work.items()}


def peer_speeds(path: str, options: argparse.Namespace) -> dict[str, float]:
    flags = {"-m": path, "-p": options.prompt, "-n": options.generate, "-d": options.depth, "-r": options.repeats}
    command = [options.llama_bench, "-ngl", "999", "-fa", "0,1", "-o", "json"]
    command += [str(word) for flag in flags.items() for word in flag]
    tests = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    if not all("Vulkan" in test["backends"] and test["gpu_info"] for test in tests):
        sys.exit(f"{options.llama_bench} did not run on a Vulkan device")
    counts = {"prompt": "n_prompt", "generation": "n_gen"}
    return {name: max(test["avg_ts"] for test in tests if test[count]) for name, count in counts.items()}


def compare(path: str, options: argparse.Namespace) -> bool:
    with minillm.load(path, backend="vulkan", context=options.depth + max(options.prompt, options.generate)) as model:
        rounds = [(minillm_speeds(model, options), peer_speeds(path, options)) for _ in range(options.rounds)]
    print(f"{path}, {options.depth} tokens deep")
    passed = True
    for name, floor in FLOORS.items():
        ours, theirs = (np.array([speeds[name] for speeds in side]) for side in zip(*rounds, strict=True))
        ratio = median(ours / theirs)
        passed &= ratio >= floor
        print(
            f"  {name:10} minillm {median(ours):9,.0f}/s  llama.cpp {median(theirs):9,.0f}/s  "
            f"{ratio:.2f}x ({'meets' if ratio >= floor else 'MISSES'} {floor}x)",
            flush=True,
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="GGUF files")
    parser.add_argument("--llama-bench", required=True, help="a llama-bench program built with Vulkan")
    parser.add_argument("--no-selftest", action="store_true")
    for name, default in {"prompt": 512, "generate": 128, "depth": 0, "repeats": 5, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    selftest = [sys.executable, "-m", "minillm", "selftest", "--full", "--backend", "vulkan"]
    results = [options.no_selftest or subprocess.run(selftest).returncode == 0]
    results += [compare(path, options) for path in options.models or [str(standin())]]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
