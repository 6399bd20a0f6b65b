"""A prompt with a place for some of a row's cells."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.tables.cells import text_of
from minillm.tables.table import matching

# `str.format` would read the dots, colons and digits of a column's name as its own syntax.
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


class Filled(NamedTuple):
    text: str
    cells: list[range]  # where they lie in it


class RowPrompt:
    def __init__(self, source: str, columns: Sequence[str] = ()) -> None:
        """Once a table's `columns` are known, the prompt's are spelled as those are."""
        self._parts = [(part, _column(part, columns)) for part in _BRACES.split(source)]
        self.columns = [*dict.fromkeys(column for _, column in self._parts if column is not None)]
        if not self.columns:
            raise InputError('the prompt (-p) names no column; put one in single braces, as in "Summarise: {review}"')

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        return all(column in row and not text_of(row[column]).strip() for column in self.columns)

    def fill(self, row: Mapping[str, Any]) -> Filled:
        text, cells = "", []
        for part, column in self._parts:
            if column is None:
                text += part[0] if part in ("{{", "}}") else part
            elif column in row:
                cell = text_of(row[column])
                cells.append(range(len(text), len(text) + len(cell)))
                text += cell
            else:
                raise InputError(f"it has no {column!r:.100}")
        return Filled(text, cells)


def _column(part: str, columns: Sequence[str]) -> str | None:
    if len(part) <= 2 or not _BRACES.fullmatch(part):
        return None
    name = part[1:-1].strip()
    return next(iter(matching(name, columns)), name)
