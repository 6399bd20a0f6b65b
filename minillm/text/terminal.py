"""Keeps text from a file or a model from driving the terminal."""

import re

# C0 and C1 controls but tab and newline; the overrides that reorder a line; surrogates, which cannot be written.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with each control character written out, as in `\x1b`. Newlines and tabs stay.

    It works character by character, so it can be applied to each part of a stream.
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
