"""Launch to first token after a long document, computed and restored from disk; and what saving it costs.

    python benchmarks/saved_prompts.py MODEL [--tokens 4000] [-r 3]

Each round runs `minillm run` with --no-save, with an empty store, with a second question on the same file, with
--continue, and on a short prompt. The store is a temporary one, whose files the system still has in memory.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import minillm
from minillm.storage import cache_folder

RUNS = ["--no-save", "saving", "second question", "--continue", "a short prompt"]


def launch(*arguments: object) -> tuple[float, float, bytes]:
    """Seconds to the first byte of the answer and to the exit, and the answer."""
    command = [sys.executable, "-m", "minillm", "run", *map(str, arguments), "-q", "-n", "8", "-s", "1"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
        text = run.stdout.read(1)
        first = time.perf_counter() - start
        text += run.stdout.read()
    if run.returncode:
        raise SystemExit(f"failed: {command}")
    return first, time.perf_counter() - start, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    options = parser.parse_args()
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    with minillm.load(options.model, backend="cpu") as model:
        ids = model.tokenizer.encode("\n".join(page.read_text(encoding="utf-8") for page in pages))
        text = model.tokenizer.decode(ids[: options.tokens])

    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:  # on the disk that the real store is on
        os.environ |= {"MINILLM_CACHE": folder, "MINILLM_DATA": folder}
        (document := Path(folder, "document.txt")).write_text(text, encoding="utf-8")
        model, store, rounds = [options.model, "--backend", "cpu"], Path(folder, "prompts"), []
        launch(*model, "-p", "Hi")  # compiles the kernels and packs the weights
        for _ in range(options.repetitions):
            shutil.rmtree(store, ignore_errors=True)
            asking = [*model, "-f", document]
            computed, saving = launch(*asking, "List three facts.", "--no-save"), launch(*asking, "Summarise this.")
            size = sum(path.stat().st_size for path in store.iterdir())
            restored = launch(*asking, "List three facts.")
            if restored[2] != computed[2]:
                raise SystemExit(f"the restored prompt gave {restored[2]!r}, and the computed one {computed[2]!r}")
            going_on, short = launch(*model, "--continue", "Go on."), launch(*model, "-p", "List three facts.")
            rounds.append([computed, saving, restored, going_on, short])

    print(f"{options.model.name}: {options.tokens:,} tokens take {size / 2**20:.0f} MiB, and give the same text")
    for at, name in enumerate(RUNS):
        first, end = (statistics.median(each[at][field] for each in rounds) for field in (0, 1))
        ratios = sorted(each[0][0] / each[at][0] for each in rounds)
        speed = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"{name:>16}: first token {first:6.2f} s, {speed}; exit {end:6.2f} s")


if __name__ == "__main__":
    main()
