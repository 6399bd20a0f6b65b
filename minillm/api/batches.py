"""Many answers at once, with each error under the name of its item."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from minillm.api.generation import Generation, Prepared
from minillm.errors import AnswerError, InputError, MinillmError
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime


def finished(
    runtime: Runtime, items: Iterable[Any], noun: str, prepare: Callable[[Any], Prepared], parallel: int
) -> list[Generation]:
    """In the items' order. An answer that misses its schema raises when it is read, so that the others are not lost."""
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise InputError(
            f"give a list of {noun}, not one {'string' if isinstance(items, str) else type(items).__name__}"
        )
    if not isinstance(parallel, Integral):
        raise InputError(f"parallel must be a whole number, not {parallel!r:.100}")
    checked: list[Prepared] = []
    for item in items:  # a bad one is refused before any work is done
        try:
            prepared = prepare(item)
            runtime.room_after(prepared.prompt, prepared.settings)
        except MinillmError as error:
            raise _named(error, f"{noun}[{len(checked)}]") from None
        checked.append(prepared)
    answers, places = list[Generation](), dict[Request, int]()

    def requests() -> Iterator[Request]:
        for place in range(len(checked)):
            answers.append(Generation(runtime, partial(checked.__getitem__, place), f"{noun}[{place}]: "))
            places[request := answers[-1]._inner] = place  # noqa: SLF001
            yield request

    for request in runtime.completed(requests(), parallel):
        if isinstance(request.error, MinillmError):
            request.error = _named(request.error, f"{noun}[{places[request]}]")
        if request.error and not isinstance(request.error, AnswerError):
            raise request.error
    return answers


def _named(error: MinillmError, name: str) -> MinillmError:
    return type(error)(f"{name}: {error}")
