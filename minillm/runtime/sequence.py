"""One sequence of tokens, and how much of it the engine has already computed."""

import operator
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from minillm.backends.base import Backend, Engine
from minillm.backends.spans import Span
from minillm.errors import BackendError, ContextError, InputError
from minillm.quant.weights import Floats
from minillm.runtime.prompt import Chunk, Prompt, positions

T = TypeVar("T")
MOST_SNAPSHOTS = 6  # each is as large as the recurrent memory
MOST_HIDDEN = 512  # rows, kept for a prediction head


class Runner:
    """An engine that threads can share and that can be closed."""

    def __init__(self, backend: Backend, engine: Engine, beside: "Runner | None" = None) -> None:
        self.lock: threading.RLock = beside.lock if beside else threading.RLock()  # one backend runs a step at a time
        self._backend, program = backend, engine.program
        self.vocabulary, self.short_length = program.vocabulary, program.short_length
        self.position_bytes, self.memory_bytes = sum(op.position_bytes for op in program.ops), 4 * program.memory_floats
        self.recurrent = self.memory_bytes > 0
        self._engine: Engine | None = engine
        self.fell_back = False  # which voids the states of its first engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise InputError("the model is closed")
        return self._engine

    def with_fallback(self, work: Callable[[], T]) -> T:
        """If a GPU fails and the CPU may take over, the work is done again there, with nothing of the old engine's."""
        with self.lock:
            try:
                return work()
            except BackendError as error:
                if not (spare := self._backend.replacement(self.engine, error)):
                    raise
            with suppress(BackendError):
                self.engine.close()
            self._engine, self.fell_back = spare, True
            return work()

    def step(self, work: list[tuple["Sequence", Span]], keep: bool = True) -> Floats:
        """Run each sequence's span in one step, and return their output rows. `keep` is as for `Engine.run`."""
        spans, hidden_rows = [], 0
        for sequence, span in work:
            sequence.begin(span)
            spans.append(span)
            hidden_rows += span.hidden
        if hidden_rows:
            logits, hidden = self.engine.run(spans, keep).values()
            for sequence, span in work:
                count = max(span.hidden, span.outputs)
                sequence.keep_hidden(span.stop, hidden[count - span.hidden : count])
                hidden = hidden[count:]
        else:
            logits = self.engine.step(spans, keep)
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
            self.on_fallback, self.state = runner.fell_back, runner.engine.new_state()
        self.tokens: list[int] = []
        self._chunks: tuple[Chunk, ...] = ()
        self._owner: int | None = None
        self._long = False  # which of LongRoPE's rotations the cache was computed with
        self._longest = 0  # a cache never shrinks
        self.computed = 0  # the KV cache is right for this many of the tokens
        # Recurrent memory cannot be cut back as a KV cache can. It stands at one position, and snapshots hold others.
        self._memory_at: int | None = 0
        self.snapshots: dict[int, Any] = {}
        self.hidden: dict[int, Floats] = {}  # by position, in order: the latest rows that steps were asked for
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
                self.extend(ids)
                logits = runner.with_fallback(lambda: self.compute(len(ids) if all_logits else 1))
                check_finite(logits)
            except BaseException:
                self.rewind(before)
                raise
        return logits if all_logits else logits[0]

    def compute(self, outputs: int) -> Floats:
        """Run every pending token, and return the logits of the last `outputs`."""
        engine, rows = self._runner.engine, []
        if self.on_fallback != self._runner.fell_back:
            self.state, self.computed, self.snapshots, self.on_fallback = engine.new_state(), 0, {}, True
        while self.pending:
            rows.append(self._runner.step([(self, self.next_span(engine.batch, outputs))]))
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def extend(self, tokens: Iterable[int]) -> None:
        self.tokens += tokens
        if self._long != (len(self.tokens) > self._runner.short_length):
            self.computed, self.snapshots, self._memory_at, self._long = 0, {}, None, not self._long

    def rewind(self, length: int = 0) -> None:
        """Keep only the first `length` tokens."""
        if not 0 <= length <= len(self.tokens):
            raise InputError(f"cannot rewind a session of {len(self.tokens)} tokens to {length}")
        self.computed = self._resumable(length)
        self.snapshots = {at: snapshot for at, snapshot in self.snapshots.items() if at <= length}
        if self._memory_at != self.computed:
            self._memory_at = None
        while self.hidden and next(reversed(self.hidden)) >= self.computed:
            self.hidden.popitem()
        del self.tokens[length:]

    def beyond(self, prompt: Prompt, most: int) -> list[int]:
        """The end of what this holds and a prompt of the same owner does not."""
        start = max(0, self.shared(prompt) - 2, len(self.tokens) - most)
        return self.tokens[start:] if prompt.owner == self._owner else []

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.tokens, self._chunks, self._owner)

    def memories(self) -> dict[int, Any]:
        """The recurrent memory at each mark and at the latest position that has one, for a later process."""
        held = dict(self.snapshots)
        if self._runner.recurrent and self._memory_at and self._memory_at not in held:
            held[self._memory_at] = self.state.snapshot()
        return {at: snapshot for at, snapshot in held.items() if at in self.marks or at == max(held)}

    def resume(self, prompt: Prompt, length: int, memory: Any) -> None:
        """Of a new sequence, whose state has been given the KV cache of the prompt's first `length` tokens."""
        self._chunks, self._owner = prompt.chunks, prompt.owner
        self.extend(prompt.tokens)
        self.computed = self._longest = length
        self._memory_at, self.snapshots = None, {length: memory} if self._runner.recurrent else {}

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def bytes(self) -> float:
        return self._longest * self._runner.position_bytes + (1 + len(self.snapshots)) * self._runner.memory_bytes

    @property
    def room_to_guess(self) -> int:
        """A guess must leave the logits before it as they were, so it may not change the rotation."""
        return int(min(self._runner.short_length - len(self.tokens), 2**31)) if not self._long else 2**31

    def _resumable(self, length: int) -> int:
        """The latest position, up to `length`, from which the engine can go on."""
        length = min(length, self.computed)
        if self._runner.recurrent:
            held = (at for at in (0, self._memory_at or 0, *self.snapshots) if at <= length)
            length = max(at for at in held if self.state.resumable(at) == at)
        length = self.state.resumable(length)
        cut = (chunk for chunk in self._chunks if not chunk.causal and chunk.start < length < chunk.stop)
        return next((self._resumable(chunk.start) for chunk in cut), length)

    def shared(self, prompt: Prompt) -> int:
        """How many of a prompt's tokens this begins with. The last never counts, since its logits are needed."""
        if self._long != (len(prompt.tokens) > self._runner.short_length):
            return 0
        return min(prompt.common_length(self.prompt), len(prompt.tokens) - 1)

    def reusable(self, prompt: Prompt) -> int:
        """How many of a prompt's tokens need no computing."""
        return self._resumable(self.shared(prompt))

    def start(self, prompt: Prompt, source: "Sequence", marks: list[int]) -> None:
        """Hold `prompt`, with whatever `source`, which may be this sequence, has computed of it."""
        length = source.reusable(prompt)
        if source is not self and length > self.reusable(prompt):
            self.rewind()
            self.state.copy_cache(source.state, length)
            self.snapshots = {at: snapshot for at, snapshot in source.snapshots.items() if at <= length}
            if self._runner.recurrent and length not in self.snapshots:
                self.snapshots[length] = source.state.snapshot()
            self.computed, self._memory_at, self._long = length, None, source._long  # noqa: SLF001
        else:
            self.rewind(self.reusable(prompt))
        self.tokens, self._chunks, self._owner = [], prompt.chunks, prompt.owner
        self.extend(prompt.tokens)
        self.marks = self.state.pinned = marks
        self.last_message = min(marks[-2:])

    def mark(self, position: int) -> None:
        self.marks = self.state.pinned = sorted({*self.marks, position})

    def take_back(self, length: int) -> None:
        """Drop those of the last step's guesses that lie past `length`."""
        if self._runner.recurrent and length < self.computed:
            self._memory_at = None  # unknown if this is interrupted
            self._runner.engine.take_back(self.state, length)
            self._memory_at = length
        self.rewind(length)

    def keep_hidden(self, stop: int, rows: Floats) -> None:
        self.hidden |= enumerate(rows.copy(), stop - len(rows))
        for position in list(islice(self.hidden, max(0, len(self.hidden) - MOST_HIDDEN))):
            del self.hidden[position]

    def next_span(self, limit: int, outputs: int) -> Span:
        """Up to `limit` pending tokens or a whole chunk, with logits for those among the sequence's last `outputs`."""
        start, length = self.computed, len(self.tokens)
        stop = min(start + limit, length)
        if self._runner.recurrent:
            stop = next((mark for mark in self.marks if start < mark < stop), stop)
        inputs, causal = {}, True
        if self._chunks and (chunk := next((chunk for chunk in self._chunks if chunk.stop > start), None)):
            if start < chunk.start:
                stop = min(stop, chunk.start)
            else:
                stop, causal = min(stop, chunk.stop) if chunk.causal else chunk.stop, chunk.causal
                inputs = {name: rows[start - chunk.start : stop - chunk.start] for name, rows in chunk.inputs.items()}
        if self._chunks:
            inputs |= positions(self._chunks, start, stop)
        outputs = max(0, stop - max(start, length - outputs))
        return Span(self.state, start, self.tokens[start:stop], outputs, inputs, causal, length)

    def begin(self, span: Span) -> None:
        if self._runner.recurrent and span.start:
            if self._memory_at != span.start:
                self.state.restore(self.snapshots[span.start])
            elif span.start in self.marks and span.start not in self.snapshots:
                self.snapshots[span.start] = self.state.snapshot()
            while len(self.snapshots) > MOST_SNAPSHOTS:
                later = sorted(self.snapshots.keys() - {span.start})[1:]  # the first follows the system prompt
                del self.snapshots[min(later, key=self.marks.__contains__)]
        self._memory_at = None  # unknown if the step is interrupted

    def commit(self, span: Span) -> None:
        self.computed = self._memory_at = span.stop
        self._longest = max(self._longest, span.stop)
