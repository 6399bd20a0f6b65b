"""The generation loop. One step serves a single answer, a batch and the server alike."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from minillm.backends.base import Backend, Span
from minillm.errors import MinillmError
from minillm.generation import Generation
from minillm.quant.weights import Floats
from minillm.session import Runner, Session
from minillm.speculation import PromptLookup


@dataclass
class _Seat:
    """What a generation holds while it runs."""

    session: Session
    lookup: PromptLookup | None
    draft: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, runner: Runner, backend: Backend) -> None:
        self.capacity = 1  # sessions to keep for their prefixes
        self._runner = runner
        self._sessions: list[Session] = []  # least recently started first
        self._seats: WeakKeyDictionary[Generation, _Seat] = WeakKeyDictionary()  # dropping a generation frees its seat
        # A guess must leave the logits as they were, and a wrong one must be cheap to take back.
        self._speculative = backend.name == "cpu" and not runner.recurrent
        self._batch = runner.engine.batch

    def step(self, generations: Sequence[Generation]) -> None:
        """Advance the generations together, by one step of the engine. A fault of one ends that one alone."""
        with self._runner.lock:
            began = time.perf_counter()
            try:
                seated = [(each, self._seat(each)) for each in generations if not each.finish_reason]
                # Another thread may have closed one meanwhile, and a later one taken its session.
                work = self._plan([(each, seat) for each, seat in seated if not each.finish_reason])
                if not work:
                    return
                logits = self._runner.step([(seat.session, span) for _, seat, span in work])
                for generation, seat, span in work:
                    prompting = len(generation._sequence) == generation.prompt_tokens
                    self._accept(generation, seat, logits[: span.wanted])
                    logits = logits[span.wanted :]
                    if prompting:
                        generation.prompt_seconds += time.perf_counter() - began
                    else:
                        generation.generation_seconds += time.perf_counter() - began
            except BaseException as error:
                for generation in generations:  # each may be part of the way through a token
                    generation._fail(error if isinstance(error, Exception) else None)
                raise

    def _plan(self, running: list[tuple[Generation, _Seat]]) -> list[tuple[Generation, _Seat, Span]]:
        """Share out a step's tokens: first to answers under way, then to the shortest prompts."""
        work, room = [], self._batch
        for generation, seat in sorted(running, key=lambda pair: pair[1].session._pending):
            if room:
                # In company a step has no idle arithmetic for guesses to use.
                alone = len(running) == 1 and seat.session._pending == 1
                seat.draft = seat.lookup.draft(min(room, generation._room) - 1) if seat.lookup and alone else []
                seat.session._tokens += seat.draft
                span = seat.session._next_span(room, 1 + len(seat.draft))
                work.append((generation, seat, span))
                room -= len(span.tokens)
        return work

    def _accept(self, generation: Generation, seat: _Seat, logits: Floats) -> None:
        """Sample as plain decoding would. A row after the first is good only while the draft was what came."""
        if not len(logits):
            return
        try:
            for row, guess in zip(logits, [*seat.draft, None], strict=True):
                token = generation._choose(row)
                if seat.lookup:
                    seat.lookup.push(token)
                if token != guess or generation.finish_reason:
                    break
        except MinillmError as error:
            generation._fail(error)
            return
        if seat.draft:
            seat.session.rewind(len(generation._sequence) - 1)
        seat.session._tokens.append(token)

    def _seat(self, generation: Generation) -> _Seat:
        if generation not in self._seats:
            prompt = generation._sequence
            session = self._session_for(prompt, _snapshot_marks(generation))
            generation.cached_tokens = session._computed
            speculate = self._speculative and generation._settings.speculate
            self._seats[generation] = _Seat(session, PromptLookup(prompt) if speculate else None)
        return self._seats[generation]

    def _session_for(self, prompt: list[int], marks: list[int]) -> Session:
        """A session that holds the prompt, starting from the longest prefix of it that any has computed."""
        self._seats = WeakKeyDictionary({each: seat for each, seat in self._seats.items() if not each.finish_reason})
        busy = [seat.session for seat in self._seats.values()]
        idle = [session for session in self._sessions if session not in busy]
        source = max(idle + busy, key=lambda session: session._reusable(prompt), default=None)
        if source in idle and source._reusable(prompt) >= min(source._marks[-2:], default=0):
            session = source  # it shares the last message, so this is the same conversation going on
        elif idle and len(self._sessions) >= self.capacity:
            session = idle[0]
        else:
            session = Session(self._runner)
        session._start(prompt, source or session, marks)
        others = [other for other in self._sessions if other is not session]
        spare = [other for other in others if other in idle][: max(0, len(others) + 1 - self.capacity)]
        self._sessions = [other for other in others if other not in spare] + [session]
        return session

    def clear(self) -> None:
        with self._runner.lock:
            self._sessions.clear()
            self._seats.clear()


def _snapshot_marks(generation: Generation) -> list[int]:
    """Where a later prompt is likely to part from this one.

    Another conversation parts after the first message, and a retry at the last token. The next turn parts after the
    last message if the template rewrites the answer, as those that drop its reasoning do.
    """
    prompt, end_ids = generation._sequence, generation._tokenizer.end_ids
    message_ends = [at + 1 for at, token in enumerate(prompt[:-1]) if at and token in end_ids]
    return sorted({*message_ends[:1], *message_ends[-1:], len(prompt) - 1})
