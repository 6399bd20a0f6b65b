"""Guesses from the model's own prediction head, which goes on from the hidden rows that the model's steps leave."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minillm.arch import HEADS
from minillm.arch.prediction import head_program
from minillm.backends.base import Backend, Engine
from minillm.backends.spans import Span
from minillm.errors import MinillmError, ModelError
from minillm.files.gguf import GgufFile, read_gguf
from minillm.hub.contents import heads_beside
from minillm.program import Attention, Program
from minillm.runtime.model_file import ModelFile
from minillm.runtime.request import Request
from minillm.runtime.sequence import MOST_HIDDEN, Runner, Sequence
from minillm.runtime.speculation.drafter import Calibration, Guess, scored_tokens

_PROMPT_SHARE = 0.02  # of a prompt's work, that may go into hidden rows


def read_head(model: ModelFile, head: GgufFile) -> Program:
    scored = scored_tokens(len(model.tokenizer))
    program = head_program(head, model.gguf, replace(model.spec, scored=scored), model.program)
    model.program.feeds_head = True
    return program


def find_head(model: ModelFile) -> Program | None:
    """In the model's file, or else in one beside it. The model runs without, so one that is unfit is passed over."""
    if model.spec.architecture in HEADS:
        with suppress(ModelError):
            return read_head(model, model.gguf)
        for path in heads_beside(model.gguf.path):
            with suppress(ModelError, OSError):
                return read_head(model, read_gguf(path))
    return None


@dataclass
class _Follower:
    """What the head has done for one request. A head with no cache of its own reads the model's."""

    request: weakref.ref[Request]
    state: Any
    length: int = 0  # of its cache, without guesses
    unread: int = 0  # the first of the model's positions whose hidden row is not in it
    guessed_at: int = 0  # the length of the request's history
    guessed: list[tuple[int, float]] = field(default_factory=list)


class PredictionHead:
    def __init__(self, program: Program, backend: Backend, beside: Runner) -> None:
        self._unbound: Program | None = program  # until a request speculates
        self._backend, self._model, self._calibration = backend, beside, Calibration()
        self._engine: Engine | None = None
        self._followers: weakref.WeakKeyDictionary[Sequence, _Follower] = weakref.WeakKeyDictionary()
        self._has_cache, model = bool(program.windows), beside.engine.program
        # Multiply-adds for a token, and more for each position before it: of the last layer, and of all.
        attention = [2 * op.width for op in model.ops if isinstance(op, Attention)]
        products = sum(w.rows * w.columns for op, w in model.active if op not in model.output_only)
        self._last = np.array([products / max(1, len(model.layers) - 1), sum(attention[-1:])])
        self._all = np.array([products, sum(attention[:-1])])

    def with_rows(self, request: Request, span: Span) -> Span:
        """The span, asking for the hidden rows that the head will read.

        A prompt's tokens otherwise skip most of the last layer, so the head sees only as much of its end as is cheap.
        """
        if program := self._unbound:
            self._unbound = None
            with suppress(MinillmError):  # such as a lack of memory
                self._engine = self._backend.bind(program, self._model.engine.context)
        rows = span.outputs
        if self._engine and self._has_cache and rows < len(span.tokens):
            middle = (request.cached_tokens + span.length) / 2
            share = _PROMPT_SHARE * (self._all @ [1, middle]) / (self._last @ [1, span.length])
            first = span.length - min(MOST_HIDDEN, int(share * (span.length - request.cached_tokens)))
            rows = max(rows, span.stop - max(first, span.start))
        return span._replace(hidden=rows)

    def close(self) -> None:
        with self._model.lock:
            self._unbound = self._engine = None

    def guesses(self, request: Request, sequence: Sequence) -> Iterator[Guess]:
        history, last = list(request.history), sequence.computed - 1
        if not (engine := self._engine) or last not in sequence.hidden:
            return
        follower = self._followers.get(sequence)
        if follower is None or follower.request() is not request or follower.unread > last:
            follower = self._followers[sequence] = _Follower(weakref.ref(request), engine.new_state())
        self._calibration.learn(follower.guessed, history[follower.guessed_at :])
        follower.guessed_at, follower.guessed = len(history), []
        # Each hidden row goes with the token that came after it.
        unread = [at for at in sequence.hidden if at >= follower.unread] if self._has_cache else [last]
        tokens, hidden = [history[at + 1] for at in unread], np.array([sequence.hidden[at] for at in unread])
        start, follower.length, follower.unread = follower.length, follower.length + len(unread), last + 1
        while len(history) < engine.context:
            if self._has_cache:
                while len(tokens) > (most := engine.batch):
                    engine.run([Span(follower.state, start, tokens[:most], 0, {"hidden": hidden[:most]})])
                    start, tokens, hidden = start + most, tokens[most:], hidden[most:]
                span = Span(follower.state, start, tokens, 1, {"hidden": hidden})
            else:  # every guess stands at the position after the model's last
                span = Span(sequence.state, last, tokens, 1, {"hidden": hidden, "position": np.array([last + 1])})
            (logits,), hidden = engine.run([span]).values()
            if not logits.max() < np.inf:
                return
            token, firmness = request.sampler.guess(logits, history, len(follower.guessed))
            follower.guessed.append((token, firmness))
            yield Guess(token, self._calibration.chance(firmness))
            history.append(token)
            start, tokens = start + len(tokens), [token]
