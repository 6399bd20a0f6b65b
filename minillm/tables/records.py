"""The records of a CSV, TSV or JSON Lines file, one at a time."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.text.files import Line

MOST_BYTES = 1 << 24  # in a row


class Record(NamedTuple):
    line: int  # where it starts
    size: int  # in bytes
    cells: Any  # a list, until the columns are known; then by their names


class Dialect(NamedTuple):
    delimiter: str
    skipinitialspace: bool = False
    quoting: int = csv.QUOTE_MINIMAL


class QuoteError(InputError):
    """A quoted cell does not end as it should."""

    is_at_end = False


def lines_of(path: Path) -> Iterator[Line]:
    """Each with its end, as LF. Spreadsheets end rows with CRLF, or on a Mac with CR, and lines in a cell with LF."""
    with path.open(encoding="latin-1") as file:  # which keeps every byte, for `Line` to decode
        for number, raw in enumerate(iter(lambda: file.readline(MOST_BYTES + 1), ""), 1):
            line = Line(number, raw.encode("latin-1"), len(raw) > MOST_BYTES)
            if line.cut:
                line.text()  # it may be no text at all
                raise _too_long(number)
            yield line


def delimited(lines: Iterable[Line], dialect: Dialect) -> Iterator[Record]:
    """Those that are not empty."""
    first, size, is_read = 1, 0, False

    def texts() -> Iterator[str]:
        nonlocal size, is_read
        for line in lines:
            if (size := size + len(line.raw)) > MOST_BYTES:
                raise _too_long(first)
            yield line.text()
        is_read = True

    csv.field_size_limit(max(MOST_BYTES, csv.field_size_limit()))
    reader = csv.reader(texts(), strict=True, **dialect._asdict())
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(first, size, cells)
            first, size = reader.line_num + 1, 0
    except csv.Error:
        error = QuoteError(
            f"line {first} has a cell that opens with a quotation mark and does not end with one; "
            'put that cell in quotation marks, and double those inside it, as in """Great"" he said"'
        )
        error.is_at_end = is_read
        raise error from None


def objects(lines: Iterable[Line]) -> Iterator[Record]:
    for line in lines:
        if not (text := line.text().strip()):
            continue
        try:
            cells = json.loads(text)
        except (ValueError, RecursionError):
            cells = None
        if not isinstance(cells, dict):
            raise InputError(f'line {line.number} is not a JSON object; give each row a line, as {{"review": "Good"}}')
        yield Record(line.number, len(line.raw), cells)


def _too_long(number: int) -> InputError:
    return InputError(f"the row at line {number} has over {MOST_BYTES:,} bytes")
