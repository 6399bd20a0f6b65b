"""A model whose first layers run on the CPU, and the rest on a GPU."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from minillm.backends.base import Engine, Outputs, State
from minillm.backends.spans import Span
from minillm.program import Program


class SplitState(State):
    def __init__(self, parts: list[State]) -> None:
        self.parts = parts

    def resumable(self, length: int) -> int:
        while (earlier := min(part.resumable(length) for part in self.parts)) != length:
            length = earlier
        return length

    def snapshot(self) -> list[Any]:
        return [part.snapshot() for part in self.parts]

    def restore(self, snapshot: list[Any]) -> None:
        for part, own in zip(self.parts, snapshot, strict=True):
            part.restore(own)

    def copy_cache(self, source: "SplitState", length: int) -> None:
        for part, own in zip(self.parts, source.parts, strict=True):
            part.copy_cache(own, length)


class SplitEngine(Engine):
    def __init__(self, program: Program, first: Engine, second: Engine) -> None:
        """The engines run the two parts of `Program.split`."""
        super().__init__(program, first.context, min(first.batch, second.batch))
        self._first, self._second = first, second

    def new_state(self) -> SplitState:
        return SplitState([self._first.new_state(), self._second.new_state()])

    def _run(self, spans: Sequence[Span]) -> Outputs:
        return self._second.run(_later(spans, self._first.run(_earlier(spans))))

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        seconds = Counter({f"cpu {work}": taken for work, taken in self._first.profile(_earlier(spans)).items()})
        seconds.update(self._second.profile(_later(spans, self._first.run(_earlier(spans)))))
        return dict(seconds)

    def close(self) -> None:
        self._first.close()
        self._second.close()


def _part(span: Span, index: int) -> State:
    span.state.parts[index].pinned = span.state.pinned
    return span.state.parts[index]


def _earlier(spans: Sequence[Span]) -> list[Span]:
    return [span._replace(state=_part(span, 0), outputs=len(span.tokens)) for span in spans]


def _later(spans: Sequence[Span], crossing: Outputs) -> list[Span]:
    edges = pairwise(accumulate((len(span.tokens) for span in spans), initial=0))
    given = [{name: rows[first:stop] for name, rows in crossing.items()} for first, stop in edges]
    pairs = zip(spans, given, strict=True)
    return [span._replace(state=_part(span, 1), inputs={**span.inputs, **own}) for span, own in pairs]
