"""Whether a vision model's prompt ids are transformers', and how far minillm's and llama.cpp's answers are from its.

    python -m tools.check_images HuggingFaceTB/SmolVLM-256M-Instruct -q "Describe this image." -f a.jpg b.png

It needs torch, torchvision, transformers and llama-cpp-python. Both runtimes get the files that minillm converts, and
are fed transformers' own answer a token at a time.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from minillm.hub.projectors import find_projector
from minillm.hub.sources import resolve
from minillm.images.messages import read_images
from minillm.runtime.chat import prepare_chat
from minillm.runtime.options import LoadOptions
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from tools.accuracy import mean_divergence
from tools.peer_images import LlamaCpp, Transformers


def our_logits(runtime, data, question, answer):
    """With the prompt's ids."""
    messages = read_images([{"role": "user", "content": question, "images": [data]}])
    turn = prepare_chat(runtime, messages, Settings(max_tokens=len(answer), speculate=False))
    request, rows = runtime.request(list(turn.prompt), turn.settings, turn.chunks), []

    def forced(logits):
        rows.append(logits.copy())
        request.take(token := answer[len(rows) - 1])
        return token

    request.choose = forced
    list(runtime.stream(request))
    return turn.prompt, np.array(rows)


def pooled(rows):
    """Each token counts alike. The ratio's 95% interval is from resampling the images."""
    tokens, sums = rows[:, 0].sum(), rows[:, :1] * rows[:, 1:]
    own, other = sums.sum(axis=0) / tokens
    again = np.random.default_rng(0).choice(sums, (2000, len(sums))).sum(axis=1)
    low, high = np.quantile(again[:, 0] / again[:, 1], [0.025, 0.975])
    return f"{tokens:.0f} | {own:.2e} | {other:.2e} | {own / other:.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository")
    parser.add_argument("-q", "--question", required=True)
    parser.add_argument("-f", "--files", required=True, type=Path, nargs="+", help="upright RGB images")
    parser.add_argument("--types", nargs="+", default=["Q8_0"])
    parser.add_argument("-n", "--tokens", type=int, default=96, help="the most of each answer")
    parser.add_argument("-t", "--threads", type=int, default=1)
    parser.add_argument("--resizer", choices=["torchvision", "pil"], default="torchvision", help="for transformers")
    options = parser.parse_args()

    question, oracle = options.question, Transformers(options.repository, options.threads, options.resizer)
    before, after = oracle.prompt(question).split(oracle.processor.image_token)
    cases = [(file, *oracle.answer(file.read_bytes(), question, options.tokens)) for file in options.files]
    print("| Image | Type | Same prompt ids | Tokens | minillm | llama.cpp | Ratio |\n|---|---|---|--:|--:|--:|--:|")
    for type_name in options.types:
        path, rows = resolve(f"{options.repository}:{type_name}"), []
        peer = LlamaCpp(path, find_projector(path), options.threads)
        with closing(Runtime(path, LoadOptions("cpu", options.threads))) as runtime:
            for file, prompt, answer, expected in cases:
                ids, ours = our_logits(runtime, data := file.read_bytes(), question, answer)
                theirs = np.array([peer.ask(before, data, after), *map(peer.then, answer[:-1])])
                own, other = mean_divergence(expected, ours), mean_divergence(expected, theirs)
                rows.append((len(answer), own, other))
                figures = f"{len(answer)} | {own:.2e} | {other:.2e} | {own / other:.2f}"
                print(f"| {file.name} | {type_name} | {ids == prompt} | {figures} |", flush=True)
        print(f"| All | {type_name} | | {pooled(np.array(rows))} |", flush=True)


if __name__ == "__main__":
    main()
