"""Reads a file or a pipe a line at a time, in bounded memory."""

from collections.abc import Iterator
from itertools import chain
from os import PathLike
from typing import NamedTuple

from minillm.errors import InputError
from minillm.text.files import decode, name_of, read_chunks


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
    for data in chain(read_chunks(path), [b""]):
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
