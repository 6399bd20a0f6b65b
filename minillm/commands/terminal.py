"""What a command prints."""

import sys

from minillm.text.terminal import printable


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write to stdout now. A pipe or a file gets the text exactly."""
    print(printable(text.replace("\r", "")) if sys.stdout.isatty() else text, end="", flush=True)
