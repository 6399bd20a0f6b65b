"""What a command prints. Text from a file or a model never drives the terminal."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from minillm.runtime.request import Request
    from minillm.runtime.runtime import Runtime

# C0 and C1 controls but tab and newline; the overrides that reorder a line; surrogates, which cannot be written.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with each control character written out, as in `\x1b`. Newlines and tabs stay.

    It works character by character, so it can be applied to each part of a stream.
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write to stdout now. A pipe or a file gets the text exactly."""
    print(printable(text.replace("\r", "")) if sys.stdout.isatty() else text, end="", flush=True)


def stream(runtime: "Runtime", request: "Request") -> None:
    """Print an answer as it comes, and then its speed."""
    try:
        for piece in runtime.scheduler.stream(request):
            show(piece)
    finally:
        if request.text and not request.text.endswith("\n"):
            show("\n")
    count = len(request.tokens)
    if request.finish_reason == "length" and request.prompt_tokens + count == runtime.context:
        note(f"stopped: the context of {runtime.context} tokens is full; raise it with -c")
    computed, cached = request.prompt_tokens - request.cached_tokens, request.cached_tokens
    # The first token comes from the prompt's step.
    note(
        f"prompt: {computed} tokens{_rate(computed, request.prompt_seconds)}{f', {cached} reused' if cached else ''}"
        f" | generation: {count} tokens{_rate(count - 1, request.generation_seconds)}"
    )


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if seconds else ""


def installed_version() -> str | None:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name="minillm")), None)
