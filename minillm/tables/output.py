"""A table's output file, which is also its record of what is done: a row that has an answer is not asked again.

What its cells cannot say is in a hidden file beside it. The first line there is the format's version and the run, and
each further one names a row whose answer a limit cut.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from minillm.errors import InputError
from minillm.runtime.identity import value_hash
from minillm.server.batch_identity import Run
from minillm.server.batch_output import locked
from minillm.storage import atomic
from minillm.tables.questions import Outcome
from minillm.tables.records import Record, lines_of
from minillm.tables.table import Table
from minillm.tables.writing import Cells, JsonRows

_FORMAT = {"format": "minillm-table", "version": 1}


class Stream:
    """Standard output, which keeps nothing."""

    kept = b""

    def __init__(self, rows: JsonRows, show: Callable[[str], None]) -> None:
        self._rows, self._show = rows, show

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._show(self._rows.header())
        yield

    def write(self, outcome: Outcome) -> None:
        self._show(self._rows.line(self._rows.cells(outcome.row, outcome.values)))


class Output:
    def __init__(self, path: Path, table: Table, rows: JsonRows, run: Run) -> None:
        self._path, self._table, self._rows, self._run = path, table, rows, run
        self._notes = path.resolve().with_name(f".{path.resolve().name}.minillm")
        self.kept = bytearray()  # for each of the input's rows, whether it had its answer before this run

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Answers are appended as they come. If that leaves the rows out of order, they are sorted at the end."""
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{self._path} is not a plain file; to send the rows on, leave -o out")
        with locked(self._path):
            cut = self._resume() if self._path.exists() and self._path.stat().st_size else {}
            with atomic(self._notes) as notes:
                notes.write_text("".join(map(_json_line, [_FORMAT | self._run._asdict(), *cut.items()])))
            with self._path.open("ab") as self._stream:
                self._stream.write(self._rows.header().encode() * (not self._stream.tell()))
                yield
            if b"\0\1" in self.kept:
                self._sort({}, with_unanswered=True)

    def write(self, outcome: Outcome) -> None:
        cells = self._rows.cells(outcome.row, outcome.values)
        if outcome.cut_by:
            with self._notes.open("a") as notes:
                notes.write(_json_line([value_hash(cells), outcome.cut_by]))
        self._stream.write(self._rows.line(cells).encode())
        self._stream.flush()

    def _resume(self) -> dict[str, str]:
        """Leaves the answers that this run would give again. Returns those of them that were cut, and by what."""
        earlier, cut = self._read_notes()
        if difference := self._run.difference(earlier):
            raise self._refusal(f"it holds answers from {difference}")
        raised = {"-n": self._run.most_tokens > earlier.most_tokens, "-c": self._run.context > earlier.context}
        self.kept = self._sort({key: by for key, by in cut.items() if raised.get(by)}, with_unanswered=False)
        return {key: by for key, by in cut.items() if not raised.get(by)}

    def _read_notes(self) -> tuple[Run, dict[str, str]]:
        try:
            first, *others = map(json.loads, self._notes.read_bytes().split(b"\n")[:-1])
            if first.items() >= _FORMAT.items():
                return Run(first["model"], first["flags"], int(first["max_tokens"]), int(first["context"])), dict(
                    others
                )
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            pass
        raise self._refusal(f"it exists, and no readable {self._notes.name} beside it says that minillm batch wrote it")

    def _sort(self, redone: dict[str, str], with_unanswered: bool) -> bytearray:
        """Write the file again in the input's order, and say which rows have an answer.

        Rows are matched by their cells, through a temporary database that keeps memory flat.
        """
        found = bytearray()
        with closing(sqlite3.connect("")) as store, atomic(self._path.resolve()) as temporary:
            store.executescript("CREATE TABLE answers (key, line, text); CREATE INDEX keys ON answers (key)")
            answered = (row for row in self._stored() if self._is_answered(row.cells))
            entries = ((self._key(row.cells), row.line, self._kept_line(row.cells, redone)) for row in answered)
            store.executemany("INSERT INTO answers VALUES (?, ?, ?)", entries)
            with temporary.open("wb") as stream:
                temporary.chmod(self._path.stat().st_mode)
                stream.write(self._rows.header().encode())
                for row in self._table.rows():
                    cells = self._rows.cells(row)
                    matches = store.execute("SELECT rowid, text FROM answers WHERE key = ? LIMIT 1", [self._key(cells)])
                    identity, text = matches.fetchone() or (None, "")
                    store.execute("DELETE FROM answers WHERE rowid = ?", [identity])
                    stream.write((text or self._rows.line(cells) * with_unanswered).encode())
                    found.append(bool(text))
            if line := store.execute("SELECT min(line) FROM answers").fetchone()[0]:
                problem = f"it holds answers to rows that this input lacks, such as that at its line {line}"
                raise self._refusal(problem, "remove those rows, ")
        return found

    def _stored(self) -> Iterator[Record]:
        """Without a last line that a stop left half written."""
        lines = (line for line in lines_of(self._path) if line.raw.endswith(b"\n"))
        try:
            for first in lines:
                yield from self._rows.read(chain([first], lines), first)
        except InputError as error:
            raise self._refusal(str(error)) from None

    def _is_answered(self, cells: Cells) -> bool:
        return any(cells.get(name) not in (None, "") for name in self._rows.added)

    def _key(self, cells: Cells) -> str:
        return value_hash({name: value for name, value in cells.items() if name not in self._rows.added})

    def _kept_line(self, cells: Cells, redone: dict[str, str]) -> str:
        return "" if redone and value_hash(cells) in redone else self._rows.line(cells)

    def _refusal(self, problem: str, remedy: str = "") -> InputError:
        return InputError(
            f"{self._path} stays as it is: {problem}; {remedy}give another -o, or delete it to start again"
        )


def _json_line(value: Any) -> str:
    return json.dumps(value) + "\n"
