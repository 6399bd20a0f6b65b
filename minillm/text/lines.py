"""Reads a file or a pipe a line at a time, in bounded memory."""

import codecs
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from os import PathLike
from typing import NamedTuple

from minillm.errors import InputError

_READ_BYTES = 1 << 18
# Bytes that were not UTF-8, and NUL: UTF-16 with no byte-order mark is often valid UTF-8, but no text holds NUL.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Line(NamedTuple):
    number: int  # from 1
    raw: str
    cut: bool  # it was too long, and `raw` is only its start

    def text(self) -> str:
        if found := _NOT_TEXT.search(self.raw):
            byte = ord(found[0]) & 0xFF
            raise InputError(f"line {self.number} is not UTF-8 text: it has the byte 0x{byte:02X}; save it as UTF-8")
        return self.raw


def read_lines(path: str | PathLike[str], longest: int) -> Iterator[tuple[list[Line], int]]:
    """The lines that have come so far, and the bytes read for them. "-" is standard input.

    It never waits for more while it holds a whole line, nor for the end of one over `longest` characters.
    Only LF ends a line, as for `wc` and `paste`, so that results can be matched with lines by number.
    """
    piped = str(path) == "-"
    if piped and sys.stdin is None:
        raise InputError("standard input is closed")
    decoder = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    count, held, skipping, more = 0, "", False, True
    with nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file:
        while more:
            more = bool(data := file.read1(_READ_BYTES))  # type: ignore[union-attr]
            *texts, held = (held + decoder.decode(data, final=not more)).split("\n")
            if skipping:
                texts, held, skipping = texts[1:], held if texts else "", not texts
            if len(held.removesuffix("\r")) > longest or (held and not more):
                if not (count or texts) and "\r" in held.rstrip("\r"):
                    name = "standard input" if piped else path
                    raise InputError(f"the lines of {name} end in CR alone; save it with LF or CRLF line ends")
                texts, held, skipping = [*texts, held], "", True
            texts = [text.rstrip("\r") for text in texts]
            yield [Line(at, text[:longest], len(text) > longest) for at, text in enumerate(texts, count + 1)], len(data)
            count += len(texts)
