"""One sequence of tokens, and how much of it the engine has already computed."""

import operator
import threading
from collections.abc import Iterable
from itertools import compress, count
from typing import Any

import numpy as np

from minillm.backends.base import Engine, Span
from minillm.errors import BackendError, ContextError, InputError
from minillm.quant.weights import Floats

_SNAPSHOTS = 6  # five marks and a guess. Each is as large as the recurrent memory.


class Runner:
    """An engine that threads can share and that can be closed."""

    def __init__(self, engine: Engine, beside: "Runner | None" = None) -> None:
        self.lock: threading.RLock = beside.lock if beside else threading.RLock()  # one backend runs a step at a time
        self.recurrent, self.vocabulary = engine.program.recurrent, engine.program.vocabulary
        self._engine: Engine | None = engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InputError("the model is closed")
        return self._engine

    def step(self, work: list[tuple["Sequence", Span]]) -> Floats:
        """Run each sequence's span in one step, and return their output rows."""
        for sequence, span in work:
            sequence.begin(span)
        logits = self.engine.step([span for _, span in work])
        for sequence, span in work:
            sequence.commit(span)
        return logits

    def check_tokens(self, tokens: Iterable[int]) -> list[int]:
        if isinstance(tokens, bytes | bytearray):  # which would pass for a sequence of ids
            raise InputError("bytes are neither text nor token ids; decode them first")
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise InputError("token ids must be whole numbers") from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise InputError(f"token ids must be from 0 to {self.vocabulary - 1}")
        return ids

    def close(self) -> None:
        with self.lock:
            if self._engine is not None:
                self._engine.close()
            self._engine = None


def check_finite(logits: Floats) -> None:
    if not logits.max() < np.inf:  # max keeps a NaN
        raise BackendError("the logits are NaN or infinite: the model file is damaged, or `minillm selftest` will fail")


class Sequence:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        with runner.lock:
            self.state = runner.engine.new_state()
        self.tokens: list[int] = []
        self.owner: int | None = None  # of the request that the tokens came from
        self.computed = 0  # the KV cache is right for this many of the tokens
        # Recurrent memory cannot be cut back as a KV cache can. It stands at one position, and snapshots hold others.
        self._memory_at: int | None = 0
        self.snapshots: dict[int, Any] = {}
        self._guessed_at = 0  # the snapshot for the latest guess
        self.marks: list[int] = []  # where later prompts may branch off, in order; each gets a snapshot
        self.last_message = 0  # where it ends. A prompt that shares it is the same conversation going on.

    def eval(self, ids: Iterable[int], all_logits: bool) -> Floats:
        """Append tokens and compute them, or else append nothing."""
        runner = self._runner
        ids = runner.check_tokens(ids)
        if not ids:
            raise InputError("there are no tokens to evaluate")
        with runner.lock:
            before = len(self.tokens)
            if before + len(ids) > runner.engine.context:
                raise ContextError(f"{before + len(ids)} tokens do not fit in a context of {runner.engine.context}")
            try:
                self.tokens += ids
                rows = []
                while self.pending:
                    span = self.next_span(runner.engine.batch, len(ids) if all_logits else 1)
                    rows.append(runner.step([(self, span)]))
                logits = rows[0] if len(rows) == 1 else np.concatenate(rows)
                check_finite(logits)
            except BaseException:
                self.rewind(before)
                raise
        return logits if all_logits else logits[0]

    def rewind(self, length: int = 0) -> None:
        """Keep only the first `length` tokens."""
        if not 0 <= length <= len(self.tokens):
            raise InputError(f"cannot rewind a session of {len(self.tokens)} tokens to {length}")
        self.computed = self._resumable(length)
        self.snapshots = {at: snapshot for at, snapshot in self.snapshots.items() if at <= length}
        if self._memory_at != self.computed:
            self._memory_at = None
        del self.tokens[length:]

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def _resumable(self, length: int) -> int:
        """The latest position, up to `length`, from which the engine can go on."""
        length = min(length, self.computed)
        if not self._runner.recurrent:
            return self.state.resumable(length)
        held = (at for at in (0, self._memory_at or 0, *self.snapshots) if at <= length)
        return max(at for at in held if self.state.resumable(at) == at)

    def shared(self, prompt: list[int]) -> int:
        """How many of a prompt's tokens this begins with. The last never counts, since its logits are needed."""
        different = compress(count(), map(operator.ne, self.tokens, prompt))
        return min(next(different, len(self.tokens)), len(prompt) - 1)

    def reusable(self, prompt: list[int]) -> int:
        """How many of a prompt's tokens need no computing."""
        return self._resumable(self.shared(prompt))

    def start(self, prompt: list[int], source: "Sequence", marks: list[int]) -> None:
        """Hold `prompt`, with whatever `source`, which may be this sequence, has computed of it."""
        length = source.reusable(prompt)
        if source is not self and length > self.reusable(prompt):
            self.rewind()
            self.state.copy_cache(source.state, length)
            self.snapshots = {at: snapshot for at, snapshot in source.snapshots.items() if at <= length}
            if self._runner.recurrent and length not in self.snapshots:
                self.snapshots[length] = source.state.snapshot()
            self.tokens, self.computed, self._memory_at = list(prompt), length, None
        else:
            self.rewind(self.reusable(prompt))
            self.tokens = list(prompt)
        self.marks = self.state.pinned = marks
        self.last_message = min(marks[-2:])

    def mark(self, position: int) -> None:
        self.marks = self.state.pinned = sorted({*self.marks, position})

    def guess(self, draft: list[int]) -> None:
        """Append tokens that a rewind may soon take back."""
        if (
            draft
            and self._runner.recurrent
            and self._memory_at == self.computed
            and self.computed not in self.snapshots
        ):
            if self._guessed_at not in self.marks:
                self.snapshots.pop(self._guessed_at, None)
            self.snapshots[self.computed], self._guessed_at = self.state.snapshot(), self.computed
        self.tokens += draft

    def next_span(self, limit: int, outputs: int) -> Span:
        """Up to `limit` pending tokens, with logits for those among the sequence's last `outputs`."""
        start, length = self.computed, len(self.tokens)
        stop = min(start + limit, length)
        if self._runner.recurrent:
            stop = next((mark for mark in self.marks if start < mark < stop), stop)
        return Span(self.state, start, self.tokens[start:stop], max(0, stop - max(start, length - outputs)))

    def begin(self, span: Span) -> None:
        if self._runner.recurrent and span.start:
            if self._memory_at != span.start:
                self.state.restore(self.snapshots[span.start])
            elif span.start in self.marks and span.start not in self.snapshots:
                self.snapshots[span.start] = self.state.snapshot()
            while len(self.snapshots) > _SNAPSHOTS:
                later = sorted(self.snapshots.keys() - {span.start})[1:]  # the first follows the system prompt
                del self.snapshots[min(later, key=self.marks.__contains__)]
        self._memory_at = None  # unknown if the step is interrupted

    def commit(self, span: Span) -> None:
        self.computed = self._memory_at = span.start + len(span.tokens)
