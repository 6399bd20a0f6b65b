"""One answer in the making: it turns logits into tokens and text, and knows when to stop."""

import time
from collections import deque
from typing import TYPE_CHECKING, Literal

from minillm.backends.top_k import Finder, likeliest
from minillm.errors import MinillmError
from minillm.quant.weights import Floats
from minillm.runtime.prompt import Chunk, Prompt
from minillm.runtime.sampling import Logprob, Sampler, logprob
from minillm.runtime.sequence import check_finite
from minillm.runtime.settings import Settings
from minillm.text.chat.stream import TextStream, is_tag
from minillm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from minillm.runtime.grammar import Constraint

FinishReason = Literal["stop", "length", "cancelled"]
MASK_SECONDS = 0.05  # that a step waits for a grammar, before it goes on without that request


class Request:
    def __init__(
        self,
        prompt: list[int],
        settings: Settings,
        tokenizer: Tokenizer,
        constraint: "Constraint | None",
        chunks: tuple[Chunk, ...] = (),
        finder: Finder = likeliest,
    ) -> None:
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0  # of the prompt, reused from earlier work
        self.computed = 0  # tokens of the prompt, and then of the answer
        self.encoded = 0.0  # the place in the prompt that the encoding of an image has reached
        self.logprobs: list[Logprob] = []  # one for each token, if asked for
        self.prompt_logprobs: list[Logprob] = []  # one for each of the prompt's tokens but the first, if asked for
        self.finish_reason: FinishReason | None = None
        self.prompt_seconds = 0.0  # until the first token
        self.generation_seconds = 0.0  # from then on

        self.history = prompt  # and then the answer
        self.chunks = chunks
        self.owner: int | None = None
        self.question_tokens = 0  # that end the last message, where a later prompt may ask something else
        self.related: list[int] = []  # the ends of the owner's other texts, which the answer may repeat
        self.guessed = self.accepted = 0  # tokens, by speculation
        self.settings = settings
        self.tokenizer = tokenizer
        self._stream = TextStream(tokenizer, settings.stop)
        self._constraint = constraint
        self._mask_due: float | None = None  # while the grammar works on the last token, or on the whole answer
        self.sampler = Sampler(settings, len(tokenizer), finder)
        self._pieces: list[str] = []
        self.unread: deque[str] = deque()  # pieces of text that nobody has taken yet
        self.error: Exception | None = None
        if settings.max_tokens == 0 and not self.scoring:
            self.finish_reason = "length"

    @property
    def prompt(self) -> Prompt:
        """What the next token follows."""
        return Prompt(self.history, self.chunks, self.owner)

    @property
    def text(self) -> str:
        """The text so far."""
        return "".join(self._pieces)

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, with the one that ended the turn if there was one."""
        return self.history[self.prompt_tokens :]

    @property
    def progress(self) -> float:
        return max(self.computed, self.encoded)

    @property
    def room(self) -> int:
        return self.settings.max_tokens - (len(self.history) - self.prompt_tokens)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer."""
        return self._stream.stop_string

    @property
    def scoring(self) -> bool:
        """Whether some of the prompt's tokens still wait for their log-probabilities."""
        return self.settings.prompt_logprobs and len(self.prompt_logprobs) < self.prompt_tokens - 1

    def cancel(self, error: Exception | None = None) -> None:
        """End it early, for the reason given. Any thread may call this."""
        if not self.finish_reason:
            self.error, self.finish_reason = error, "cancelled"

    def score(self, logits: Floats) -> None:
        """Take the logits that came before the prompt's next unscored token."""
        check_finite(logits)
        token = self.history[len(self.prompt_logprobs) + 1]
        width = max(len(self.tokenizer), token + 1)  # a prompt of ids may reach into an output matrix's padding
        self.prompt_logprobs.append(logprob(logits[:width], token, self.settings.logprobs or 0))
        if not self.scoring and not self.room:
            self.finish_reason = "length"

    def choose(self, logits: Floats) -> int:
        """Take the next token from its logits."""
        logits = logits[: len(self.tokenizer)]  # an output matrix may be padded
        if self._constraint:
            check_finite(logits)  # which a mask could hide from the sampler
            token = self._constraint.choose(logits, lambda row: self.sampler.sample(row, self.history))
        else:
            token = self.sampler.sample(logits, self.history)
        if self.settings.logprobs is not None:
            self.logprobs.append(logprob(logits, token, self.settings.logprobs))
        self.take(token)
        return token

    def take(self, token: int) -> None:
        """Add a token to the answer. Before the first step, this carries on an answer that began elsewhere."""
        self.history.append(token)
        ended = token in self.tokenizer.end_ids
        if not ended or token in self.tokenizer.control_ids:  # a stop string may spell the end of the turn too
            self._emit(self._stream.push(token, special=not ended and is_tag(self.tokenizer, token)))
        if self._constraint and not ended and not self._stream.stopped:
            self._constraint.take(token)
            self._mask_due = time.monotonic() + MASK_SECONDS
        else:
            self._finish_if(ended or self._stream.stopped)

    def settle(self, seconds: float = 0) -> bool:
        """Whether it can choose a token now. It waits for its grammar until the mask is due, or else this long."""
        if self._constraint and self._mask_due is not None and not self.finish_reason:
            try:
                ended = self._constraint.ended(max(seconds, self._mask_due - time.monotonic()))
            except MinillmError as error:
                self.cancel(error)
                return False
            if ended is None:
                return False
            self._mask_due = None
            self._finish_if(ended)
        return not self.finish_reason and self._mask_due is None

    def _finish_if(self, ended: bool) -> None:
        if ended or self.room <= 0:
            self._emit(self._stream.flush())
            if ended and self._constraint and not self._stream.stopped and self._constraint.check(self.text):
                self._mask_due = time.monotonic() + MASK_SECONDS
                self.settle()  # which comes back here, if the answer fits
                return
            self._constraint = None  # a finished generation may be kept, and its parse is large
            self.finish_reason = "stop" if ended or self._stream.stopped else "length"

    def _emit(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self.unread.append(text)
