"""How far minillm and llama.cpp each are from a GGUF file's own weights run in floating point.

Run it from the checkout, with llama-cpp-python installed: python -m tools.accuracy MODEL... -f TEXT...

The baseline is the reference backend: the gguf package's dequantised weights, in float64 arithmetic.
"""

import argparse
from pathlib import Path

import numpy as np

from minillm.arch import build_program, read_spec
from minillm.backends import bind
from minillm.backends.spans import Span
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


def divergences(path, text, options):
    """For each cache type, minillm's and llama.cpp's."""
    file = read_gguf(path)
    tokens = Tokenizer(file.metadata).encode(text, bos=True)[: options.tokens]
    spec, batch, threads, found = read_spec(file), options.batch, options.threads, []
    baseline = our_logits(build_program(spec, file), tokens, "reference", len(tokens), threads)
    for cache_type in options.cache_type:
        ours = our_logits(build_program(spec, file, cache_type), tokens, options.backend, batch, threads)
        theirs = peer_logits(path, tokens, len(tokens), batch, threads, cache_type)
        found.append([mean_divergence(baseline, logits) for logits in (ours, theirs)])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("-f", "--file", required=True, type=Path, nargs="+", help="UTF-8 texts")
    parser.add_argument("--cache-type", default=["f16"], nargs="+", choices=["f16", "q8_0"], help="for both contenders")
    parser.add_argument("-n", "--tokens", type=int, default=512, help="how many of its tokens to use")
    parser.add_argument("-b", "--batch", type=int, default=512, help="tokens a step, for both contenders")
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("--backend", choices=["cpu", "vulkan"], default="cpu")
    options = parser.parse_args()

    print("| File | Cache | minillm | llama.cpp | Ratio | Each text's ratio |\n|---|---|---|---|---|---|")
    for path in options.models:
        by_text = np.array([divergences(path, text.read_text("utf-8-sig"), options) for text in options.file])
        for cache_type, pairs in zip(options.cache_type, by_text.transpose(1, 0, 2), strict=True):
            (ours, theirs), each = pairs.mean(axis=0), ", ".join(f"{a / b:.2f}" for a, b in pairs)
            print(
                f"| {path.stem} | {cache_type} | {ours:.2e} | {theirs:.2e} | {ours / theirs:.2f} | {each} |", flush=True
            )


if __name__ == "__main__":
    main()
