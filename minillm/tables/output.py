"""A table's output file, which is also its record of what is done: a row that has an answer is not asked again.

What its cells cannot say is in a hidden file beside it. The first line there is the format's version and the run. Each
further one names a row that got no answer or whose answer a limit cut, and a last one may say that the run left no row
half written.
"""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, count, repeat
from pathlib import Path
from typing import Any

from minillm.errors import InputError
from minillm.runtime.identity import value_hash
from minillm.server.batch_identity import Run
from minillm.server.batch_output import append, locked
from minillm.storage import atomic
from minillm.tables.questions import Outcome
from minillm.tables.records import QuoteError, Record, lines_of
from minillm.tables.table import Table
from minillm.tables.writing import Cells, JsonRows

_FORMAT = {"format": "minillm-table", "version": 1}
_UNANSWERED, _ENDED = "unanswered", "ended"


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
        self._is_writing = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Answers are appended as they come. If that leaves the rows out of order, they are sorted at the end."""
        if self._path.exists() and not self._path.is_file():
            raise InputError(f"{self._path} is not a plain file; to send the rows on, leave -o out")
        with locked(self._path):
            cut = self._resume() if self._path.exists() and self._path.stat().st_size else {}
            with atomic(self._notes) as notes:
                notes.write_text("".join(map(_json_line, [_FORMAT | self._run._asdict(), *cut.items()])))
            with self._appending():
                self._append(self._rows.header() * (not self._stream.tell()))
                yield
            if b"\0\1" in self.kept:
                self._sort({}, is_whole=True, is_last=True)

    @contextmanager
    def _appending(self) -> Iterator[None]:
        with self._path.open("ab") as self._stream:
            try:
                yield
            finally:
                if not self._is_writing:
                    os.fsync(self._stream.fileno())
                    self._note(_ENDED, "whole")

    def write(self, outcome: Outcome) -> None:
        cells = self._rows.cells(outcome.row, outcome.values)
        mark = outcome.cut_by if self._is_answered(cells) else _UNANSWERED
        self._is_writing = True
        if mark:
            self._note(value_hash(cells), mark)
        self._append(self._rows.line(cells))

    def _append(self, text: str) -> None:
        self._is_writing = True
        append(self._stream, text.encode())
        self._is_writing = False

    def _note(self, key: str, mark: str) -> None:
        with self._notes.open("a") as notes:
            notes.write(_json_line([key, mark]))

    def _resume(self) -> dict[str, str]:
        """Leaves the answers that this run would give again. Returns those of them that were cut, and by what."""
        earlier, marks = self._read_notes()
        if difference := self._run.difference(earlier):
            raise self._refusal(f"it holds answers from {difference}")
        is_whole = bool(marks.pop(_ENDED, None))
        again = {"-n": self._run.most_tokens > earlier.most_tokens, "-c": self._run.context > earlier.context}
        again[_UNANSWERED] = True
        self.kept = self._sort({key: mark for key, mark in marks.items() if again.get(mark)}, is_whole, is_last=False)
        return {key: mark for key, mark in marks.items() if not again.get(mark)}

    def _read_notes(self) -> tuple[Run, dict[str, str]]:
        try:
            first, *others = map(json.loads, self._notes.read_bytes().split(b"\n")[:-1])
            if first.items() >= _FORMAT.items():
                run = Run(first["model"], first["flags"], int(first["max_tokens"]), int(first["context"]))
                return run, dict(others)
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            pass
        raise self._refusal(f"it exists, and no readable {self._notes.name} beside it says that minillm batch wrote it")

    def _sort(self, redone: dict[str, str], is_whole: bool, is_last: bool) -> bytearray:
        """Write the file again in the input's order, and say which rows it has. Only the last time are those all.

        Rows are matched by their cells, through a temporary database that keeps memory flat. Among rows that are alike,
        the kept ones are told from the new, which follow them in the file.
        """
        found, kept_count = bytearray(), sum(self.kept)

        def entry(number: int, row: Record) -> tuple[str, int | None, str]:
            mark = redone and redone.get(value_hash(row.cells))
            text = self._rows.line(row.cells) if is_last or (self._is_answered(row.cells) and not mark) else ""
            # A row with no answer need not be in the input any more, unless the user has written in it.
            return self._key(row.cells, number < kept_count), None if mark == _UNANSWERED else row.line, text

        with closing(sqlite3.connect("")) as store, atomic(self._path.resolve()) as temporary:
            store.executescript("CREATE TABLE answers (key, line, text); CREATE INDEX keys ON answers (key)")
            store.executemany("INSERT INTO answers VALUES (?, ?, ?)", map(entry, count(), self._stored(is_whole)))
            with temporary.open("wb") as stream:
                temporary.chmod(self._path.stat().st_mode)
                stream.write(self._rows.header().encode())
                for row, is_kept in zip(self._table.rows(), chain(self.kept, repeat(0)), strict=False):
                    key = self._key(cells := self._rows.cells(row), bool(is_kept))
                    matches = store.execute("SELECT rowid, text FROM answers WHERE key = ? LIMIT 1", [key])
                    identity, text = matches.fetchone() or (None, "")
                    store.execute("DELETE FROM answers WHERE rowid = ?", [identity])
                    stream.write((text or self._rows.line(cells) * is_last).encode())
                    found.append(bool(text))
            if line := store.execute("SELECT min(line) FROM answers").fetchone()[0]:
                problem = f"it holds rows that this input lacks, such as that at its line {line}"
                raise self._refusal(problem, "remove those rows, ")
        return found

    def _stored(self, is_whole: bool) -> Iterator[Record]:
        """Unless the last run left it whole, without a last row that looks half written."""
        lines = (line for line in lines_of(self._path) if is_whole or line.raw.endswith(b"\n"))
        try:
            for first in lines:
                yield from self._rows.read(chain([first], lines), first)
        except InputError as error:
            if is_whole or not (isinstance(error, QuoteError) and error.is_at_end):
                raise self._refusal(str(error)) from None

    def _is_answered(self, cells: Cells) -> bool:
        return any(cells.get(name) not in (None, "") for name in self._rows.added)

    def _key(self, cells: Cells, is_kept: bool) -> str:
        own = {name: value for name, value in cells.items() if name not in self._rows.added}
        return value_hash(own) + "k" * is_kept

    def _refusal(self, problem: str, remedy: str = "") -> InputError:
        return InputError(
            f"{self._path} stays as it is: {problem}; {remedy}give another -o, or delete it to start again"
        )


def _json_line(value: Any) -> str:
    return json.dumps(value) + "\n"
