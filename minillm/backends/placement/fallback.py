"""An engine that goes on on the CPU if its GPU fails. Each sequence is then computed again from its tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from minillm.backends.base import Engine, Outputs, State
from minillm.backends.spans import Span
from minillm.errors import BackendError


class ReplayedState(State):
    def __init__(self, owner: "FallbackEngine") -> None:
        self.tokens: list[int] = []
        self.particular: list[Span] = []  # the spans that their tokens alone do not describe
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

    def record(self, span: Span) -> None:
        self.tokens[span.start :] = span.tokens
        self.particular = [each.part(each.start, span.start) for each in self.particular if each.start < span.start]
        self.particular += [span._replace(state=None)] * (bool(span.inputs) or not span.causal)

    def history(self, stop: int) -> Iterator[Span]:
        at = 0
        for span in (*(each for each in self.particular if each.start < stop), Span(None, stop, [], 0)):
            yield from (Span(None, at, self.tokens[at : span.start], 0), span.part(span.start, stop))
            at = span.stop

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
        self.tokens, self.particular = source.tokens[:length], source.particular[:]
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

    def _run(self, spans: Sequence[Span]) -> Outputs:
        for span in spans:
            span.state.record(span)
        with self.watching():
            return self._try(spans)
        return self._try(spans)

    def _try(self, spans: Sequence[Span]) -> Outputs:
        inner = [span._replace(state=self._restored(span)) for span in spans]
        if sum(len(span.tokens) for span in spans) <= self.engine.batch:
            return self.engine.run(inner)
        pieces = [outputs for span in inner for outputs in self._in_pieces(span)]
        return {name: np.concatenate([outputs[name] for outputs in pieces]) for name in self.program.outputs}

    def _restored(self, span: Span) -> State:
        state = span.state
        if not state.inner:
            try:
                inner = state.renew()
                for earlier in state.history(span.start):
                    self._in_pieces(earlier._replace(state=inner, outputs=0, length=max(span.length, span.stop)))
            except BaseException:
                state.restore(None)
                raise
        state.inner.pinned = state.pinned
        return state.inner

    def _in_pieces(self, span: Span) -> list[Outputs]:
        """The CPU may take fewer tokens a step. A span that is not causal cannot be cut."""
        size = self.engine.batch if span.causal else len(span.tokens) + 1
        return [self.engine.run([span.part(at, at + size)]) for at in range(span.start, span.stop, size)]

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        return self.engine.profile([span._replace(state=self._restored(span)) for span in spans])

    def close(self) -> None:
        self.engine.close()
