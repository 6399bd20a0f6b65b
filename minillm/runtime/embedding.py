"""Vectors for texts and scores for pairs of them, from a program that pools.

Texts of any lengths are packed into full steps, with no padding, and callers on several threads share those steps.
"""

from bisect import bisect_right, insort
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from minillm.backends.base import Engine, State
from minillm.backends.spans import Span
from minillm.errors import ContextError, InputError
from minillm.quant.weights import Floats
from minillm.runtime.sequence import Runner, check_finite
from minillm.runtime.worker import Worker
from minillm.text.framing import Framed, Framer

Text = str | Sequence[int]  # ids are taken as they are, with no special tokens added
_TEXTS_A_STEP = 64  # each takes a page of the cache
_FRAMED_AT_ONCE = 1024  # a token as a Python int takes nine times an int32's memory


class _Texts:
    """One caller's texts."""

    def __init__(self, texts: Sequence[Framed], width: int) -> None:
        self.texts, self.rows = texts, np.zeros((len(texts), width), np.float32)
        self.unfinished = {index for index, text in enumerate(texts) if text.tokens}
        self.waiting = sorted(self.unfinished, key=self._length)
        self.finish_reason = None if self.unfinished else "stop"
        self.error: Exception | None = None

    def cancel(self, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, "cancelled"

    def _length(self, index: int) -> int:
        return len(self.texts[index].tokens)

    def take(self, room: int) -> int | None:
        """The longest waiting text that fits."""
        fitting = bisect_right(self.waiting, room, key=self._length)
        return self.waiting.pop(fitting - 1) if fitting else None

    def finish(self, index: int, row: Floats) -> None:
        self.rows[index] = row
        self.unfinished.discard(index)
        if not self.unfinished:
            self.finish_reason = "stop"

    def put_back(self, index: int) -> None:
        insort(self.waiting, index, key=self._length)


class Embedder:
    def __init__(self, worker: Worker, runner: Runner, framer: Framer, labels: Sequence[str]) -> None:
        self._worker, self.runner, self.framer, self.labels = worker, runner, framer, labels
        self._full_width, self.limit = runner.engine.program.output.width, runner.engine.context
        self.width = min(framer.dimensions or self._full_width, self._full_width)  # unless `dimensions` is given
        self._steps = 0
        self._states: WeakKeyDictionary[Engine, list[State]] = WeakKeyDictionary()

    def frame(
        self, text: Text, name: str, truncate: bool, query: str | None = None, framer: Framer | None = None
    ) -> Framed:
        """The tokens of a text, or of a query and a text. `name` says which text, in an error.

        A `framer` brings one of the model's named prompts.
        """
        limit = self.limit if truncate else None
        try:
            if query is not None:
                framed = self.framer.pair(query, text, limit)  # type: ignore[arg-type]  # it refuses ids
            elif isinstance(text, str):
                framed = (framer or self.framer).text(text, limit)
            elif framer not in (None, self.framer):
                raise InputError("a prompt can be put only before a string, since token ids are taken as they are")
            else:
                framed = Framed(tokens := self.runner.check_tokens(text)[:limit], len(tokens))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if len(framed.tokens) > self.limit:
            with_query = " with the query" * (query is not None)
            raise ContextError(
                f"{name} has {len(framed.tokens)} tokens{with_query}, and the model takes {self.limit}; "
                "shorten it, or ask for truncation (truncate=True, --truncate)"
            )
        return framed

    def embed(self, texts: Sequence[Framed], normalize: bool = True, dimensions: int | None = None) -> Floats:
        """A text with no tokens at all has a vector of zeros."""
        if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= self._full_width):
            raise InputError(f"dimensions must be from 1 to the model's {self._full_width}, not {dimensions!r}")
        vectors = self._rows(texts)[:, : dimensions or self.width].astype(np.float64)
        if normalize:  # a running sum has one order on every CPU
            vectors /= np.maximum(np.sqrt(np.cumsum(vectors**2, axis=1)[:, -1:]), 1e-12)
        return vectors.astype(np.float32)

    def score(self, pairs: Sequence[Framed]) -> Floats:
        """The logit of each pair's relevance."""
        rows = self._rows(pairs)
        return rows[:, 0] - rows[:, 1] if len(self.labels) == 2 else rows[:, 0]

    def batches(
        self, texts: Iterable[Any], noun: str, truncate: bool, query: str | None = None, prompt: str | None = None
    ) -> Iterable[list[Framed]]:
        """Framed a thousand or so at a time, and named by their index. There is always one batch."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"give a list of {noun}s, not {'one ' * isinstance(texts, str)}{type(texts).__name__}")
        batch, framer = list[Framed](), self.framer.with_prompt(prompt)
        for index, text in enumerate(texts):
            batch.append(self.frame(text, f"{noun}s[{index}]", truncate, query, framer))
            if len(batch) == _FRAMED_AT_ONCE:
                yield batch
                batch = []
        yield batch

    def _rows(self, texts: Sequence[Framed]) -> Floats:
        job = _Texts(texts, self._full_width)
        self._worker.run(self, [job], lambda: job.finish_reason)
        if job.error:
            raise job.error
        if len(texts):
            check_finite(np.abs(job.rows))
        return job.rows

    def step(self, callers: list[_Texts], _others_wait: bool) -> None:
        """Each caller in turn goes first, with a text of any length."""
        self._steps += 1
        first = self._steps % len(callers)
        self.runner.with_fallback(lambda: self._run(callers[first:] + callers[:first]))

    def _run(self, jobs: list[_Texts]) -> None:
        engine, taken = self.runner.engine, list[tuple[_Texts, int]]()
        room, states = engine.full_step, self._states.setdefault(engine, [])
        try:
            while jobs and len(taken) < _TEXTS_A_STEP:
                job = jobs.pop(0)
                if (index := job.take(room if taken else engine.batch)) is not None:
                    taken.append((job, index))
                    room -= len(job.texts[index].tokens)
                    jobs.append(job)
            states += [engine.new_state() for _ in taken[len(states) :]]
            spans = [_span(state, job.texts[at]) for state, (job, at) in zip(states, taken, strict=False)]
            for (job, index), row in zip(taken, engine.step(spans), strict=True):
                job.finish(index, row)
        except BaseException:
            for job, index in taken:  # other callers' texts were in this step too
                job.put_back(index)
            raise


def _span(state: State, text: Framed) -> Span:
    count = len(text.tokens)
    segments = {"segment": np.arange(count) >= text.second} if text.second < count else {}
    return Span(state, 0, text.tokens, max(1, count - text.unpooled), segments)
