"""What continuous batching and speculation gain, as median ratios of runs that alternate.

python benchmarks/features.py batching
python benchmarks/features.py threads
python benchmarks/features.py speculation [MODEL] [--draft MODEL] [--peer COMMAND]
python benchmarks/features.py batch-file [MODEL]
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from statistics import median
from typing import Annotated

import typer
from serving import serving

import minillm
from minillm.measure.drafting import PROMPTS, compare
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

app = typer.Typer(help=__doc__, add_completion=False)

Model = Annotated[str | None, typer.Argument()]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = """\
The harbour town woke slowly in winter. Before dawn, Marta unlocked the bakery on Rope Street, lit the two ovens, and \
set the first trays of rye on the long wooden table. By six the fishermen were at the door, stamping the frost from \
their boots and arguing about the price of diesel. She knew every order by heart, and she seldom wrote anything down. \
When the ferry sounded its horn at eight, the schoolchildren came running for buns, and the windows clouded with their \
breath. In the quiet hour that followed, Marta counted the coins, swept the floor, and planned the next day's bread."""

EDITS = [
    f"Copy this passage word for word, but change the name Marta to Helen.\n\n{PASSAGE}",
    f"Fix the spelling mistakes in this passage, and change nothing else.\n\n{PASSAGE.replace('oo', 'o')}",
]


def summary(ratios: list[float]) -> str:
    return f"{median(ratios):.3f}x (from {min(ratios):.3f} to {max(ratios):.3f} over {len(ratios)} rounds)"


@app.command()
def batching(model: Model = None, requests: int = 8, threads: int = 2, tokens: int = 48, rounds: int = 5) -> None:
    """Several requests at once against one, through a real server. The default model is the Q4_0 stand-in."""
    with serving(model or str(standin()), threads, requests, "--no-speculate") as (url, _):

        def ask(index: int) -> tuple[str, int]:
            body = {"prompt": f"Chapter {index}", "max_tokens": tokens, "seed": index}
            with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as response:
                answer = json.load(response)
            return answer["choices"][0]["text"], answer["usage"]["completion_tokens"]

        def speed(indices: list[int]) -> float:
            began = time.perf_counter()
            with ThreadPoolExecutor(len(indices)) as pool:
                answers = list(pool.map(ask, indices))
            seconds = time.perf_counter() - began
            if answers != [alone[index] for index in indices]:
                sys.exit("a request's text changed in company")
            return sum(count for _, count in answers) / seconds

        alone = [ask(index) for index in range(requests)]
        pairs = [(speed([turn % requests]), speed([*range(requests)])) for turn in range(rounds)]
    one, many = map(median, zip(*pairs, strict=True))
    print(f"one request {one:.1f} tokens/s; {requests} together {many:.1f}, each with the text it gives alone")
    print(f"{requests} against one: {summary([many / one for one, many in pairs])}")


@app.command("threads")
def python_threads(model: Model = None, callers: int = 4, threads: int = 2, tokens: int = 24, rounds: int = 5) -> None:
    """Python threads that generate together, against the same work in turn. The default model is the Q8_0 stand-in."""
    with minillm.load(model or standin(quant="Q8_0"), backend="cpu", threads=threads) as loaded:

        def answer(index: int) -> str:
            return "".join(loaded.generate([1, 300 + index], max_tokens=tokens, seed=index, speculate=False))

        def timed(workers: int) -> tuple[float, list[str]]:
            began = time.perf_counter()
            with ThreadPoolExecutor(workers) as pool:
                texts = list(pool.map(answer, range(callers)))
            return time.perf_counter() - began, texts

        pairs = [(timed(1), timed(callers)) for _ in range(rounds)]
    if any(alone != together for (_, alone), (_, together) in pairs):
        sys.exit("a thread's text changed in company")
    print(f"{callers} together against in turn: {summary([a[0] / b[0] for a, b in pairs])}, with the same text")


@app.command()
def speculation(
    model: Model = None,
    draft: str | None = None,
    peer: Annotated[list[str] | None, typer.Option(help="A llama-speculative-simple command. Repeat it.")] = None,
    threads: int = 2,
    tokens: int = 150,
    rounds: int = 4,
) -> None:
    """Generation with guesses against without, a prompt a round. The default model is SmolLM2-135M-Instruct."""
    with closing(Runtime(model or SMOL, LoadOptions("cpu", threads, draft=draft))) as runtime:

        def peer_speed(command: str, prompt: str, seed: int) -> float:
            text = runtime.tokenizer.decode(runtime.template.encode([{"role": "user", "content": prompt}]), True)
            arguments = ["-m", model, "-md", draft, "-t", threads, "-n", tokens, "-s", seed, "-c", 1024, "-p", text]
            run = subprocess.run([*shlex.split(command), *map(str, arguments)], capture_output=True, check=True)
            return float(re.findall(rb"decoded .* speed: *([\d.]+)", run.stderr)[0])

        for task, prompts in {"editing": EDITS, **PROMPTS}.items():
            options = {"max_tokens": tokens, "temperature": 0 if task == "editing" else None}
            rows, peers = [], {command: [] for command in peer or () if task in PROMPTS}
            for turn, prompt in zip(range(rounds), cycle(prompts)):
                rows.append(compare(runtime, [(prompt, options | {"seed": turn})]))
                for command, speeds in peers.items():
                    speeds.append(peer_speed(command, prompt, turn))
            both = " and ".join(f"{median(row[key] for row in rows):.1f}" for key in ("plain_ts", "speculative_ts"))
            right = sum(row["accepted"] for row in rows) / max(1, sum(row["guessed"] for row in rows))
            print(f"{task}: {summary([row['ratio'] for row in rows])}; {both} tokens/s; {right:.0%} of guesses right")
            for command, speeds in peers.items():
                print(f"  {median(speeds):.1f} tokens/s by {command}", flush=True)


@app.command()
def batch_file(model: Model = None, threads: int = 2, lines: int = 300, tokens: int = 24, rounds: int = 5) -> None:
    """`minillm batch` against `chat_batch`, each in a new process, and its memory for 1,000 and 10,000 lines."""
    source = model or SMOL
    in_python = (
        f"import json, sys, minillm; model = minillm.load({source!r}, backend='cpu', threads={threads}); "
        f"model.chat_batch([json.loads(line)['messages'] for line in sys.stdin], max_tokens={tokens}, temperature=0)"
    )
    command = ["-m", "minillm", "batch", source, "-q", "-f", "-", "--backend", "cpu", "-t", str(threads), "--temp", "0"]

    def run(arguments: list[str], count: int) -> tuple[float, int]:
        """Seconds, and the peak in MiB."""
        with tempfile.TemporaryFile("w+") as file:
            for number in range(count):
                print(json.dumps({"messages": [{"role": "user", "content": f"Tell me about {number}."}]}), file=file)
            file.seek(0)
            began = time.perf_counter()
            with subprocess.Popen([sys.executable, *arguments], stdin=file, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return time.perf_counter() - began, usage.ru_maxrss // 1024

    ratios = [run(["-c", in_python], lines)[0] / run([*command, "-n", str(tokens)], lines)[0] for _ in range(rounds)]
    print(f"the command's speed over chat_batch's: {summary(ratios)}")
    print("peak MiB for 1,000 and 10,000 lines:", *(run([*command, "-n", "1"], count)[1] for count in (1000, 10_000)))


if __name__ == "__main__":
    app()
