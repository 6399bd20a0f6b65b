"""Reads prompt and template files."""

import codecs
import io
import math
import sys
from contextlib import nullcontext
from os import PathLike

from minillm.errors import ContextError, InputError

_READ_BYTES = 1 << 18


def read_text(path: str | PathLike[str], longest: float = math.inf) -> str:
    """The text of a UTF-8 file, or of standard input for "-", without a byte-order mark and with LF line ends.

    Reading ends with a `ContextError` as soon as there are more than `longest` characters.
    """
    piped = str(path) == "-"
    if piped and sys.stdin is None:
        raise InputError("standard input is closed")
    name, text, more = "standard input" if piped else path, io.StringIO(), True
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
    with nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file:
        while more:
            more = bool(data := file.read1(_READ_BYTES))  # type: ignore[union-attr]
            try:
                if (at := data.find(0)) >= 0:  # UTF-16 with no byte-order mark is often valid UTF-8, but holds NUL
                    raise UnicodeDecodeError("utf-8", data, at, at + 1, "NUL")
                text.write(decoder.decode(data, final=not more))
            except UnicodeDecodeError as error:
                line = text.getvalue().count("\n") + error.object.count(b"\n", 0, error.start) + 1
                raise InputError(
                    f"{name} is not UTF-8 text: line {line} has the byte 0x{error.object[error.start]:02X}; "
                    "save it as UTF-8 plain text"
                ) from None
            if text.tell() > longest:
                raise ContextError(f"{name} is too long")
    return text.getvalue()
