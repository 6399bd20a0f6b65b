"""This checkout against another, through the public interface. Each has a process, and the two take turns.

git worktree add ../before COMMIT
python benchmarks/against.py ../before model.gguf ...
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from statistics import median, quantiles

# It answers each line, of a prompt's length and an answer's, with the seconds a token.
CONTENDER = """
import random, sys, time, minillm
model = minillm.load(sys.argv[1], backend="cpu", threads=int(sys.argv[2]))
for turn, line in enumerate(sys.stdin):
    prompt, answer = map(int, line.split())
    ids = random.Random(turn).choices(range(300, 20_000), k=prompt)
    generation = model.generate(ids, max_tokens=answer, seed=turn, speculate=False)
    began = time.perf_counter()
    list(generation)
    seconds = time.perf_counter() - began
    print(seconds / (prompt - 1 + len(generation.tokens)), flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("-p", "--n-prompt", type=int, default=64)
    parser.add_argument("-n", "--n-gen", type=int, default=12)
    parser.add_argument("-t", "--threads", default="2")
    parser.add_argument("-r", "--repetitions", type=int, default=21)
    options = parser.parse_args()
    for model in options.models:
        command, pipe = [sys.executable, "-c", CONTENDER, model.absolute(), options.threads], subprocess.PIPE
        ours, theirs = (
            subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1, cwd=root, env=importing(root))
            for root in (Path(__file__).parent.parent, options.other)
        )
        with ours, theirs:
            for name, line in {"prompt": f"{options.n_prompt} 1", "generation": f"1 {options.n_gen}"}.items():
                ratios, speeds = [], []
                for turn in range(options.repetitions + 1):
                    seconds = {each: ask(each, line) for each in (ours, theirs)[:: 1 if turn % 2 else -1]}
                    ratios.append(seconds[theirs] / seconds[ours])
                    speeds.append(1 / seconds[ours])
                low, middle, high = quantiles(ratios[1:])
                print(
                    model.name, name, f"{median(speeds):.1f} tokens/s, {middle:.3f}x (quartiles {low:.3f}, {high:.3f})"
                )


def importing(root: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(root.absolute())}


def ask(process: subprocess.Popen, line: str) -> float:
    print(line, file=process.stdin)
    return float(process.stdout.readline())


if __name__ == "__main__":
    main()
