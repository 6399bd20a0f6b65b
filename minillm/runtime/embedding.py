"""Vectors for texts and scores for pairs of them, from a program that pools.

Texts of any lengths are packed into full steps, with no padding, and callers on several threads share those steps.
"""

import threading
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minillm.backends.base import Span, State
from minillm.errors import ContextError, InputError
from minillm.quant.weights import Floats
from minillm.runtime.sequence import Runner, check_finite
from minillm.text.framing import Framed, Framer

Text = str | Sequence[int]  # ids are taken as they are, with no special tokens added
_TEXTS_A_STEP = 64  # each takes a page of the cache
_FRAMED_AT_ONCE = 1024  # a token as a Python int takes nine times an int32's memory


class Job:
    """One caller's texts."""

    def __init__(self, texts: Sequence[Framed], width: int) -> None:
        self.texts, self.rows = texts, np.zeros((len(texts), width), np.float32)
        self.unfinished = {index for index, text in enumerate(texts) if text.tokens}
        self.waiting = sorted(self.unfinished, key=self._length)

    def _length(self, index: int) -> int:
        return len(self.texts[index].tokens)

    def take(self, room: int) -> int | None:
        """The longest waiting text that fits."""
        fitting = bisect_right(self.waiting, room, key=self._length)
        return self.waiting.pop(fitting - 1) if fitting else None

    def put_back(self, index: int) -> None:
        insort(self.waiting, index, key=self._length)


class Embedder:
    def __init__(self, runner: Runner, framer: Framer, labels: Sequence[str]) -> None:
        self.runner, self.framer, self.labels = runner, framer, labels
        self._full_width, self.limit = runner.engine.program.output.width, runner.engine.context
        self.width = min(framer.dimensions or self._full_width, self._full_width)  # unless `dimensions` is given
        self._jobs: deque[Job] = deque()
        self._changed, self._stepping = threading.Condition(), False
        self._states: list[State] = []

    def frame(self, text: Text, name: str, truncate: bool, query: str | None = None) -> Framed:
        """The tokens of a text, or of a query and a text. `name` says which text, in an error."""
        limit = self.limit if truncate else None
        try:
            if query is not None:
                framed = self.framer.pair(query, text, limit)  # type: ignore[arg-type]  # it refuses ids
            elif isinstance(text, str):
                framed = self.framer.text(text, limit)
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
        self, texts: Iterable[Any], noun: str, truncate: bool, query: str | None = None
    ) -> Iterable[list[Framed]]:
        """Framed a thousand or so at a time, and named by their index. There is always one batch."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise InputError(f"give a list of {noun}s, not {'one ' * isinstance(texts, str)}{type(texts).__name__}")
        batch: list[Framed] = []
        for index, text in enumerate(texts):
            batch.append(self.frame(text, f"{noun}s[{index}]", truncate, query))
            if len(batch) == _FRAMED_AT_ONCE:
                yield batch
                batch = []
        yield batch

    def _rows(self, texts: Sequence[Framed]) -> Floats:
        """One caller at a time runs a step for all of them. The others wait for their turn, or their rows."""
        job = Job(texts, self._full_width)
        self._jobs.append(job)
        try:
            while self._my_turn(job):
                try:
                    with self.runner.lock:
                        self._step()
                finally:
                    with self._changed:
                        self._stepping = False
                        self._changed.notify_all()
        finally:
            self._jobs.remove(job)
        if len(texts):
            check_finite(np.abs(job.rows))
        return job.rows

    def _my_turn(self, job: Job) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not (job.unfinished and self._stepping))
            self._stepping |= bool(job.unfinished)
            return bool(job.unfinished)

    def _step(self) -> None:
        engine, jobs = self.runner.engine, list(self._jobs)
        self._jobs.rotate(-1)  # so that each in turn goes first, with a text of any length
        taken: list[tuple[Job, int]] = []
        room = engine.full_step
        try:
            while jobs and len(taken) < _TEXTS_A_STEP:
                job = jobs.pop(0)
                if (index := job.take(room if taken else engine.batch)) is not None:
                    taken.append((job, index))
                    room -= len(job.texts[index].tokens)
                    jobs.append(job)
            texts = [job.texts[index] for job, index in taken]
            self._states += [engine.new_state() for _ in texts[len(self._states) :]]
            spans = [
                Span(state, 0, text.tokens, 1, text.second) for state, text in zip(self._states, texts, strict=False)
            ]
            for (job, index), row in zip(taken, engine.step(spans), strict=True):
                job.rows[index] = row
                job.unfinished.discard(index)
        except BaseException:
            for job, index in taken:  # other callers' texts were in this step too
                job.put_back(index)
            raise
