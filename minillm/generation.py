"""One answer in the making: it turns logits into tokens and text, and knows when to stop."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from minillm.quant.weights import Floats
from minillm.sampling import Logprob, Sampler, logprob
from minillm.session import check_finite
from minillm.settings import Settings
from minillm.text.stream import TextStream
from minillm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minillm.grammar import Constraint

FinishReason = Literal["stop", "length", "cancelled"]

_TAGS = (b"<tool_call>", b"</tool_call>", b"<think>", b"</think>", b"<|channel>", b"<channel|>")


def is_tag(tokenizer: Tokenizer, token: int) -> bool:
    """Some files make these control tokens, which have no text, but an answer cannot be understood without them."""
    return token in tokenizer.control_ids and tokenizer.piece(token, special=True) in _TAGS


class Generation(Iterator[str]):
    """Yields pieces of text, computing them as they are asked for. Made by `Model.generate` and `Model.chat`."""

    def __init__(
        self,
        step: Callable[[Sequence["Generation"]], None],
        prompt: list[int],
        settings: Settings,
        tokenizer: Tokenizer,
        stream: TextStream,
        constraint: "Constraint | None",
    ) -> None:
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0  # of the prompt, reused from earlier work
        self.logprobs: list[Logprob] = []  # one for each token, if asked for
        self.finish_reason: FinishReason | None = None
        self.prompt_seconds = 0.0  # until the first token
        self.generation_seconds = 0.0  # from then on

        self._step = step
        self._sequence = prompt  # and then the answer
        self._settings = settings
        self._tokenizer = tokenizer
        self._stream = stream
        self._constraint = constraint
        self._sampler = Sampler(settings, len(tokenizer))
        self._pieces: list[str] = []
        self._unread: deque[str] = deque()
        self._error: Exception | None = None
        if settings.max_tokens == 0:
            self.finish_reason = "length"

    @property
    def text(self) -> str:
        """The text so far."""
        return "".join(self._pieces)

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, with the one that ended the turn if there was one."""
        return self._sequence[self.prompt_tokens :]

    def __next__(self) -> str:
        while not self._unread and not self.finish_reason:
            self._step([self])
        if self._unread:
            return self._unread.popleft()
        if self._error:
            raise self._error
        raise StopIteration

    def close(self) -> None:
        """Stop generating. Any thread may call this."""
        self.finish_reason = self.finish_reason or "cancelled"

    @property
    def _room(self) -> int:
        return self._settings.max_tokens - (len(self._sequence) - self.prompt_tokens)

    def _fail(self, error: Exception | None) -> None:
        if not self.finish_reason:
            self._error = error
            self.close()

    def _choose(self, logits: Floats) -> int:
        """Take the next token from its logits."""
        check_finite(logits)
        logits = logits[: len(self._tokenizer)]  # an output matrix may be padded
        token = self._sampler.sample(self._constraint.mask(logits) if self._constraint else logits, self._sequence)
        self._sequence.append(token)
        if self._settings.logprobs is not None:
            self.logprobs.append(logprob(logits, token, self._settings.logprobs))

        ended = token in self._tokenizer.end_ids
        if not ended:
            self._emit(self._stream.push(token, special=is_tag(self._tokenizer, token)))
            ended = self._stream.stopped or (self._constraint is not None and self._constraint.ends_with(token))
        if ended or not self._room:
            self._emit(self._stream.flush())
            self._constraint = None  # a finished generation may be kept, and a parser is large
            self.finish_reason = "stop" if ended or self._stream.stopped else "length"
        return token

    def _emit(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self._unread.append(text)
