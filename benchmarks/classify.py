"""Rows classified a second by `minillm batch --choices`, and by a loop over llama-cpp-python with a grammar.

    python benchmarks/classify.py model.gguf

Both get the same tokens, and both compute the rows' common instruction once. The peer runs at the best of several
loops and settings. minillm's time is the whole command's, start-up and files included; the peer's is its loop alone.
Run nothing else meanwhile.

`--memory 1000,100000` instead runs the command on so many rows, and then again, for its peak memory.
"""

import argparse
import csv
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from minillm.commands.tables import markdown

LABELS = ["Billing", "Delivery", "Quality", "Other"]
PROMPT = (
    "Which is this customer's message about: Billing, Delivery, Quality or Other? Answer with one word.\n\n{message}"
)
THINGS = ["kettle", "desk lamp", "winter coat", "phone case", "garden chair", "coffee grinder", "rug", "backpack"]
OPENINGS = ["", "Hello, ", "Hi there, ", "Once again ", "Sadly ", "Good morning, "]
MESSAGES = [
    "order {n} shows that I was charged twice for the {thing}.",
    "the invoice for my {thing} is {n} dollars too high, please refund it.",
    "my {thing} has still not arrived, and parcel {n} cannot be tracked.",
    "the courier left the {thing} outside number {n}, which is not my house.",
    "the {thing} from order {n} fell apart after only a week.",
    "this {thing} is badly made and smells odd, see photo {n}.",
    "do you plan to sell the {thing} in green? I would need {n}.",
    "how do I stop your emails about the {thing}? I have had {n} of them.",
]
Loop = Callable[[str], str]


def messages(count: int) -> list[str]:
    rng = random.Random(0)
    texts = (rng.choice(OPENINGS) + rng.choice(MESSAGES) for _ in range(count))
    return [text.format(n=rng.randrange(10, 1000), thing=rng.choice(THINGS)) for text in texts]


def peer_loops(options: argparse.Namespace) -> Iterator[tuple[str, Loop]]:
    from llama_cpp import Llama, LlamaGrammar
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    grammar = LlamaGrammar.from_string("root ::= " + " | ".join(f'"{label}"' for label in LABELS), verbose=False)

    def usual(llama: Llama, prompt: str) -> str:
        answer = llama.create_chat_completion([{"role": "user", "content": prompt}], grammar=grammar, temperature=0)
        return answer["choices"][0]["message"]["content"]

    def tight(llama: Llama, template: Jinja2ChatFormatter, prompt: str) -> str:
        """It stops at the label's last token, without the step that would end the turn."""
        text, said = template(messages=[{"role": "user", "content": prompt}]).prompt, ""
        for token in llama.generate(llama.tokenize(text.encode(), False, True), temp=0, grammar=grammar):
            if (said := said + llama.detokenize([token]).decode()) in LABELS:
                break
        return said

    for flash in (False, True):
        threads = {"n_threads": options.threads, "n_threads_batch": options.threads}
        llama = Llama(options.model, n_ctx=512, flash_attn=flash, verbose=False, **threads)
        ends = (llama.detokenize([token], special=True).decode() for token in (llama.token_eos(), llama.token_bos()))
        template = Jinja2ChatFormatter(llama.metadata["tokenizer.chat_template"], *ends)
        yield f"create_chat_completion, flash_attn={flash}", partial(usual, llama)
        yield f"generate, flash_attn={flash}", partial(tight, llama, template)


def run_peer(loop: Loop, texts: list[str]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    answers = [loop(PROMPT.format(message=text)) for text in texts]
    return time.perf_counter() - start, answers


def run_minillm(options: argparse.Namespace, texts: list[str], folder: str) -> tuple[float, list[str], int]:
    """Seconds, the answers, and the peak in MiB."""
    with open(rows := Path(folder, "rows.csv"), "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "message"), *enumerate(texts)])
    command = [
        sys.executable,
        "-m",
        "minillm",
        "batch",
        options.model,
        "-f",
        rows,
        "-o",
        out := Path(folder, "out.csv"),
    ]
    command += ["-p", PROMPT, "--choices", ",".join(LABELS), "-q", "--backend", "cpu", "-t", str(options.threads)]
    start = time.perf_counter()
    with subprocess.Popen(command) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    assert status == 0
    with out.open(newline="", encoding="utf-8") as file:
        return seconds, [row["answer"] for row in csv.DictReader(file)], usage.ru_maxrss // 1024


def compare(options: argparse.Namespace) -> list[dict]:
    """The peer does half of its rows before minillm and half after, so that a drift in speed favours neither."""
    texts, loops, half = messages(options.rows), dict(peer_loops(options)), options.rows // 2
    for loop in loops.values():
        run_peer(loop, texts[:2])
    trials = [{name: run_peer(loop, texts[at : at + 4])[0] for name, loop in loops.items()} for at in range(2, 22, 4)]
    speeds = {name: 4 / statistics.median(trial[name] for trial in trials) for name in loops}
    print(*(f"{name}: {speed:.1f} rows/s" for name, speed in speeds.items()), sep="\n", flush=True)
    best, results = loops[max(speeds, key=speeds.get)], []
    with tempfile.TemporaryDirectory() as folder:
        run_minillm(options, texts[:16], folder)  # compiles kernels and packs the weights
    for _ in range(options.repetitions):
        with tempfile.TemporaryDirectory() as folder:
            before = run_peer(best, texts[:half])
            seconds, answers, _ = run_minillm(options, texts, folder)
            after = run_peer(best, texts[half:])
        same = sum(ours == theirs for ours, theirs in zip(answers, before[1] + after[1], strict=True))
        results.append(
            {
                "minillm rows/s": f"{len(texts) / seconds:.1f}",
                "llama-cpp-python rows/s": f"{len(texts) / (before[0] + after[0]):.1f}",
                "ratio": f"{(before[0] + after[0]) / seconds:.2f}x",
                "same label": f"{same / len(texts):.0%}",
            }
        )
    return results


def memory(options: argparse.Namespace, count: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        first, resumed = (run_minillm(options, messages(count), folder)[2] for _ in range(2))
    return {"rows": count, "peak MiB": first, "peak MiB to resume": resumed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--memory", type=lambda text: list(map(int, text.split(","))), default=[])
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=1)
    options = parser.parse_args()
    print(markdown([memory(options, count) for count in options.memory] or compare(options)))


if __name__ == "__main__":
    main()
