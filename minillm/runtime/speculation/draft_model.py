"""Guesses from a second, smaller model with the same vocabulary."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from minillm.arch import build_program
from minillm.backends.base import Backend
from minillm.errors import ModelError
from minillm.runtime.model_file import ModelFile
from minillm.runtime.prompt import Prompt
from minillm.runtime.request import Request
from minillm.runtime.sequence import Runner, Sequence
from minillm.runtime.speculation.drafter import Calibration, Guess, scored_tokens

_SPARE_TOKENS = 512  # by which vocabularies may differ, since a family's sizes pad theirs and add control tokens
# A draft reads only the start of a long text and its latest part, which keeps it cheap.
_OPENING, _LEAST_WINDOW, DRAFT_CONTEXT = 32, 384, 1536


@dataclass
class _Follower:
    """The draft's own sequence for one of the model's."""

    sequence: Sequence
    skipped: int = 0  # tokens after the opening
    guessed_at: tuple[int, int] = (0, 0)  # the request's id, and the length of its history
    guessed: list[tuple[int, float]] = field(default_factory=list)


def require_same_vocabulary(model: ModelFile, draft: ModelFile, name: str) -> None:
    if draft.purpose != "generation":
        raise ModelError(f"the draft {name} is for {draft.purpose}, and cannot generate text")
    own, other = (file.gguf.metadata.texts("tokenizer.ggml.tokens") for file in (model, draft))
    different = sum(map(operator.ne, own, other)) + abs(len(own) - len(other))
    if different > min(_SPARE_TOKENS, len(own) // 20):
        raise ModelError(
            f"the draft {name} has another vocabulary: {different:,} of the model's {len(own):,} tokens differ; "
            "choose a smaller model of the same family"
        )


class DraftModel:
    def __init__(self, file: ModelFile, backend: Backend, beside: Runner) -> None:
        scored = scored_tokens(len(file.tokenizer))
        program = build_program(replace(file.spec, scored=scored), file.gguf)
        self._context = int(min(DRAFT_CONTEXT, file.spec.context, program.short_length))
        self.runner = Runner(backend, backend.bind(program, self._context), beside)
        self._followers: WeakKeyDictionary[Sequence, _Follower] = WeakKeyDictionary()
        self._calibration = Calibration()

    def guesses(self, request: Request, followed: Sequence) -> Iterator[Guess]:
        if followed not in self._followers:
            self._followers[followed] = _Follower(Sequence(self.runner))
        follower, history, known = self._followers[followed], list(request.history), len(request.tokenizer)
        if follower.guessed_at[0] == id(request):
            self._calibration.learn(follower.guessed, history[follower.guessed_at[1] :])
        follower.guessed_at, follower.guessed = (id(request), len(history)), []
        sequence, prompt = follower.sequence, self._window(follower, request)
        sequence.start(prompt, sequence, [len(prompt.tokens)])
        while len(sequence.tokens) < self._context:
            token, firmness = request.sampler.guess(sequence.compute(1)[0][:known], history, len(follower.guessed))
            follower.guessed.append((token, firmness))
            yield Guess(token, self._calibration.chance(firmness))
            history.append(token)
            sequence.extend([token])

    def _window(self, follower: _Follower, request: Request) -> Prompt:
        """It moves on in jumps, since all of it is then computed again."""

        def seen() -> Prompt:
            tokens = request.history[:_OPENING] + request.history[_OPENING + follower.skipped :]
            if max(tokens) >= self.runner.vocabulary:
                tokens = [token if token < self.runner.vocabulary else 0 for token in tokens]
            return Prompt(tokens, (), request.owner)

        prompt, least = seen(), min(_LEAST_WINDOW, self._context // 2)
        length, needed = len(prompt.tokens), min(len(request.history), least)
        if not needed <= length < self._context or length - follower.sequence.reusable(prompt) > least:
            follower.skipped = max(0, len(request.history) - _OPENING - least)
            return seen()
        return prompt
