"""Record llama.cpp's logits for the small models of tests/arch/cases.py. Needs llama-cpp-python.

Run it from the checkout: python -m tools.record_logits

Only a sample of the logits is kept, so this also prints the reference backend's error over all of them.
"""

import json
import tempfile

import numpy as np

from minillm.backends import bind
from tests.arch.cases import (
    CASES,
    CONTEXT,
    POOLED,
    RECORDED,
    SAMPLE,
    TEXTS,
    TOKENS,
    case_model,
    pool,
    program_of,
    run,
    worst_error,
)
from tools.peer import VERSION, peer_logits, peer_rows


def main():
    recorded = {"made by": f"tools/record_logits.py with {VERSION}"}
    print(f"{'worst relative error':24} {'batched':>8} {'single':>8}")
    for name in CASES:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = case_model(folder, name)
            batched, single = (peer_logits(path, TOKENS, CONTEXT, batch) for batch in (len(TOKENS), 1))
            ours = run(bind(program_of(path), CONTEXT, "reference")[1], len(TOKENS))
        print(f"{name:24} {worst_error(ours, batched):8.3%} {worst_error(ours, single):8.3%}", flush=True)
        recorded[name] = [[float(f"{logit:.4g}") for logit in row] for row in batched[SAMPLE]]
    for name in POOLED:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = case_model(folder, name)
            ours = pool(bind(program_of(path), CONTEXT, "reference")[1])
            theirs = peer_rows(path, TEXTS, ours.shape[1], "ranking" in name)
        if name == "qwen3-ranking":  # llama.cpp gives the softmax of the two logits
            ours = np.exp(ours) / np.exp(ours).sum(axis=1, keepdims=True)
        print(f"{name:24} {worst_error(ours, theirs):8.3%}", flush=True)
        recorded[name] = [[float(f"{value:.4g}") for value in row] for row in theirs[:, ::4]]
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
