"""The sequences that a model keeps, and which of them a request runs on."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from minillm.runtime.model_file import ModelFile
from minillm.runtime.prompt_store import Entry, bound
from minillm.runtime.request import Request
from minillm.runtime.sequence import Runner, Sequence

if TYPE_CHECKING:
    from minillm.runtime.prompt_cache import PromptCache

_USUAL_SLOTS = 4
_LEAST_BYTES = 256 << 20  # that they may take together, however short the context
_WORTH_SHARING = 16  # tokens. Fewer cost less than the extra step that sharing them takes.
_RELATED = 1024  # tokens of each other text, in which an answer is looked up
_JOINT = 8  # tokens, at most, where a question meets what comes before it and after it
_USER_HEADER = re.compile(r"\s*<[^<>]+> ?user(?!.{0,20}<tool_response>)", re.DOTALL)


class SlotPool:
    """Every running request has a slot. Idle ones are kept for their prefixes, the most recently used first."""

    def __init__(self, runner: Runner, capacity: int | None) -> None:
        """With no `capacity`, a few are kept, in no more memory than one that fills the context."""
        self._runner, self.capacity = runner, capacity or _USUAL_SLOTS
        full_context = runner.engine.context * runner.position_bytes
        self._most_bytes = float("inf") if capacity else max(_LEAST_BYTES, full_context)
        self.sequences: list[Sequence] = []  # least recently started first
        self.held: WeakKeyDictionary[Request, Sequence] = WeakKeyDictionary()  # dropping a request frees its slot
        self._disk: PromptCache | None = None

    def keep_on_disk(self, file: ModelFile, scales: list[float], scope: str) -> None:
        """Long prompts are saved, and requests start from those of other processes. Only the CPU's pages can be."""
        from minillm.backends.cpu.engine import CpuEngine
        from minillm.runtime.prompt_cache import PromptCache

        if bound() and isinstance(engine := self._runner.engine, CpuEngine):
            self._disk = PromptCache(self._runner, engine, file, scales, scope)

    def save(self) -> None:
        """Start writing what has been computed."""
        if self._disk:
            self._disk.save([sequence for request, sequence in self.held.items() if not request.finish_reason])

    def settle(self) -> set[Entry]:
        """Save everything, and wait for that. Returns what conversations have used since the last call."""
        if not (disk := self._disk):
            return set()
        with self._runner.lock:
            disk.save(busy=())
        return disk.settle()

    def close(self) -> None:
        self.settle()
        self._disk = None
        self.clear()

    def assign(self, requests: list[Request]) -> list[tuple[Request, Sequence]]:
        """Those that can run now. One waits while another is about to compute a prefix that they share."""
        if self.sequences and self.sequences[0].on_fallback != self._runner.fell_back:
            self.clear()
        running = [(each, sequence) for each in requests if (sequence := self.held.get(each))]
        for request in [each for each in requests if each not in self.held] if len(running) < len(requests) else ():
            prompt, ahead = request.prompt, [each for _, each in running if each.pending >= _WORTH_SHARING]
            if ahead and not request.scoring:
                leader = max(ahead, key=lambda sequence: sequence.shared(prompt))
                shared, cached = leader.shared(prompt), max(each.reusable(prompt) for each in self.sequences)
                if leader.computed < shared and cached + _WORTH_SHARING <= shared:
                    leader.mark(shared)
                    continue
            if (saved := self._restore(request, requests, others_run=bool(running))) is None:
                continue
            sequence = self._start(request, saved)
            self.held[request] = sequence
            running.append((request, sequence))
        return running

    def _restore(self, request: Request, requests: list[Request], others_run: bool) -> int | None:
        """Add a slot for what the disk has of a prompt. Returns how many tokens it knows, or None while it is read."""
        if not self._disk or request.scoring:
            return 0
        cached = max((each.reusable(request.prompt) for each in self.sequences), default=0)
        if not (found := self._disk.fetch(request, requests, cached, others_run)):
            return None
        if found.length:
            self.sequences.append(self._disk.restored(request.prompt, found))
        return found.shared

    def _start(self, request: Request, saved: int) -> Sequence:
        """A sequence that holds the prompt, starting from the longest prefix of it that any has computed."""
        self.save()  # before a slot is used again
        self.held = WeakKeyDictionary({each: held for each, held in self.held.items() if not each.finish_reason})
        # Scoring needs the logits of every token.
        prompt = request.prompt._replace(tokens=request.history[:1]) if request.scoring else request.prompt
        busy = list(self.held.values())
        idle = [sequence for sequence in self.sequences if sequence not in busy]
        source = max(idle + busy, key=lambda sequence: sequence.reusable(prompt), default=None)
        fork = max([saved, *(other.shared(prompt) for other in self.sequences)])
        request.related = [token for each in self.sequences[-_USUAL_SLOTS:] for token in each.beyond(prompt, _RELATED)]
        continued = [source] if source in idle and source.reusable(prompt) >= source.last_message else []
        evicted = list(self._evicted([each for each in idle if each not in continued], continued, request))
        sequence = next(iter(continued + evicted), None) or Sequence(self._runner)
        sequence.start(prompt, source or sequence, _snapshot_marks(request))
        if request.scoring:
            sequence.extend(request.history[1:])
            request.prompt_logprobs.clear()  # it may be starting again
        # Where two prompts part, a third is likely to.
        sequence.mark(fork if fork >= sequence.computed + _WORTH_SHARING else sequence.computed)
        past_images = max([sequence.computed, *(chunk.stop for chunk in prompt.chunks)])
        if prompt.chunks:
            sequence.mark(past_images)
        if self._disk:
            self._disk.follow(sequence)
            if request.question_tokens:
                sequence.mark(max(past_images, sequence.last_message - request.question_tokens - _JOINT))
        self.sequences = [other for other in self.sequences if other not in continued + evicted] + [sequence]
        request.cached_tokens = min(sequence.computed, request.prompt_tokens - 1)
        return sequence

    def _evicted(self, idle: list[Sequence], continued: list[Sequence], request: Request) -> Iterator[Sequence]:
        """As many of the oldest as leave room for the request."""
        others = [each for each in self.sequences if each not in continued]
        needed = len(request.history) * self._runner.position_bytes
        for oldest in idle:
            if len(others) >= self.capacity or needed + sum(each.bytes for each in others) > self._most_bytes:
                others.remove(oldest)
                yield oldest

    def clear(self) -> None:
        with self._runner.lock:
            self.sequences.clear()
            self.held.clear()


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
