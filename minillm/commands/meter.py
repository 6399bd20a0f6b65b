"""A progress bar for the lines of a file or a pipe."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike


@contextmanager
def meter(path: str | PathLike[str], noun: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the lines and bytes just done. A pipe has no size, so its bar only counts."""
    if not (shown and sys.stderr.isatty()):
        yield lambda lines, size: None
        return
    from rich import console, progress

    count = progress.TextColumn("{task.fields[lines]:,} " + noun)
    columns = count, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    ) as bar:
        task = bar.add_task("", total=os.stat(0 if str(path) == "-" else path).st_size or None, lines=0)
        yield lambda lines, size: bar.update(task, advance=size, lines=bar.tasks[task].fields["lines"] + lines)
