"""A user's table. All of it is checked when it is opened, so that a fault in its last row costs no work."""

import csv
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple
from unicodedata import normalize

from minillm.errors import InputError
from minillm.tables.records import Dialect, QuoteError, Record, delimited, lines_of, objects
from minillm.text.files import name_of, read_chunks

Kind = Literal["csv", "tsv", "jsonl"]
DELIMITERS = ",;\t|"
_KINDS: dict[str, Kind] = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_MOST_TITLES = 10  # rows above the header
_LISTED = 30  # columns, in an error


class Table(NamedTuple):
    path: Path
    kind: Kind
    columns: list[str]
    rows: Callable[[], Iterator[Record]]
    titles: int = 0  # rows above the header, which are left out


def kind_of(path: Path) -> Kind | None:
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f'{path}: a table must be CSV, TSV or JSON Lines; in a spreadsheet, the type is "CSV UTF-8"')
    return _KINDS.get(path.suffix.lower())


def matching(name: str, columns: Sequence[str]) -> list[str]:
    """The columns that a prompt may mean. Capitals and the encoding of accents count only if they tell two apart."""
    folded = normalize("NFKC", name).casefold()
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if normalize("NFKC", column).casefold() == folded]


def unused_name(name: str, taken: Container[str]) -> str:
    number, found = 1, name
    while found in taken:
        number += 1
        found = f"{name}_{number}"
    return found


@contextmanager
def open_table(path: Path, wanted: Sequence[str]) -> Iterator[Table]:
    """It must have the `wanted` columns. A pipe is copied to a file, since a table is read more than once."""
    kind, name = kind_of(path), name_of(path)
    with TemporaryDirectory(prefix="minillm-") as folder:
        if str(path) == "-" or not path.is_file():
            with (copy := Path(folder, "rows")).open("wb") as stream:
                stream.writelines(read_chunks(path))
            path = copy
        try:
            if not (first := next(filter(None, (line.text().strip() for line in lines_of(path))), "")):
                raise InputError("it is empty")
            is_json = kind == "jsonl" or (not kind and first.startswith(("{", "[")))
            table = _of_objects(path, wanted) if is_json else _of_delimited(path, wanted)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        yield table


def _of_objects(path: Path, wanted: Sequence[str]) -> Table:
    columns = [*{key: None for row in objects(lines_of(path)) for key in row.cells}]
    _require(wanted, columns)
    return Table(path, "jsonl", columns, lambda: objects(lines_of(path)))


def _of_delimited(path: Path, wanted: Sequence[str]) -> Table:
    dialect, titles, header = _find_header(path, wanted)

    def body(dialect: Dialect) -> Iterator[Record]:
        return islice(delimited(lines_of(path), dialect), titles + 1, None)

    try:
        used = _used_columns(body(dialect), header, dialect)
    except QuoteError:
        # Databases write TSV with no quoting at all, and then every line is a whole row.
        dialect = dialect._replace(quoting=csv.QUOTE_NONE)
        if dialect.delimiter != "\t" or any(len(row.cells) != len(header) for row in body(dialect)):
            raise
        used = _used_columns(body(dialect), header, dialect)
    places: dict[str, int] = {}
    for at in sorted(used):  # a repeated name is numbered
        places[unused_name(header[at], {*places, *header}) if header[at] in places else header[at]] = at
    kind: Kind = "tsv" if dialect.delimiter == "\t" else "csv"
    return Table(path, kind, [*places], lambda: map(partial(_named, places), body(dialect)), titles)


def _named(places: dict[str, int], row: Record) -> Record:
    cells = row.cells
    return row._replace(cells={name: cells[at] if at < len(cells) else "" for name, at in places.items()})


def _find_header(path: Path, wanted: Sequence[str]) -> tuple[Dialect, int, list[str]]:
    """The dialect, the number of titles, and the names. The prompt's columns tell which delimiter is the right one."""
    found, problem = [], InputError("it is empty")
    for delimiter in _ONE_COLUMN + DELIMITERS:
        try:
            found += [(Dialect(delimiter), *each) for each in _possible_headers(path, delimiter)]
        except QuoteError as error:
            problem = error
    if not found:
        raise problem

    def fit(entry: tuple[Dialect, int, list[str]]) -> tuple[int, ...]:
        _, titles, cells = entry
        names = [*map(str.strip, cells)]
        return sum(bool(matching(name, names)) for name in wanted), -titles, len(names)

    dialect, titles, cells = max(found, key=fit)
    if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):  # typed, as in `a, "b, c"`
        dialect = dialect._replace(skipinitialspace=True)
        cells = next(islice(delimited(lines_of(path), dialect), titles, None)).cells
    _require(wanted, header := [*map(str.strip, cells)])
    return dialect, titles, header


def _possible_headers(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The first row, and the first with several cells if only titles of one cell come before that."""
    rows = delimited(lines_of(path), Dialect(delimiter))
    if not (first := next(rows, None)):
        return
    yield 0, first.cells
    with suppress(QuoteError):
        for titles, row in enumerate(islice(rows, _MOST_TITLES if _is_title(first) else 0), 1):
            if not _is_title(row):
                yield titles, row.cells
                return


def _is_title(row: Record) -> bool:
    return sum(bool(cell.strip()) for cell in row.cells) == 1


def _used_columns(rows: Iterator[Record], header: list[str], dialect: Dialect) -> set[int]:
    """Those with a name or a cell. A spreadsheet also exports the empty ones that were once touched."""
    used = {at for at, name in enumerate(header) if name}
    for row in rows:
        if any(map(str.strip, row.cells[len(header) :])):
            raise InputError(
                f"line {row.line} has {len(row.cells)} cells, and the header has {len(header)}; "
                f"put each cell that holds a {dialect.delimiter!r} in quotation marks"
            )
        used.update(at for at, cell in enumerate(row.cells) if cell.strip())
    return used


def _require(wanted: Sequence[str], columns: list[str]) -> None:
    if twice := [name for name in wanted if len(matching(name, columns)) > 1]:
        raise InputError(f"it has several columns called {twice[0]!r:.100}; rename all but one")
    if unknown := [name for name in wanted if not matching(name, columns)]:
        listed = ", ".join(f"{name!r:.60}" for name in columns[:_LISTED] if name) + ", ..." * (len(columns) > _LISTED)
        raise InputError(
            f"it has no column {unknown[0]!r:.100}, which the prompt names. Its columns are {listed}. "
            "For a brace that is only text, write {{ or }}"
        )
