"""Progress of slow work, on stderr."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Yield the items, with a bar that vanishes afterwards where stderr is a terminal."""
    if not items or not sys.stderr.isatty():
        yield from items
        return
    # rich is slow to import, and a warm start has nothing to show.
    from rich import console, progress

    yield from progress.track(items, description, console=console.Console(stderr=True), transient=True)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """A bar for work that has no steps to count."""
    for _ in track([description], description):
        yield


@contextmanager
def meter(path: str | os.PathLike[str], noun: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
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
