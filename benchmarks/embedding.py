"""Texts embedded a second, tokenizing included, by minillm and its peers taking turns.

    python benchmarks/embedding.py model-q8_0.gguf --repository user/repo --onnx model_quantized.onnx

llama-cpp-python is always a peer. `--repository` adds sentence-transformers, and `--onnx` ONNX Runtime, which takes its
tokenizer from there. Each peer runs at the best of several settings. Run nothing else meanwhile.

`--lines 10000,100000` instead sends so many lines through `minillm embed`, for its time and its peak memory.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import minillm
from minillm.commands.tables import markdown

Embed = Callable[[list[str]], np.ndarray]
BATCHES = (1, 4, 16, 32)


def passages(tokenizer: minillm.Tokenizer, longest: int) -> Iterator[str]:
    """Runs of words from Python's own manual, evenly from 10 to `longest` tokens with the two that frame them."""
    words, rng = (
        [word for topic in sorted(topics) for word in topics[topic].split() if word.isalpha()],
        random.Random(0),
    )
    sizes = [len(tokenizer.encode(word)) for word in words]
    while True:
        first = stop = rng.randrange(len(words) - longest)
        room = rng.randint(10, longest) - 2
        while (room := room - sizes[stop]) >= 0:
            stop += 1
        yield " ".join(words[first:stop])


def llama_cpp_settings(options: argparse.Namespace) -> Iterator[Embed]:
    from llama_cpp import Llama

    threads = {"n_threads": options.threads, "n_threads_batch": options.threads}
    for size, flash in product((256, 512), (False, True)):
        settings = {"n_ctx": 512, "n_batch": size, "n_ubatch": size, "flash_attn": flash}
        llama = Llama(options.model, embedding=True, verbose=False, **threads, **settings)
        yield lambda texts, llama=llama: np.array(llama.embed(texts))


def sentence_transformers_settings(options: argparse.Namespace) -> Iterator[Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(options.threads)
    model = SentenceTransformer(options.repository, device="cpu")
    return (partial(model.encode, batch_size=size) for size in BATCHES)


def onnx_settings(options: argparse.Namespace) -> Iterator[Embed]:
    """Texts are sorted by their tokens, so that a batch has the least padding."""
    import onnxruntime
    from transformers import AutoTokenizer

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(options.onnx, settings)
    tokenizer = AutoTokenizer.from_pretrained(options.repository).backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(size: int, texts: list[str]) -> np.ndarray:
        ids = [each.ids for each in tokenizer.encode_batch(texts)]
        order, vectors = np.argsort([len(each) for each in ids]), []
        for first in range(0, len(order), size):
            batch = [ids[index] for index in order[first : first + size]]
            padded = np.array([each + [0] * (len(batch[-1]) - len(each)) for each in batch])
            mask = (np.arange(padded.shape[1]) < np.array([[len(each)] for each in batch])).astype(np.int64)
            rows = session.run(None, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})[0]
            vectors.append((mask[:, None].astype(np.float32) @ rows)[:, 0])
        return np.concatenate(vectors)[np.argsort(order)]

    return (partial(embed, size) for size in BATCHES)


def speed(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.2)  # for the last contender's threads to stop spinning
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


def compare(model: minillm.Model, options: argparse.Namespace) -> list[dict]:
    texts = list(islice(passages(model.tokenizer, options.longest), options.texts))
    peers = {"llama-cpp-python": llama_cpp_settings}
    peers |= {"sentence-transformers": sentence_transformers_settings} if options.repository else {}
    peers |= {"ONNX Runtime": onnx_settings} if options.onnx else {}
    contenders: dict[str, Embed] = {"minillm": model.embed}
    for name, settings in peers.items():
        warmed = [each for each in settings(options) if len(each(texts[:8]))]
        contenders[name] = max(warmed, key=lambda each: speed(each, texts))
    own = model.embed(texts[:32])
    rounds = [{name: speed(each, texts) for name, each in contenders.items()} for _ in range(options.repetitions)]
    return [
        {
            "": name,
            "texts/s": f"{statistics.median(each[name] for each in rounds):.1f}",
            "minillm's ratio": f"{statistics.median(each['minillm'] / each[name] for each in rounds):.2f}x",
            "least cosine with minillm": f"{least_cosine(own, embed(texts[:32])):.4f}",
        }
        for name, embed in contenders.items()
    ]


def least_cosine(units: np.ndarray, vectors: np.ndarray) -> float:
    return ((units * vectors).sum(axis=1) / np.linalg.norm(vectors, axis=1)).min()


def scale(model: minillm.Model, count: int, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        with open(path := Path(folder, "lines.txt"), "w", encoding="utf-8") as file:
            file.writelines(f"{text}\n" for text in islice(passages(model.tokenizer, options.longest), count))
        command = [sys.executable, "-m", "minillm", "embed", options.model, "-f", path, "-t", str(options.threads)]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            vectors, (*_, usage) = sum(1 for _ in process.stdout), os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    return {"lines": count, "vectors": vectors, "seconds": f"{seconds:.1f}", "peak MiB": usage.ru_maxrss // 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--repository", help="the same model as a sentence-transformers name or folder")
    parser.add_argument("--onnx", help="the same model as an ONNX file")
    parser.add_argument("--lines", type=lambda text: list(map(int, text.split(","))), default=[])
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--longest", type=int, default=200, help="the most tokens in a text")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repetitions", type=int, default=7)
    options = parser.parse_args()
    with minillm.load(options.model, backend="cpu", threads=options.threads) as model:
        print(markdown([scale(model, count, options) for count in options.lines] or compare(model, options)))


if __name__ == "__main__":
    main()
