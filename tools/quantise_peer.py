"""Time `minillm convert` against llama-quantize, and measure how far each one's result is from the unrounded model.

Run it from the checkout, with llama-cpp-python built for this machine:

    python -m tools.quantise_peer FOLDER F16.gguf -f TEXT...

F16.gguf is the folder as llama.cpp's converter writes it. llama-quantize starts from that, in this process. minillm
starts from the folder, in a new process. minillm runs every file for the divergence, since llama.cpp's rounding of
activations would hide that of the weights.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import llama_cpp
import numpy as np

from minillm.arch import build_program, read_spec
from minillm.backends.cpu.quotas import default_threads
from minillm.files.gguf import read_gguf
from minillm.text.tokenizer import Tokenizer
from tools.accuracy import mean_divergence, our_logits
from tools.peer import peer_logits


def llama_quantize(source, output, quant):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}"), default_threads()
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(output), settings)


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("unrounded", type=Path)
    parser.add_argument("-f", "--file", default=[], type=Path, nargs="+", help="texts, of which 512 tokens are used")
    parser.add_argument("--type", default=["Q4_K_M", "Q5_K_M", "Q6_K"], nargs="+")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    options = parser.parse_args()

    tokenizer = Tokenizer(read_gguf(options.unrounded).metadata)
    texts = [tokenizer.encode(path.read_text("utf-8-sig"), bos=True)[:512] for path in options.file]

    def logits(path):
        program = build_program(read_spec(file := read_gguf(path)), file)
        return (our_logits(program, tokens, "cpu", 512, default_threads()) for tokens in texts)

    baselines = list(logits(options.unrounded))
    for quant in options.type:
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
            command = [sys.executable, "-m", "minillm", "convert", options.folder, "-o", ours, "--type", quant]
            contenders = [(subprocess.check_call, command), (llama_quantize, options.unrounded, theirs, quant)]
            times = [[seconds(*each) for each in contenders] for _ in range(options.repeats)]
            types = [{name: x.type.name for name, x in read_gguf(path).tensors.items()} for path in (ours, theirs)]
            print(quant, "seconds", *(f"{median(each):.1f}" for each in zip(*times, strict=True)), end=", ")
            print("the same types" if types[0] == types[1] else "OTHER TYPES", flush=True)
            assert np.isfinite(peer_logits(ours, [1, 2, 3], 32)).all()
            if texts:
                a, b = (np.array([*map(mean_divergence, baselines, logits(path))]) for path in (ours, theirs))
                print(f"  divergence {a.mean():.4f} {b.mean():.4f}, ratio {a.mean() / b.mean():.2f}", (a / b).round(2))


if __name__ == "__main__":
    main()
