"""What a command prints. Text from a file or a model never drives the terminal."""

import re
import sys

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
