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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository")
    parser.add_argument("-q", "--question", required=True)
    parser.add_argument("-f", "--files", required=True, type=Path, nargs="+", help="upright RGB images")
    parser.add_argument("--types", nargs="+", default=["Q8_0"])
    parser.add_argument("-n", "--tokens", type=int, default=96, help="the most of each answer")
    parser.add_argument("-t", "--threads", type=int, default=1)
    options = parser.parse_args()

    question, oracle = options.question, Transformers(options.repository, options.threads)
    before, after = oracle.prompt(question).split(oracle.processor.image_token)
    print("| Image | Type | Same prompt ids | Tokens | minillm | llama.cpp | Ratio |\n|---|---|---|--:|--:|--:|--:|")
    for file in options.files:
        prompt, answer, expected = oracle.answer(data := file.read_bytes(), question, options.tokens)
        for type_name in options.types:
            path = resolve(f"{options.repository}:{type_name}")
            with closing(Runtime(path, LoadOptions("cpu", options.threads))) as runtime:
                ids, ours = our_logits(runtime, data, question, answer)
            peer = LlamaCpp(path, find_projector(path), options.threads)
            theirs = np.array([peer.ask(before, data, after), *map(peer.then, answer[:-1])])
            own, other = mean_divergence(expected, ours), mean_divergence(expected, theirs)
            figures = f"{len(answer)} | {own:.2e} | {other:.2e} | {own / other:.2f}"
            print(f"| {file.name} | {type_name} | {ids == prompt} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
