"""How far minillm and llama.cpp each are from a GGUF file's own weights run in floating point.

Run it from the checkout, with llama-cpp-python installed: python -m tools.accuracy MODEL... -f TEXT

The baseline is the reference backend: the gguf package's dequantised weights, in float64 arithmetic.
"""

import argparse
from pathlib import Path

import numpy as np

from minillm.arch import build_program, read_spec
from minillm.backends import bind
from minillm.backends.base import Span
from minillm.files.gguf import read_gguf
from minillm.text.tokenizer import Tokenizer
from tools.peer import peer_logits


def log_probabilities(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def mean_divergence(baseline, logits):
    """Kullback-Leibler, in nats a token."""
    expected, actual = log_probabilities(baseline), log_probabilities(logits)
    return (np.exp(expected) * (expected - actual)).sum(axis=1).mean()


def our_logits(program, tokens, backend, batch, threads):
    engine = bind(program, len(tokens), backend, threads=threads)[1]
    state, batch = engine.new_state(), min(batch, engine.batch)
    parts = {at: tokens[at : at + batch] for at in range(0, len(tokens), batch)}
    logits = np.concatenate([engine.step([Span(state, at, part, len(part))]) for at, part in parts.items()])
    engine.close()
    return logits


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("-f", "--file", required=True, type=Path, help="UTF-8 text")
    parser.add_argument("-n", "--tokens", type=int, default=512, help="how many of its tokens to use")
    parser.add_argument("-b", "--batch", type=int, default=512, help="tokens a step, for both contenders")
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("--backend", choices=["cpu", "vulkan"], default="cpu")
    options = parser.parse_args()
    text = options.file.read_text("utf-8-sig")

    print("| File | Matrix types | minillm | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for path in options.models:
        file = read_gguf(path)
        tokenizer = Tokenizer.from_metadata(file.metadata)
        tokens = tokenizer.encode(text, bos=tokenizer.add_bos)[: options.tokens]
        program = build_program(read_spec(file), file, len(tokens))
        baseline = our_logits(program, tokens, "reference", len(tokens), options.threads)
        ours = mean_divergence(baseline, our_logits(program, tokens, options.backend, options.batch, options.threads))
        theirs = mean_divergence(baseline, peer_logits(path, tokens, len(tokens), options.batch, options.threads))
        types = ", ".join(sorted({weights.type.name for weights in program.matrices}))
        print(f"| {path.stem} | {types} | {ours:.2e} | {theirs:.2e} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
