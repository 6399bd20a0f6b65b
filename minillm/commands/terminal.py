"""Text into and out of a command."""

import re
import sys
from pathlib import Path

from minillm.errors import InputError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, so that a model or a file cannot send commands to the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Write to stdout now. A pipe or a file gets the text exactly."""
    print(printable(text.replace("\r", "")) if sys.stdout.isatty() else text, end="", flush=True)


def read_text(path: Path | None) -> str:
    """A file's text, or stdin's, without a byte-order mark and with plain line ends."""
    data = sys.stdin.buffer.read() if path is None else path.read_bytes()
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path or 'stdin'} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
