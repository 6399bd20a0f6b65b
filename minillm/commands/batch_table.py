"""`minillm batch -p`: answer every row of a table."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, repeat

import typer

from minillm.commands.batching import Batching
from minillm.commands.terminal import counted, note, show
from minillm.errors import InputError
from minillm.server.service import Service
from minillm.tables.output import Output, Stream
from minillm.tables.prompt import RowPrompt
from minillm.tables.questions import Chosen, Outcome, Written, answer
from minillm.tables.records import Record
from minillm.tables.table import kind_of, open_table
from minillm.tables.writing import rows_of
from minillm.text.files import name_of

_FAILURES_SHOWN = 10


def answer_table(
    given: Batching, serving: Callable[[], AbstractContextManager[Service]], source: str, labels: list[str] | None
) -> None:
    """The table is checked before `serving` loads the model."""
    kind, path, counts = kind_of(given.output), given.output, Counter[str]()
    if path.exists() and given.file.exists() and path.samefile(given.file):
        raise InputError(f"{path} is the input, which stays as it is; give another -o")
    with open_table(given.file, RowPrompt(source).columns) as table, serving() as service:
        prompt = RowPrompt(source, table.columns)
        question = Chosen(service, given.system, labels) if labels else Written(service, given.system, given.raw)
        question.ask(prompt.fill(dict.fromkeys(prompt.columns, "a")))  # a fault of the flags is not each row's
        rows = rows_of(kind or table.kind, table.columns, question.columns)
        if table.titles:
            note(f"{counted(table.titles, 'row')} above the header of {name_of(given.file)} will be left out.")
        for wanted, name in zip(question.columns, rows.added, strict=True):
            if name != wanted:
                note(f"The input has a column {wanted!r}, so the new one is {name!r}.")
        run = given.identify(service, prompt=source, labels=labels)
        output = Stream(rows, show) if str(path) == "-" else Output(path, table, rows, run)
        with output.opened(), given.meter(table.path, "rows") as advance:

            def unanswered() -> Iterator[Record]:
                for row, is_kept in zip(table.rows(), chain(output.kept, repeat(False)), strict=False):
                    if is_kept:
                        advance(1, row.size)
                    else:
                        yield row

            for outcome in answer(unanswered(), prompt, question, given.parallel):
                output.write(outcome)
                _count(outcome, counts)
                advance(1, outcome.row.size)
    given.summarise("row", counts["answered"], sum(output.kept))
    if counts["blank"]:
        note(f"{counted(counts['blank'], 'row')} had no text for the prompt, and got no answer.")
    for flag in filter(counts.get, ("-n", "-c")):
        note(f"{flag} cut {counted(counts[flag], 'answer')} short; to have more, raise it and run the batch again.")
    if counts["failed"]:
        note(f"error: {counted(counts['failed'], 'row')} failed, and got no answer.")
        raise typer.Exit(1)


def _count(outcome: Outcome, counts: Counter[str]) -> None:
    counts.update(["failed" if outcome.error else "answered" if outcome.values else "blank", outcome.cut_by or "whole"])
    if outcome.error and counts["failed"] <= _FAILURES_SHOWN:
        note(f"error: line {outcome.row.line}: {outcome.error}")
