"""The generation loop. One step serves a single answer, a batch and the server alike."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise
from weakref import WeakKeyDictionary

from minillm.backends.base import Backend, Span
from minillm.errors import InputError, MinillmError
from minillm.quant.weights import Floats
from minillm.runtime.request import MASK_SECONDS, Request
from minillm.runtime.sequence import Runner, Sequence
from minillm.runtime.speculation import PromptLookup

_MOST_LOGITS = 2**24  # in one step, for prompts that are being scored
_STEP_SECONDS = 0.3  # that prompts may add to a step while another request waits for it
_LEAST_SHARE = 4  # tokens of prompts in a step, however slow it is
_WORTH_SHARING = 16  # tokens. Fewer cost less than the extra step that sharing them takes.
_USER_HEADER = re.compile(r"\s*<[^<>]+> ?user(?!.{0,20}<tool_response>)", re.DOTALL)


@dataclass
class _Seat:
    """What a request holds while it runs."""

    sequence: Sequence
    lookup: PromptLookup | None
    draft: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, runner: Runner, backend: Backend) -> None:
        self.capacity = 1  # sequences to keep for their prefixes
        self.runner = runner
        self.failure: str | None = None  # of the last step
        self.sequences: list[Sequence] = []  # least recently started first
        self._seats: WeakKeyDictionary[Request, _Seat] = WeakKeyDictionary()  # dropping a request frees its seat
        # A guess must leave the logits as they were.
        self._speculative = backend.name == "cpu"
        self.batch = runner.engine.batch
        self._share = 32  # tokens that take _STEP_SECONDS, as the last step went

    def stream(self, request: Request) -> Iterator[str]:
        """A request's text, computed as it is asked for."""
        while request.unread or not request.finish_reason:
            if request.unread:
                yield request.unread.popleft()
            else:
                self.step([request])
        if request.error:
            raise request.error

    def completed(self, requests: Iterable[Request], parallel: int) -> Iterator[Request]:
        """Each request as it ends, with `parallel` sharing each step. One is drawn only when there is room for it."""
        if parallel < 1:
            raise InputError(f"parallel must be at least 1, not {parallel}")
        waiting, running = iter(requests), list[Request]()
        while running := running + list(islice(waiting, parallel - len(running))):
            self.step(running)
            ended = [request for request in running if request.finish_reason]
            running = [request for request in running if request not in ended]
            yield from ended

    def step(self, requests: list[Request], crowded: bool = False) -> None:
        """Advance the requests together, by one step of the engine. A fault of one ends that one alone.

        If others wait for the step, it is `crowded`, and prompts get only so much of it that nobody waits long.
        """
        began = time.perf_counter()
        live = [each for each in requests if not each.finish_reason]
        ready = [each for each in live if each.settle()] or [each for each in live[:1] if each.settle(MASK_SECONDS)]
        with self.runner.lock:
            try:
                seated = self._seat_all(ready)
                # Another thread may have closed one meanwhile, and a later one taken its sequence.
                running = [(each, seat) for each, seat in seated if not each.finish_reason]
                work = self._plan(running, self._share if crowded else self.batch)
                if not work:
                    return
                self.failure, planned = None, time.perf_counter()
                logits = self.runner.step([(seat.sequence, span) for _, seat, span in work])
                speed = sum(len(span.tokens) for _, _, span in work) / max(time.perf_counter() - planned, 1e-6)
                self._share = max(_LEAST_SHARE, int(speed * _STEP_SECONDS))
                for request, seat, span in work:
                    prompting = len(request.history) == request.prompt_tokens
                    self._accept(request, seat, logits[: span.outputs])
                    logits = logits[span.outputs :]
                    if prompting:
                        request.prompt_seconds += time.perf_counter() - began
                    else:
                        request.generation_seconds += time.perf_counter() - began
            except BaseException as error:
                self.failure = f"a step failed: {error}" if isinstance(error, Exception) and live else None
                for request in requests:  # each may be part of the way through a token
                    request.cancel(error if isinstance(error, Exception) else None)
                raise

    def _plan(self, running: list[tuple[Request, _Seat]], share: int) -> list[tuple[Request, _Seat, Span]]:
        """Share out a step's tokens: first to answers under way, then up to `share` to the shortest prompts."""
        room = min(self.batch, share + sum(seat.sequence.pending == 1 for _, seat in running))
        work, rows = [], max(1, _MOST_LOGITS // self.runner.vocabulary)
        for request, seat in sorted(running, key=lambda pair: pair[1].sequence.pending):
            if not room or (request.scoring and not rows):
                continue
            if request.scoring:
                span = seat.sequence.next_span(min(room, rows), request.prompt_tokens)
                rows -= span.outputs
            else:
                # In company a step has no idle arithmetic for guesses to use.
                alone = len(running) == 1 and seat.sequence.pending == 1
                seat.draft = seat.lookup.draft(min(room, request.room) - 1) if seat.lookup and alone else []
                seat.sequence.guess(seat.draft)
                span = seat.sequence.next_span(room, 1 + len(seat.draft))
            work.append((request, seat, span))
            room -= len(span.tokens)
        return work

    def _accept(self, request: Request, seat: _Seat, logits: Floats) -> None:
        """Sample as plain decoding would. A row after the first is good only while the draft was what came."""
        try:
            while len(logits) and request.scoring:
                request.score(logits[0])
                logits = logits[1:]
            if not len(logits) or request.finish_reason:
                return
            for row, guess in zip(logits, [*seat.draft, None], strict=True):
                token = request.choose(row)
                if seat.lookup:
                    seat.lookup.push(token)
                if token != guess or not request.settle():
                    break
        except MinillmError as error:
            request.cancel(error)
            return
        if seat.draft:
            seat.sequence.rewind(len(request.history) - 1)
        seat.sequence.tokens.append(token)

    def _seat_all(self, requests: list[Request]) -> list[tuple[Request, _Seat]]:
        """Those that can run now. One waits while another is about to compute a prefix that they share."""
        seated = [(each, seat) for each in requests if (seat := self._seats.get(each))]
        for request in (each for each in requests if each not in self._seats):
            prompt = request.history
            own = [seat.sequence for each, seat in seated if each.owner == request.owner]
            ahead = [sequence for sequence in own if sequence.pending >= _WORTH_SHARING]
            if ahead and not request.scoring:
                leader = max(ahead, key=lambda sequence: sequence.shared(prompt))
                shared = leader.shared(prompt)
                cached = max(each.reusable(prompt) for each in self.sequences if each.owner == request.owner)
                if leader.computed < shared and cached + _WORTH_SHARING <= shared:
                    leader.mark(shared)
                    continue
            seated.append((request, self._seat(request)))
        return seated

    def _seat(self, request: Request) -> _Seat:
        prompt = request.history
        sequence = self._sequence_for(
            prompt[:1] if request.scoring else prompt, _snapshot_marks(request), request.owner
        )
        sequence.tokens, request.cached_tokens = list(prompt), sequence.computed
        speculate = self._speculative and request.settings.speculate
        self._seats[request] = _Seat(sequence, PromptLookup(prompt, self.runner.recurrent) if speculate else None)
        return self._seats[request]

    def _sequence_for(self, prompt: list[int], marks: list[int], owner: int | None) -> Sequence:
        """A sequence that holds the prompt, starting from the longest prefix of it that its owner has computed."""
        self._seats = WeakKeyDictionary({each: seat for each, seat in self._seats.items() if not each.finish_reason})
        busy = [seat.sequence for seat in self._seats.values()]
        idle = [sequence for sequence in self.sequences if sequence not in busy]
        own = [sequence for sequence in idle + busy if sequence.owner == owner]
        source = max(own, key=lambda sequence: sequence.reusable(prompt), default=None)
        if source in idle and source.reusable(prompt) >= source.last_message:
            sequence = source
        elif idle and len(self.sequences) >= self.capacity:
            sequence = idle[0]
        else:
            sequence = Sequence(self.runner)
        if sequence.owner != owner:
            sequence.rewind()
            sequence.owner = owner
        fork = max((other.shared(prompt) for other in own), default=0)
        sequence.start(prompt, source or sequence, marks)
        # Where two prompts part, a third is likely to.
        sequence.mark(fork if fork >= sequence.computed + _WORTH_SHARING else sequence.computed)
        others = [other for other in self.sequences if other is not sequence]
        spare = [other for other in others if other in idle][: max(0, len(others) + 1 - self.capacity)]
        self.sequences = [other for other in others if other not in spare] + [sequence]
        return sequence

    def clear(self) -> None:
        with self.runner.lock:
            self.sequences.clear()
            self._seats.clear()


def _snapshot_marks(request: Request) -> list[int]:
    """Where a later prompt is likely to part from this one.

    Another conversation parts after the first message, and a retry at the last token. The next turn parts after the
    last message if the template rewrites the answer, as those that drop its reasoning do. Those rewrite all the rounds
    of tool calls since the user last spoke, too.
    """
    prompt, tokenizer = request.history, request.tokenizer
    message_ends = [at + 1 for at, token in enumerate(prompt[:-1]) if at and token in tokenizer.end_ids]
    messages = reversed(list(pairwise(message_ends)))
    headers = ((end, [token for token in prompt[start:end][:48] if token < len(tokenizer)]) for start, end in messages)
    user_ends = (end for end, ids in headers if _USER_HEADER.match(tokenizer.decode(ids, special=True)))
    return sorted({*message_ends[:1], *islice(user_ends, 1), *message_ends[-1:], len(prompt) - 1})
