"""Progress of slow work, on stderr."""

import sys
from collections.abc import Iterator, Sequence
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
