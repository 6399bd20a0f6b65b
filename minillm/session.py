"""One sequence of tokens, and how much of it the engine has already computed."""

import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minillm.backends.base import Engine, Span
from minillm.errors import BackendError, ContextError, InputError
from minillm.quant.weights import Floats

_SNAPSHOTS = 4  # each is as large as the recurrent memory


class Runner:
    """An engine that threads can share and that can be closed."""

    def __init__(self, engine: Engine) -> None:
        self.lock = threading.RLock()
        self.recurrent = engine.program.recurrent
        self.vocabulary = engine.program.vocabulary
        self.context = engine.context
        self._engine: Engine | None = engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InputError("the model is closed")
        return self._engine

    def step(self, work: Sequence[tuple["Session", Span]]) -> Floats:
        """Run each session's span in one step, and return the wanted rows."""
        for session, span in work:
            session._begin(span)
        logits = self.engine.step([span for _, span in work])
        for session, span in work:
            session._computed = session._memory_at = span.start + len(span.tokens)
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


class Session:
    """A sequence that grows with each `eval`. Made by `Model.session()`."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        with runner.lock:
            self._state = runner.engine.new_state()
        self._tokens: list[int] = []
        self._computed = 0  # the KV cache is right for this many of the tokens
        # Recurrent memory cannot be cut back as a KV cache can. It stands at one position, and snapshots hold others.
        self._memory_at: int | None = 0
        self._snapshots: dict[int, Any] = {}
        self._marks: Sequence[int] = ()  # where later prompts may branch off, in order; each gets a snapshot

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def eval(self, ids: Iterable[int], all_logits: bool = False) -> Floats:
        """Append tokens. Returns float32 logits: (vocabulary,) after the last, or (len(ids), vocabulary) for all.

        A call that fails or is interrupted appends nothing.
        """
        runner = self._runner
        ids = runner.check_tokens(ids)
        if not ids:
            raise InputError("there are no tokens to evaluate")
        with runner.lock:
            before = len(self._tokens)
            if before + len(ids) > runner.context:
                raise ContextError(f"{before + len(ids)} tokens do not fit in a context of {runner.context}")
            try:
                self._tokens += ids
                rows = []
                while self._pending:
                    span = self._next_span(runner.engine.batch, len(ids) if all_logits else 1)
                    rows.append(runner.step([(self, span)]))
                logits = rows[0] if len(rows) == 1 else np.concatenate(rows)
                check_finite(logits)
            except BaseException:
                self.rewind(before)
                raise
        return logits if all_logits else logits[0]

    def rewind(self, length: int = 0) -> None:
        """Keep only the first `length` tokens."""
        if not 0 <= length <= len(self._tokens):
            raise InputError(f"cannot rewind a session of {len(self._tokens)} tokens to {length}")
        self._computed = self._resumable(length)
        self._snapshots = {at: snapshot for at, snapshot in self._snapshots.items() if at <= length}
        if self._memory_at != self._computed:
            self._memory_at = None
        del self._tokens[length:]

    @property
    def _pending(self) -> int:
        return len(self._tokens) - self._computed

    def _resumable(self, length: int) -> int:
        """The latest position, up to `length`, from which the engine can go on."""
        length = min(length, self._computed)
        if not self._runner.recurrent:
            return length
        return max(at for at in (0, self._memory_at or 0, *self._snapshots) if at <= length)

    def _reusable(self, prompt: Sequence[int]) -> int:
        """How many of a prompt's tokens need no computing. The last always does, for its logits."""
        pairs = enumerate(zip(self._tokens, prompt, strict=False))
        shared = next((at for at, (ours, theirs) in pairs if ours != theirs), len(self._tokens))
        return self._resumable(min(shared, len(prompt) - 1))

    def _start(self, prompt: Sequence[int], source: "Session", marks: Sequence[int]) -> None:
        """Hold `prompt`, with whatever `source`, which may be this session, has computed of it."""
        length = source._reusable(prompt)
        if source is not self and length > self._reusable(prompt):
            self.rewind()
            self._state.copy_cache(source._state, length)
            self._snapshots = {at: snapshot for at, snapshot in source._snapshots.items() if at <= length}
            if self._runner.recurrent and length not in self._snapshots:
                self._snapshots[length] = source._state.snapshot()
            self._tokens, self._computed, self._memory_at = list(prompt), length, None
        else:
            self.rewind(self._reusable(prompt))
            self._tokens = list(prompt)
        self._marks = marks

    def _next_span(self, limit: int, wanted: int) -> Span:
        """Up to `limit` pending tokens, with logits for those among the sequence's last `wanted`."""
        start, length = self._computed, len(self._tokens)
        stop = min(start + limit, length)
        if self._runner.recurrent:
            stop = next((mark for mark in self._marks if start < mark < stop), stop)
        return Span(self._state, start, self._tokens[start:stop], max(0, stop - max(start, length - wanted)))

    def _begin(self, span: Span) -> None:
        if self._runner.recurrent and span.start:
            if self._memory_at != span.start:
                self._state.restore(self._snapshots[span.start])
            elif span.start in self._marks and span.start not in self._snapshots:
                self._snapshots[span.start] = self._state.snapshot()
            while len(self._snapshots) > _SNAPSHOTS:
                del self._snapshots[sorted(self._snapshots)[1]]  # the first follows the system prompt
        self._memory_at = None  # unknown if the step is interrupted
