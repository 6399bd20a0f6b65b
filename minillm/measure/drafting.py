"""What guesses gain on real text. Random tokens would tell nothing, since no draft can guess them."""

from collections.abc import Iterator, Sequence
from typing import Any

from minillm.progress import track
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime

PROMPTS = {
    "prose": [
        "Write a story about a lighthouse keeper who finds a map.",
        "Explain why the seasons change.",
        "Write a letter to a friend about a journey by train.",
        "Describe a market in a mountain village.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists, with a docstring and tests.",
        "Write a C function that reverses a linked list.",
        "Write a JavaScript class for a least-recently-used cache.",
        "Write a Python script that counts the words in each file of a folder.",
    ],
}


def speculation_rows(runtime: Runtime, tokens: int, repetitions: int) -> Iterator[dict[str, Any]]:
    for task, prompts in PROMPTS.items():
        turns = [(prompts[turn % len(prompts)], {"max_tokens": tokens, "seed": turn}) for turn in range(repetitions)]
        yield {"n_threads": runtime.backend.threads, "test": f"{task} tg{tokens}"} | compare(runtime, turns)


def compare(runtime: Runtime, turns: Sequence[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """For prompts with their options: tokens a second with guesses and without, which must give the same text."""
    pairs = [_both_ways(runtime, *turn) for turn in track(turns, "Generating")]
    tokens = sum(len(plain.tokens) - 1 for plain, _ in pairs)
    plain, fast = (max(sum(each.generation_seconds for each in side), 1e-9) for side in zip(*pairs, strict=True))
    guessed, accepted = sum(each.guessed for _, each in pairs), sum(each.accepted for _, each in pairs)
    return {"plain_ts": tokens / plain, "speculative_ts": tokens / fast, "ratio": plain / fast} | {
        "guessed": guessed,
        "accepted": accepted,
    }


def _both_ways(runtime: Runtime, text: str, options: dict[str, Any]) -> list[Request]:
    """A machine's speed drifts by more than is being measured, so the two take turns token by token."""
    prompt = (
        runtime.template.encode([{"role": "user", "content": text}]) if runtime.chat_template else runtime.encode(text)
    )
    settings = (runtime.defaults.updated(options | {"speculate": flag}) for flag in (False, True))
    both = [runtime.request(list(prompt), each) for each in settings]
    while running := [each for each in both if not each.finish_reason]:
        next(runtime.stream(min(running, key=lambda each: len(each.tokens))), None)
    for each in both:
        if each.error:
            raise each.error
    assert both[0].tokens == both[1].tokens, "speculation changed the text"
    return both
