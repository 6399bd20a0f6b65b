"""Rows as a Markdown table, JSON or CSV."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from minillm.tables.cells import inert

Rows = Sequence[Mapping[str, Any]]


def markdown(rows: Rows) -> str:
    """Columns of numbers are aligned to the right."""
    cells = [[" ".join(str(cell).replace("|", "\\|").split()) for cell in row.values()] for row in rows]
    columns = []
    for column in zip(rows[0], *cells, strict=True):
        width = max(3, *map(len, column))
        numeric = all(cell[:1].isdigit() or not cell for cell in column[1:])
        head, *body = (cell.rjust(width) if numeric else cell.ljust(width) for cell in column)
        columns.append([head, "-" * (width - 1) + (":" if numeric else "-"), *body])
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))


def as_json(rows: Rows) -> str:
    return json.dumps(rows, indent=2) + "\n"


def as_csv(rows: Rows) -> str:
    """Lists are left out. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    out = io.StringIO()
    names = [name for name, value in rows[0].items() if not isinstance(value, list)]
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([inert(row[name]) if isinstance(row[name], str) else row[name] for name in names] for row in rows)
    return out.getvalue()
