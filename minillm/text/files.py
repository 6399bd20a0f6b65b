"""Reads users' files, whole or a line at a time. This is the one place where their bytes become text."""

import codecs
import io
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from os import PathLike
from typing import NamedTuple

from minillm.errors import ContextError, InputError
from minillm.files.kinds import binary_kind

_READ_BYTES = 1 << 18


def name_of(path: str | PathLike[str]) -> str:
    return "standard input" if str(path) == "-" else str(path)


def read_chunks(path: str | PathLike[str]) -> Iterator[bytes]:
    """The bytes of a file, or of standard input for "-", as they come."""
    if str(path) == "-" and sys.stdin is None:
        raise InputError("standard input is closed")
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else open(path, "rb") as file:
        yield from iter(lambda: file.read1(_READ_BYTES), b"")  # type: ignore[union-attr]


def text_chunks(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The same chunks, unless the first shows that the file is of another kind."""
    for head in islice(chunks, 1):
        if kind := binary_kind(head):
            raise InputError(f"{name} is {kind.description}, not text")
        yield head
    yield from chunks


def decode(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """UTF-8, without its byte-order mark."""
    try:
        for text in codecs.iterdecode(chunks, "utf-8-sig"):
            if "\0" in text:
                raise InputError(f"{name} is not UTF-8 text: it has a NUL character; save it as UTF-8")
            yield text
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise InputError(f"{name} is not UTF-8 text: it has the byte 0x{byte:02X}; save it as UTF-8") from None


def read_text(path: str | PathLike[str], longest: float = math.inf) -> str:
    return text_of(read_chunks(path), name_of(path), longest)


def text_of(chunks: Iterator[bytes], name: str, longest: float) -> str:
    """With LF line ends. Reading ends with a `ContextError` as soon as there are more than `longest` characters."""
    held = io.StringIO()
    for text in decode(text_chunks(chunks, name), name):
        held.write(text)
        if held.tell() > longest:
            raise ContextError(f"{name} is too long")
    return io.StringIO(held.getvalue(), newline=None).read()


class Line(NamedTuple):
    number: int  # from 1
    raw: bytes
    cut: bool  # it was too long, and `raw` is only its start, which may end inside a character

    def text(self) -> str:
        parts = decode([self.raw], f"line {self.number}")
        return next(parts, "") if self.cut else "".join(parts)


def read_lines(path: str | PathLike[str], longest: int) -> Iterator[tuple[list[Line], int]]:
    """The lines that have come so far, and the bytes read for them. "-" is standard input.

    It never waits for more while it holds a whole line, nor for the end of one over `longest` bytes.
    Only LF ends a line, as for `wc` and `paste`, so that results can be matched with lines by number.
    """
    count, held, skipping = 0, b"", False
    for data in chain(text_chunks(read_chunks(path), name_of(path)), [b""]):
        *raws, held = (held + data).split(b"\n")
        if skipping:
            raws, held, skipping = raws[1:], held if raws else b"", not raws
        if len(held.removesuffix(b"\r")) > longest or (held and not data):
            if not (count or raws) and b"\r" in held.rstrip(b"\r"):
                raise InputError(f"the lines of {name_of(path)} end in CR alone; save it with LF or CRLF line ends")
            raws, held, skipping = [*raws, held], b"", True
        raws = [raw.rstrip(b"\r") for raw in raws]
        yield [Line(at, raw[:longest], len(raw) > longest) for at, raw in enumerate(raws, count + 1)], len(data)
        count += len(raws)
