"""Many clients for a long time, over every protocol, with grammars, long prompts and disconnects.

    python benchmarks/load.py [MODEL]

It fails if a finished answer differs from its solo run. It reports the longest wait inside a stream, and the memory.
"""

import json
import random
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice, pairwise, product
from pydoc_data.topics import topics
from typing import Annotated, Any

import numpy as np
import psutil
import typer
from serving import serving

Json = dict[str, Any]
Call = tuple[str, Json]

SCHEMA = {"type": "object", "properties": {"topic": {"type": "string"}, "words": {"type": "integer"}}}
CONSTRAINTS: list[Json] = [{}, {"json_schema": SCHEMA}, {"grammar": 'root ::= "It is about " ([a-z]+ " "){20} "."'}]
PROMPT_CHARACTERS = (100, 300, 6000)
TEXT_OF: dict[str, Callable[[Json], str | None]] = {
    "/v1/chat/completions": lambda event: event["choices"][0]["delta"].get("content"),
    "/v1/completions": lambda event: event["choices"][0]["text"],
    "/v1/responses": lambda event: event.get("delta"),
    "/v1/messages": lambda event: event.get("delta", {}).get("text"),
    "/api/chat": lambda event: event["message"]["content"],
    "/api/generate": lambda event: event["response"],
}


def calls(tokens: int) -> Iterator[Call]:
    manual = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    for seed, (route, constraint, length) in enumerate(product(TEXT_OF, CONSTRAINTS, PROMPT_CHARACTERS)):
        prompt = f"{manual[6000 * seed :][:length]}\n\nWhat is that about?"
        options = {"seed": seed, **constraint}
        begun = f"{prompt}\n\nIt is about"  # without a template, a model may stop at a bare question
        text = {"prompt": begun} if route in ("/v1/completions", "/api/generate") else {}
        text = text or {"input" if "responses" in route else "messages": [{"role": "user", "content": prompt}]}
        if route.startswith("/api"):
            options = {"options": options | {"num_predict": tokens}}
        else:
            options["max_output_tokens" if "responses" in route else "max_tokens"] = tokens
        yield route, {"model": "any", "stream": True, **text, **options}


def pieces(url: str, call: Call) -> Iterator[tuple[float, str]]:
    """Each piece of text, with the time when it came. Keep-alives have none."""
    route, body = call
    with urllib.request.urlopen(url + route, json.dumps(body).encode()) as response:
        for line in response:
            data = line.removeprefix(b"data: ")
            if data.startswith(b"{") and (text := TEXT_OF[route](json.loads(data))):
                yield time.perf_counter(), text


def memory(pid: int) -> int:
    """MiB, with the grammars' process."""
    server = psutil.Process(pid)
    return sum(each.memory_info().rss for each in [server, *server.children()]) >> 20


def main(
    model: Annotated[str, typer.Argument()] = "ibm-granite/granite-4.0-350m",
    clients: int = 32,
    seconds: int = 600,
    threads: int = 2,
    tokens: int = 48,
) -> None:
    every = list(calls(tokens))
    with serving(model, threads, clients) as (url, pid):
        alone = ["".join(text for _, text in pieces(url, call)) for call in every]
        if not all(alone):
            sys.exit(f"an empty answer, from {every[alone.index('')][0]}, would prove nothing")
        end, waits, verdicts = time.perf_counter() + seconds, [], []

        def client(seed: int) -> None:
            rng = random.Random(seed)
            while time.perf_counter() < end:
                index, leaves_after = rng.randrange(len(every)), rng.choice([None, None, rng.randrange(1, 12)])
                with closing(pieces(url, every[index])) as stream:
                    received = list(islice(stream, leaves_after))
                waits.extend(later - earlier for (earlier, _), (later, _) in pairwise(received))
                verdicts.append(None if leaves_after else "".join(text for _, text in received) == alone[index])

        with ThreadPoolExecutor(clients) as pool:
            running, sizes = pool.map(client, range(clients)), []
            for _ in range(10):
                time.sleep(seconds / 10)
                sizes.append(memory(pid))
            list(running)
    right, wrong, left = map(verdicts.count, (True, False, None))
    print(f"{right} answers equal their solo runs, {wrong} differ, and {left} clients left midway")
    print("seconds between a stream's pieces (median, 99%, longest):", *np.quantile(waits, [0.5, 0.99, 1]).round(2))
    print("MiB after each tenth of the time:", *sizes)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    typer.run(main)
