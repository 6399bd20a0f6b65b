"""One step of generation: which tokens of which requests go into it, and what each request makes of its logits."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minillm.backends.spans import Span
from minillm.errors import BackendError, MinillmError
from minillm.quant.weights import Floats
from minillm.runtime.choice import Choice
from minillm.runtime.prompt import Chunk
from minillm.runtime.request import MASK_SECONDS, Request
from minillm.runtime.sequence import Runner, Sequence
from minillm.runtime.slots import SlotPool
from minillm.runtime.speculation.controller import Speculator
from minillm.runtime.speculation.prediction_head import PredictionHead

_MOST_LOGITS = 2**24  # in one step, for prompts that are being scored
_STEP_SECONDS = 0.3  # that prompts may add to a step while another caller waits for it
_LEAST_SHARE = 4  # tokens of prompts in a step, however slow it is


class _Part(NamedTuple):
    """One request's part of a step."""

    request: Request
    sequence: Sequence
    span: Span
    draft: list[int]


class Scheduler:
    def __init__(self, runner: Runner, slots: int | None, speculator: Speculator | None) -> None:
        self.runner, self.slots, self.speculator = runner, SlotPool(runner, slots), speculator
        self._head = speculator.model if speculator and isinstance(speculator.model, PredictionHead) else None
        self.failure: str | None = None  # of the last step
        self.batch = runner.engine.batch
        self.encode: Callable[[list[tuple[Request, Chunk]]], None] | None = None  # once there has been an image
        self._token_seconds = _STEP_SECONDS / 32  # as the last step went

    def step(self, requests: list[Request], others_wait: bool = False) -> None:
        """Advance the requests together, by one step of the engine. A fault of one ends that one alone.

        If others wait, prompts get only so much of the step that nobody waits long.
        """
        began, sampling = time.perf_counter(), None
        live = [each for each in requests if not each.finish_reason]
        ready = [each for each in live if each.settle()] or [each for each in live[:1] if each.settle(MASK_SECONDS)]
        with self.runner.lock:
            try:
                parts, logits, seconds = self.runner.with_fallback(lambda: self._run(ready, others_wait))
                tokens = guessed = accepted = 0
                for part in parts:
                    sampling, prompting = part.request, len(part.request.history) == part.request.prompt_tokens
                    accepted += self._accept(part, logits[: part.span.outputs])
                    sampling.computed, logits = part.sequence.computed, logits[part.span.outputs :]
                    tokens, guessed = tokens + len(part.span.tokens), guessed + len(part.draft)
                    if prompting:
                        sampling.prompt_seconds += time.perf_counter() - began
                    else:
                        sampling.generation_seconds += time.perf_counter() - began
                if tokens:
                    self._token_seconds = seconds / tokens
                if self.speculator and sampling and sampling.settings.speculate:
                    self.speculator.learn(tokens - guessed, guessed, accepted, seconds)
                self.slots.save()
            except Exception as error:
                self.failure = f"a step failed: {error}" if live else None
                raise
            except BaseException:  # Ctrl-C is for this thread. Others' requests start again from what is cached.
                for request in live:
                    self.slots.held.pop(request, None)
                    if request is sampling:  # it may be part of the way through a token
                        request.cancel(BackendError("the step that this answer was in was interrupted"))
                raise

    def _run(self, requests: list[Request], others_wait: bool) -> tuple[list[_Part], Floats, float]:
        """The step's parts, its logits, and the seconds that the engine took."""
        # Another thread may have closed one meanwhile, and a later one taken its sequence.
        running = [
            (each, sequence)
            for each, slot in self.slots.assign(requests)
            if not each.finish_reason
            for sequence in (each.sequences(slot, len(requests)) if isinstance(each, Choice) else (slot,))
        ]
        if self.encode:
            running = self._past_images(running, self.encode)
        if self.runner.fell_back:
            self.batch = self.runner.engine.batch
        share = max(_LEAST_SHARE, int(_STEP_SECONDS / self._token_seconds)) if others_wait else self.batch
        if not (parts := self._plan(running, share)):
            return [], np.empty(0, np.float32), 0
        self.failure, began = None, time.perf_counter()
        logits = self.runner.step([(part.sequence, part.span) for part in parts], keep=False)
        return parts, logits, time.perf_counter() - began + 1e-6

    def _past_images(
        self, running: list[tuple[Request, Sequence]], encode: Callable[[list[tuple[Request, Chunk]]], None]
    ) -> list[tuple[Request, Sequence]]:
        """Those that can compute. The rest wait at an image's tile, and one tile gets a piece of its encoding."""
        reached, began = [], time.perf_counter()
        for request, sequence in sorted(running, key=lambda pair: pair[1].pending):
            for chunk in request.chunks:
                if chunk.start <= sequence.computed < chunk.stop:
                    reached.append((request, chunk))
                    request.computed = sequence.computed
        waiting = {request for request, chunk in reached if not chunk.inputs}
        encode(reached)
        for request in waiting:
            request.prompt_seconds += time.perf_counter() - began
        return [pair for pair in running if pair[0] not in waiting]

    def _plan(self, running: list[tuple[Request, Sequence]], share: int) -> list[_Part]:
        """Share out a step's tokens: first to answers under way, then up to `share` to the shortest prompts."""
        pending = [sequence.pending for _, sequence in running]
        room, size = min(self.batch, share + pending.count(1)), sum(pending)  # if the step takes all of them
        parts, rows, used = [], max(1, _MOST_LOGITS // self.runner.vocabulary), 0
        most = min(room, size + self.runner.engine.most_guesses)
        for index in sorted(range(len(running)), key=pending.__getitem__):
            request, sequence = running[index]
            scored = (
                request.scored(sequence) if isinstance(request, Choice) else request.scoring * request.prompt_tokens
            )
            if used >= room or (scored and not rows):
                continue
            if scored:
                draft, span = [], sequence.next_span(min(room - used, max(0, pending[index] - scored) + rows), scored)
                rows = max(0, rows - span.outputs)
            else:
                draft = self._draft(request, sequence, size, most - size) if pending[index] == 1 else []
                size += len(draft)
                span = sequence.next_span(room - used, 1 + len(draft))
                span = span._replace(guesses=len(draft)) if draft else span
                span = self._head.with_rows(request, span) if self._head and request.settings.speculate else span
            if not used or used + len(span.tokens) <= self.runner.engine.capacity:
                parts.append(_Part(request, sequence, span, draft))
                used += len(span.tokens)
        return parts

    def _draft(self, request: Request, sequence: Sequence, size: int, room: int) -> list[int]:
        if not (self.speculator and request.settings.speculate):
            return []
        draft = self.speculator.draft(request, sequence, size, min(room, request.room - 1, sequence.room_to_guess))
        sequence.tokens += draft
        return draft

    def _accept(self, part: _Part, logits: Floats) -> int:
        """Sample as plain decoding would, for as long as the draft was what came. Returns how many guesses were."""
        (request, sequence, _, draft), accepted = part, 0
        try:
            if isinstance(request, Choice):
                request.read(sequence, logits)
                return 0
            while len(logits) and request.scoring:
                request.score(logits[0])
                logits = logits[1:]
            if not len(logits) or request.finish_reason:
                return 0
            for row, guess in zip(logits, [*draft, None], strict=True):
                if (token := request.choose(row)) != guess or not request.settle():
                    break
                accepted += 1
        except MinillmError as error:
            request.cancel(error)
            return 0
        if draft:
            sequence.take_back(len(request.history) - 1)
            request.guessed, request.accepted = request.guessed + len(draft), request.accepted + accepted
        sequence.extend([token])
        if request.finish_reason and self.speculator:
            self.speculator.forget(request)
        return accepted
