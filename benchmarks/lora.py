"""What a LoRA adapter on every projection costs, with the plain and the adapted model taking turns.

    python benchmarks/lora.py tinyllama:Q4_K_M model.gguf

The adapter's weights are random, which does not change its speed. Run nothing else meanwhile.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from minillm.arch.mixes import is_matrix
from minillm.commands.tables import markdown
from minillm.files.gguf import read_gguf
from minillm.files.writer import write_gguf
from minillm.measure.benchmark import Test, Trial
from minillm.quant.weights import Weights
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.standin import standin

# With their turns a repetition. Short turns keep a shared machine's drift out of the ratio.
TESTS = {Test(n_prompt=512, n_gen=0, n_depth=0): 1, Test(n_prompt=0, n_gen=4, n_depth=64): 10}


def write_adapter(path: Path, model: Path, rank: int) -> None:
    file, rng, shapes = read_gguf(model), np.random.default_rng(0), {}
    for name, tensor in file.tensors.items():
        if name.startswith("blk.") and is_matrix(name, tensor.shape):
            columns, rows, *experts = tensor.shape
            shapes |= {f"{name}.lora_a": (columns, rank, *experts), f"{name}.lora_b": (rank, rows, *experts)}

    def rows_of(name: str) -> list[Weights]:
        return [Weights.from_floats(rng.normal(0, 0.01, shapes[name][::-1]).reshape(-1, shapes[name][0]))]

    metadata = {"general.architecture": file.metadata["general.architecture"], "general.type": "adapter"}
    write_gguf(path, metadata | {"adapter.type": "lora"}, shapes, dict.fromkeys(shapes, "F32"), rows_of)


def compare(model: Path, adapter: Path, options: argparse.Namespace) -> list[dict]:
    load, rows = LoadOptions(options.backend, options.threads, 512), []
    with (
        closing(Runtime(model, load)) as plain,
        closing(Runtime(model, load._replace(lora=[(adapter, 1.0)]))) as adapted,
    ):
        for test, turns in TESTS.items():
            trials = [Trial(runtime.runner.engine, test) for runtime in (plain, adapted)]
            seconds = [[trial.seconds() for trial in trials] for _ in range(turns * options.repetitions)]
            rates = test.tokens / np.array(seconds)
            costs, (without, with_it) = 1 - rates[:, 1] / rates[:, 0], np.median(rates, axis=0)
            rows.append({"test": str(test), "plain t/s": f"{without:.1f}", "adapted t/s": f"{with_it:.1f}"})
            rows[-1] |= {
                "cost": f"{np.median(costs):.1%}",
                "quartiles": "{:.0%} to {:.0%}".format(*np.percentile(costs, [25, 75])),
            }
            for trial in trials if options.profile else []:
                print(markdown(trial.profile()))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["tinyllama:Q4_K_M"], help="GGUF files, or stand-ins: NAME:QUANT")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--profile", action="store_true", help="also say where each model's time goes")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=9)
    options = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            model = Path(name) if Path(name).is_file() else standin(*name.split(":"))
            write_adapter(adapter := Path(folder, "adapter.gguf"), model, options.rank)
            rows += [{"model": name} | row for row in compare(model, adapter, options)]
    print(markdown(rows))


if __name__ == "__main__":
    main()
