"""minillm beside its peers on the CPU: contenders alternate within one run, and the median ratio is reported.

    python benchmarks/compare.py tinyllama:Q4_0 model.gguf --llama-bench "ik=path/to/llama-bench -rtr 0" ...

A model is a GGUF file or a stand-in's NAME:QUANT, and @DEPTH after it sets its own depth. Commas in -p sweep it.
llama-cpp-python is always a peer; install it with pip, which
compiles it for the machine. Give `--llama-bench NAME=COMMAND` once for each setting worth trying: a peer is always
judged at its best setting. Run nothing else meanwhile.
"""

import argparse
import ctypes
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

from minillm.commands.tables import markdown
from minillm.measure.benchmark import Test, Trial
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

Contender = Callable[[], float]  # runs the test once, and returns tokens a second
KEEP = 0.85  # after the first round, a setting this far behind its peer's best is not run again


def llama_cpp_python(path: Path, threads: int, test: Test, flash_attention: bool, cache_type: str = "f16") -> Contender:
    """Calls llama_decode directly, as llama-bench does, so that none of the binding's Python is timed."""
    size = max(512, test.n_prompt)
    options = {"n_threads": threads, "n_threads_batch": threads, "n_batch": size, "flash_attn": flash_attention}
    options |= dict.fromkeys(("type_k", "type_v"), getattr(llama_cpp, f"GGML_TYPE_{cache_type.upper()}"))
    llama = llama_cpp.Llama(str(path), n_ctx=max(size, sum(test)), verbose=False, **options)
    tokens = np.random.default_rng(0).integers(0, llama.n_vocab(), sum(test), np.int32)

    def decode(start: int, stop: int, step: int) -> None:
        for at in range(start, stop, step):
            piece = tokens[at : min(at + step, stop)]
            batch = llama_cpp.llama_batch_get_one(piece.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), len(piece))
            if llama_cpp.llama_decode(llama.ctx, batch):
                raise RuntimeError("llama_decode failed")

    def run(count: int = test.tokens) -> float:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), True)
        if test.n_depth and not llama_cpp.llama_state_seq_set_data(llama.ctx, saved, len(saved), 0):
            raise RuntimeError("llama.cpp could not restore its state")
        start = time.perf_counter()
        decode(test.n_depth, test.n_depth + count, test.n_prompt or 1)
        return count / (time.perf_counter() - start)

    decode(0, test.n_depth, size)
    # A recurrent model cannot be cut back, so each run starts from a copy of the state, as in llama-bench.
    saved = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llama.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(llama.ctx, saved, len(saved), 0)
    run(min(8, test.tokens))
    return run


def llama_bench(command: str, path: Path, threads: int, test: Test) -> float:
    """The program warms itself up, and times itself."""

    def run(arguments: str) -> list[float]:
        words = [*shlex.split(command), "-m", path, *f"-t {threads} -r 1 -o json {arguments}".split()]
        return [row["avg_ts"] for row in json.loads(subprocess.run(words, capture_output=True, check=True).stdout)]

    prompt, generated, depth = test
    if not depth:
        return run(f"-p {prompt} -n {generated}")[0]
    if "--n-depth" in subprocess.run([*shlex.split(command), "--help"], capture_output=True, text=True).stdout:
        return run(f"-p {prompt} -n {generated} -d {depth}")[0]
    # ik_llama.cpp has no depth option. It times generation after a prompt, and a deep prompt is a difference of two.
    if generated:
        return run(f"-p 0 -n 0 -gp {depth},{generated}")[0]
    shorter, longer = run(f"-p {depth},{depth + prompt} -n 0")
    return prompt / ((depth + prompt) / longer - depth / shorter)


def compare(path: Path, test: Test, options: argparse.Namespace) -> dict:
    runtime = Runtime(
        path, LoadOptions("cpu", options.threads, sum(test), cache_type=options.cache_type), measuring=True
    )
    with closing(runtime):
        trial = Trial(runtime.runner.engine, test)
        contenders: dict[tuple[str, str], Contender] = {}
        # The peer may have either cache, whichever is faster. Its q8_0 needs flash attention.
        for setting in dict.fromkeys([(True, "f16"), (False, "f16"), (True, options.cache_type)]):
            contenders["llama.cpp", "flash_attn={} {}".format(*setting)] = llama_cpp_python(
                path, options.threads, test, *setting
            )
        for name, command in (entry.split("=", 1) for entry in options.llama_bench):
            setting = " ".join(shlex.split(command)[1:])
            contenders[name, setting] = partial(llama_bench, command, path, options.threads, test)

        own: list[float] = []
        speeds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for _ in range(options.repetitions):
            own.append(test.tokens / trial.seconds())
            for (peer, setting), run in contenders.items():
                first_round = [samples[0] for samples in speeds[peer].values()]
                if len(own) == 1 or speeds[peer][setting][0] >= KEEP * max(first_round):
                    speeds[peer][setting].append(run())

    peers = {}
    for peer, settings in speeds.items():
        complete = [setting for setting, samples in settings.items() if len(samples) == len(own)]
        best = max(complete, key=lambda setting: statistics.median(settings[setting]))
        ratios = [ours / theirs for ours, theirs in zip(own, settings[best], strict=True)]
        peers[peer] = {"speed": statistics.median(settings[best]), "ratio": statistics.median(ratios), "setting": best}
        peers[peer]["range"] = min(ratios), max(ratios)
    return {"test": str(test), "n_prompt": test.n_prompt, "speed": statistics.median(own), "peers": peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["tinyllama:Q4_0"])
    parser.add_argument("-p", "--n-prompt", type=lambda text: list(map(int, text.split(","))), default=[512])
    parser.add_argument("-n", "--n-gen", type=int, default=128)
    parser.add_argument("-d", "--n-depth", type=int, default=0)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    parser.add_argument("--cache-type", choices=["f16", "q8_0"], default="f16")
    parser.add_argument("--llama-bench", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument(
        "--chart", type=Path, help="draw speed against prompt length in this SVG file (needs matplotlib)"
    )
    options = parser.parse_args()

    results = []
    for name, _, depth in (model.partition("@") for model in options.models):
        path = Path(name) if Path(name).is_file() else standin(*name.split(":"))
        n_depth = int(depth or options.n_depth)
        for test in (*(Test(count, 0, n_depth) for count in options.n_prompt), Test(0, options.n_gen, n_depth)):
            if test.tokens:
                results.append({"model": Path(name).name.removesuffix(".gguf")} | compare(path, test, options))
                print(json.dumps(results[-1]), file=sys.stderr, flush=True)

    print(markdown([table_row(result) for result in results]))
    if options.chart:
        draw(results, options.threads, options.chart)


def table_row(result: dict) -> dict:
    row = {"model": result["model"], "test": result["test"], "minillm": f"{result['speed']:.1f}"}
    for name, peer in result["peers"].items():
        row |= {name: f"{peer['speed']:.1f}", f"vs {name}": f"{peer['ratio']:.2f}x"}
        row[f"range vs {name}"] = "{:.2f}x to {:.2f}x".format(*peer["range"])
    return row


def draw(results: list[dict], threads: int, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    prompts = [result for result in results if result["n_prompt"]]
    lengths = [result["n_prompt"] for result in prompts]
    lines = {"minillm": [result["speed"] for result in prompts]}
    lines |= {peer: [result["peers"][peer]["speed"] for result in prompts] for peer in prompts[0]["peers"]}
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, speeds in lines.items():
        axes.plot(lengths, speeds, marker="o", label=name)
        for point in zip(lengths, speeds, strict=True):
            axes.annotate(f"{point[1]:,.0f}", point, xytext=(0, 6), textcoords="offset points", ha="center", fontsize=8)
    axes.set(
        xscale="log", xlabel="Tokens in the prompt", ylabel="Tokens a second", ylim=(0, 1.15 * max(lines["minillm"]))
    )
    axes.set_title(f"{prompts[0]['model']}, {threads} threads")
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
