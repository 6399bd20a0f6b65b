"""What a command prints. Text from a file or a model never drives the terminal."""

import io
import os
import re
import sys
from typing import Any

# C0 and C1 controls but tab and newline; the overrides that reorder a line; surrogates, which cannot be written.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _WholeWrites(io.FileIO):
    def write(self, data: Any) -> int:
        """The system may take only a part, as when the disk fills, and gives the reason only if asked for the rest."""
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            rest = rest[os.write(self.fileno(), rest) :]
        return size


def write_stdout_whole() -> None:
    """Make each write to a file or a pipe either complete or raise, there and then.

    Python's unbuffered stdout drops what a short write leaves, and its buffered one may fail only as the program exits.
    """
    if (usual := sys.__stdout__) and sys.stdout is usual and not usual.isatty():
        usual.flush()
        raw = _WholeWrites(usual.fileno(), "w", closefd=False)
        sys.stdout = io.TextIOWrapper(raw, usual.encoding, usual.errors, write_through=True)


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


def takes_styles() -> bool:
    """Whether stdout is a terminal that understands escape codes."""
    if not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    if sys.platform != "win32":
        return True
    from rich.console import detect_legacy_windows

    return not detect_legacy_windows()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: int) -> str:
    return "-" if not size else f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.{int(size < 1e7)}f} MB"


def installed_version() -> str | None:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name="minillm")), None)
