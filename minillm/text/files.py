"""Reads prompt and template files."""

import io
import sys
from os import PathLike
from pathlib import Path

from minillm.errors import InputError


def read_text(path: str | PathLike[str]) -> str:
    """The text of a UTF-8 file, or of standard input for "-", without a byte-order mark and with LF line ends."""
    piped = str(path) == "-"
    if piped and sys.stdin is None:
        raise InputError("standard input is closed")
    data = sys.stdin.buffer.read() if piped else Path(path).read_bytes()
    try:
        if (at := data.find(0)) >= 0:  # UTF-16 with no byte-order mark is often valid UTF-8, but no text holds NUL
            raise UnicodeDecodeError("utf-8", data, at, at + 1, "NUL")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{'standard input' if piped else path} is not UTF-8 text: "
            f"line {line} has the byte 0x{error.object[error.start]:02X}; save it as UTF-8"
        ) from None
