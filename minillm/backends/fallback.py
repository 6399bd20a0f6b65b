"""An engine that goes on on the CPU if its GPU fails. Each sequence is then computed again from its tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from minillm.backends.base import Engine, Span, State
from minillm.errors import BackendError
from minillm.quant.weights import Floats


class ReplayedState(State):
    def __init__(self, owner: "FallbackEngine") -> None:
        self.tokens: list[int] = []
        self._owner = owner
        self._made_by: Engine | None = None
        self._inner: Any = None
        with owner.watching():
            self.renew()

    @property
    def inner(self) -> Any:
        """None once what it held is lost."""
        return self._inner if self._made_by is self._owner.engine else None

    def renew(self) -> Any:
        self._inner, self._made_by = self._owner.engine.new_state(), self._owner.engine
        return self._inner

    def resumable(self, length: int) -> int:
        return self.inner.resumable(length) if self.inner else length

    def snapshot(self) -> tuple[Engine, Any] | None:
        with self._owner.watching():
            return self.inner and (self._owner.engine, self.inner.snapshot())
        return None

    def restore(self, snapshot: tuple[Engine, Any] | None) -> None:
        if not (self.inner and snapshot and snapshot[0] is self._owner.engine):
            self._made_by = None
            return
        with self._owner.watching():
            self.inner.restore(snapshot[1])

    def copy_cache(self, source: "ReplayedState", length: int) -> None:
        self.tokens = source.tokens[:length]
        if not (self.inner and source.inner):
            self._made_by = None
            return
        with self._owner.watching():
            self.inner.copy_cache(source.inner, length)


class FallbackEngine(Engine):
    def __init__(self, engine: Engine, replace: Callable[[BackendError], Engine]) -> None:
        """`replace` is called at the first failure, and never again."""
        super().__init__(engine.program, engine.context, engine.full_step)
        self.engine, self._replace, self._replaced = engine, replace, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Work that fails within this is left undone."""
        try:
            yield
        except BackendError as error:
            if self._replaced:
                raise
            spare = self._replace(error)
            with suppress(BackendError):
                self.engine.close()
            self.engine, self._replaced = spare, True

    def new_state(self) -> ReplayedState:
        return ReplayedState(self)

    def _run(self, spans: Sequence[Span]) -> Floats:
        for span in spans:
            span.state.tokens[span.start :] = span.tokens
        with self.watching():
            return self._try(spans)
        return self._try(spans)

    def _try(self, spans: Sequence[Span]) -> Floats:
        inner = [span._replace(state=self._restored(span)) for span in spans]
        if sum(len(span.tokens) for span in spans) <= self.engine.batch:
            return self.engine.step(inner)
        return np.concatenate([rows for span in inner for rows in self._in_pieces(span)])

    def _restored(self, span: Span) -> State:
        state = span.state
        if not state.inner:
            try:
                self._in_pieces(Span(state.renew(), 0, state.tokens[: span.start], 0))
            except BaseException:
                state.restore(None)
                raise
        state.inner.pinned = state.pinned
        return state.inner

    def _in_pieces(self, span: Span) -> list[Floats]:
        """The CPU may take fewer tokens a step."""
        length, rows = len(span.tokens), []
        for at in range(0, length, self.engine.batch):
            tokens = span.tokens[at : at + self.engine.batch]
            outputs = min(len(tokens), max(0, at + len(tokens) - (length - span.outputs)))
            rows.append(self.engine.step([span._replace(start=span.start + at, tokens=tokens, outputs=outputs)]))
        return rows

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        return self.engine.profile([span._replace(state=self._restored(span)) for span in spans])

    def close(self) -> None:
        self.engine.close()
