"""Seconds from an image file's bytes to the first token of the answer, for minillm and its peers taking turns.

    python -m benchmarks.images HuggingFaceTB/SmolVLM-256M-Instruct photo.jpg --transformers

llama.cpp is llama-cpp-python's libmtmd on the same two files, with flash attention on or off, whichever is faster. The
models are loaded beforehand. Run nothing else meanwhile.
"""

import argparse
import io
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image

import minillm
from minillm.commands.tables import markdown
from minillm.hub.projectors import find_projector
from minillm.hub.sources import resolve
from tools.peer_images import LlamaCpp, Transformers

QUESTION = "What is this?"
Contender = Callable[[bytes], int]  # gives the length of its prompt


def timed(contender: Contender, data: bytes) -> tuple[float, int]:
    time.sleep(0.2)  # for the last contender's threads to stop spinning
    start = time.perf_counter()
    tokens = contender(data)
    return time.perf_counter() - start, tokens


def ask_minillm(model: minillm.Model, data: bytes) -> int:
    answer = model.chat([{"role": "user", "content": QUESTION, "images": [data]}], max_tokens=1)
    answer.message()
    assert answer.cached_tokens < 16  # the template's opening
    return answer.prompt_tokens


def ask_llama_cpp(peer: LlamaCpp, before: str, after: str, data: bytes) -> int:
    peer.ask(before, data, after)
    return peer.tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository", help="a Hugging Face user/repo[:QUANT] of safetensors")
    parser.add_argument("image", type=Path, help="a JPEG file")
    parser.add_argument("--transformers", action="store_true", help="time that too, in f32")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    options = parser.parse_args()

    path, threads = resolve(options.repository), options.threads
    oracle = Transformers(options.repository.partition(":")[0], threads)
    before, after = oracle.prompt(QUESTION).split(oracle.processor.image_token)
    Image.new("RGB", (64, 8)).save(strip := io.BytesIO(), "PNG")  # few tiles, to warm up with
    peers = [LlamaCpp(path, find_projector(path), threads, flash) for flash in (False, True)]
    settings = [partial(ask_llama_cpp, peer, before, after) for peer in peers]
    contenders: dict[str, Contender] = {
        "minillm": partial(ask_minillm, minillm.load(path, backend="cpu", threads=threads)),
        "llama.cpp": min(settings, key=lambda each: timed(each, strip.getvalue())),
    }
    contenders["minillm"](strip.getvalue())
    if options.transformers:
        contenders["transformers"] = lambda data: len(oracle.answer(data, QUESTION, 1)[0])
    # Decoders pass over bytes after a JPEG's end, and they keep minillm from knowing the picture again.
    files = [options.image.read_bytes() + bytes(count) for count in range(options.rounds)]
    rounds = []
    for data in files:
        rounds.append({name: timed(each, data) for name, each in contenders.items()})
        print(*(f"{name} {seconds:.2f} s" for name, (seconds, _) in rounds[-1].items()), sep=", ", file=sys.stderr)
    rows = [
        {
            "": name,
            "prompt tokens": rounds[0][name][1],
            "seconds": f"{statistics.median(each[name][0] for each in rounds):.1f}",
            "minillm's share": f"{statistics.median(each['minillm'][0] / each[name][0] for each in rounds):.2f}",
        }
        for name in contenders
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
