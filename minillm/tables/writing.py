"""The rows of an output, with their answers, as lines of a file and back."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minillm.errors import InputError
from minillm.tables.cells import copied, inert, text_of
from minillm.tables.records import Dialect, Record, delimited, objects
from minillm.tables.table import DELIMITERS, Kind, unused_name
from minillm.text.files import Line

Cells = dict[str, Any]


class JsonRows:
    def __init__(self, columns: list[str], added: list[str]) -> None:
        self.columns, self.added = columns, added  # the input's, and the answer's

    def header(self) -> str:
        return ""

    def cells(self, row: Record, values: Sequence[Any] = ()) -> Cells:
        """As `read` would give them back."""
        return row.cells | dict(zip(self.added, values or [None] * len(self.added), strict=True))

    def line(self, cells: Cells) -> str:
        """Half of a surrogate pair can be written only as an escape."""
        return json.dumps(cells, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"

    def read(self, lines: Iterable[Line], first: Line) -> Iterator[Record]:
        return objects(lines)


class DelimitedRows(JsonRows):
    def __init__(self, columns: list[str], added: list[str], delimiter: str) -> None:
        super().__init__(columns, added)
        self._delimiter, self._names = delimiter, columns + added
        self._header = {name: copied(text_of(name)) for name in self._names}

    def header(self) -> str:
        return self.line(self._header)

    def cells(self, row: Record, values: Sequence[Any] = ()) -> Cells:
        given = super().cells(row, values)
        return {name: (inert if name in self.added else copied)(text_of(given.get(name))) for name in self._names}

    def line(self, cells: Cells) -> str:
        out = io.StringIO()
        csv.writer(out, delimiter=self._delimiter, lineterminator="\n").writerow(cells[name] for name in self._names)
        return out.getvalue()

    def read(self, lines: Iterable[Line], first: Line) -> Iterator[Record]:
        """A spreadsheet may have saved them with its own delimiter."""
        start = first.text().lstrip('"').removeprefix(self._header[self._names[0]].replace('"', '""')).lstrip('"')[:1]
        rows = delimited(lines, Dialect(start if start in [*DELIMITERS] else self._delimiter))
        if (header := next(rows, None)) and header.cells != [*self._header.values()]:
            raise InputError(f"its columns are not {self.header().strip()[:200]}")
        for row in rows:
            if len(row.cells) != len(self._names):
                raise InputError(f"line {row.line} has {len(row.cells)} cells, and the header {len(self._names)}")
            yield row._replace(cells=dict(zip(self._names, row.cells, strict=True)))


def rows_of(kind: Kind, columns: list[str], answers: list[str]) -> JsonRows:
    """An answer never takes the place of one of the input's columns."""
    added: list[str] = []
    for name in answers:
        added.append(unused_name(name, {*columns, *added, *answers}) if name in columns else name)
    return (
        JsonRows(columns, added) if kind == "jsonl" else DelimitedRows(columns, added, "\t" if kind == "tsv" else ",")
    )
