"""Prints a model's answer as it comes, and keeps a conversation within the context."""

import os
import shutil
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator

from minillm.commands.conversation import Conversation, excerpt
from minillm.commands.prompts import count_tokens
from minillm.commands.terminal import counted, note, show, takes_styles
from minillm.errors import ContextError
from minillm.progress import track
from minillm.runtime.chat import Turn, prepare_chat
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.chat.replies import Reply

_LISTED = 5  # of the exchanges that are dropped at once


class _Plain:
    """The model's own text, and a newline if it ends without one."""

    def __init__(self) -> None:
        self._ended = True

    def write(self, text: str, final: bool) -> None:
        self._ended = text.endswith("\n") if text else self._ended
        show(text + "\n" * (final and not self._ended))


class _Rendered:
    """Markdown, after any reasoning, which is dim."""

    def __init__(self, reply: Reply) -> None:
        from minillm.commands.markdown import Markdown

        self._reply, self._thinking, colour = reply, False, not os.environ.get("NO_COLOR")
        self._reasoning, self._content = (Markdown(_columns, colour, dim) for dim in (True, False))

    def write(self, text: str, final: bool) -> None:
        delta, shown = self._reply.push(text, final), ""
        if delta.reasoning:
            shown = self._reasoning.push("Thinking...\n" * (not self._thinking) + delta.reasoning)
            self._thinking = True
        if self._thinking and (delta.content or final):
            shown += self._reasoning.push("", final=True) + "\n"
            self._thinking = False
        sys.stdout.write(shown + self._content.push(delta.content, final))
        sys.stdout.flush()


class _Structured(_Plain):
    """Only the JSON goes to stdout, so that a program can read it. The reasoning before it goes to stderr."""

    def __init__(self, reply: Reply, quiet: bool) -> None:
        super().__init__()
        self._reply, self._quiet, self._line = reply, quiet, ""

    def write(self, text: str, final: bool) -> None:
        delta = self._reply.push(text, final)
        *lines, self._line = (self._line + delta.reasoning).split("\n")
        if self._line and (delta.content or final):
            lines, self._line = [*lines, self._line], ""
        if lines and not self._quiet:
            note("\n".join(lines))
        super().write(delta.content, final)


def _columns() -> int:
    return shutil.get_terminal_size().columns or 80


class Completion:
    """The text that follows a prompt."""

    def __init__(self, runtime: Runtime, request: Request, quiet: bool) -> None:
        self.runtime, self.request, self._quiet = runtime, request, quiet

    def show(self) -> None:
        screen, first = self._screen(), self.request
        try:
            self._read_prompt()
            for piece in self._pieces():
                screen.write(piece, final=False)
        finally:
            self.request.cancel()
            screen.write("", final=True)
            self._after()
        if self.out_of_context():
            note(f"stopped: the context of {self.runtime.context} tokens is full; ask for less{self.runtime.more_room}")
        if not self._quiet:
            note(_speed(first, self.request))

    def _screen(self) -> _Plain | _Rendered:
        return _Plain()

    def _pieces(self) -> Iterator[str]:
        return self.runtime.stream(self.request)

    def _after(self) -> None:
        """Say what would have broken into the text."""

    def _read_prompt(self) -> None:
        """A long one gets a progress bar. Its first step tells how much of it is cached."""
        request, scheduler = self.request, self.runtime.scheduler

        def compute(length: int) -> None:
            self.runtime.worker.run(scheduler, [request], lambda: request.finish_reason or request.progress >= length)

        compute(1)
        lengths = range(request.computed, request.prompt_tokens, 1 if request.chunks else scheduler.batch)
        what = f"Reading {request.prompt_tokens:,} tokens{' of images and text' * bool(request.chunks)}"
        for length in () if self._quiet else track(lengths, what):
            compute(length + 1)

    def out_of_context(self) -> bool:
        request = self.request
        return request.finish_reason == "length" and len(request.history) == self.runtime.context


class Answer(Completion):
    """The assistant's turn in a conversation. The oldest exchanges make way for it, before it and during it.

    They go only once the context is full. The exchange before the question never does, since the question may be
    about nothing else.
    """

    def __init__(
        self, runtime: Runtime, asked: Conversation, settings: Settings, reasoning: bool | None, quiet: bool
    ) -> None:
        self.runtime, self._quiet, self._settings, self._reasoning = runtime, quiet, settings, reasoning
        self._asked, self._reported = asked, asked.first
        self._turn = self._prepare(asked.first, runtime.context - 1) or self._drop(runtime.context - 1)
        super().__init__(
            runtime, runtime.request(list(self._turn.prompt), self._turn.settings, self._turn.chunks), quiet
        )
        self._after()

    @property
    def conversation(self) -> Conversation:
        """With the answer so far."""
        delta = self._turn.reply().push(self.request.text, final=True)
        reasoning = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        return self._asked.then("assistant", delta.content, **reasoning)

    def show_and_keep(self, keep: Callable[[Conversation], None]) -> None:
        """However the answer ends, `keep` gets the conversation with as much of it as there is."""

        def keep_so_far() -> None:
            if self.request.tokens or not self.request.error:
                keep(self.conversation)

        try:
            try:
                self.show()
            finally:
                keep_so_far()
        except (KeyboardInterrupt, SystemExit):
            keep_so_far()  # a closed terminal fails a write first, and its signal then cuts into `keep`
            raise

    def _screen(self) -> _Plain | _Rendered:
        if (structure := self._turn.settings.structure) and structure.thinks:
            return _Structured(self._turn.reply(), self._quiet)
        return _Rendered(self._turn.reply()) if takes_styles() and not self._settings.constrained else _Plain()

    def _pieces(self) -> Iterator[str]:
        shown = 0
        while True:
            for piece in super()._pieces():
                if self._can_go_on():
                    break  # the piece may end in half a character, or the start of a stop string
                shown += len(piece)
                yield piece
            if not self._can_go_on():
                return
            self._go_on()
            self.request.unread.clear()
            self.request.unread.append(self.request.text[shown:])

    def _can_go_on(self) -> bool:
        limited = len(self.request.tokens) == self._settings.max_tokens
        return self.out_of_context() and not limited and bool(self._later_starts())

    def _later_starts(self) -> list[int]:
        """Where the turns that the model sees could start instead."""
        return [index for index in self._asked.questions[:-1] if index > self._asked.first]

    def _go_on(self) -> None:
        """The same answer follows a shorter prompt. Taking its tokens again restores the grammar and the stream."""
        cut = self.request
        self._turn = self._drop(cut.prompt_tokens - 1)
        request = self.runtime.request(list(self._turn.prompt), self._turn.settings, self._turn.chunks)
        for token in cut.tokens:
            request.take(token)
        request.generation_seconds, self.request = cut.generation_seconds, request

    def _prepare(self, first: int, room: int) -> Turn | None:
        """None if the turns from `first` on take more than `room` tokens."""
        try:
            turn = self._turn_from(first)
        except ContextError:
            return None
        return turn if len(turn.prompt) <= room else None

    def _turn_from(self, first: int) -> Turn:
        messages = self._asked._replace(first=first).seen
        return prepare_chat(self.runtime, messages, self._settings, reasoning=self._reasoning)

    def _drop(self, room: int) -> Turn:
        """Drop what does not fit in `room` tokens.

        What stays must be computed again, so more goes, until half of the room is free or a document is next.
        """
        asked, context = self._asked, self.runtime.context
        starts = self._later_starts() or [asked.first]

        def fitting(room: int) -> int:
            return bisect_left(starts, True, hi=len(starts) - 1, key=lambda first: bool(self._prepare(first, room)))

        def is_document(index: int) -> bool:
            return count_tokens(asked.turns[index]["content"], self.runtime) > context // 8

        *spare, roomy = starts[fitting(room) : fitting(room // 2) + 1]
        first = next(filter(is_document, spare), roomy)
        if not (turn := self._prepare(first, context - 1)):
            if len(asked.questions) == 1:
                return self._turn_from(first)  # which is refused, with its length
            raise ContextError(
                f"this message and the exchange before it do not fit in a context of {context} tokens; start a new "
                f"conversation (with /clear, or without --continue){self.runtime.more_room}"
            )
        self._asked = asked._replace(first=first)
        return turn

    def _after(self) -> None:
        asked = self._asked
        dropped = [excerpt(asked.turns[index]) for index in asked.questions if self._reported <= index < asked.first]
        self._reported = asked.first
        if dropped:
            exchanges = counted(len(dropped), "old exchange")
            note(f"Dropped {exchanges} to make room in the context of {self.runtime.context} tokens (-c):")
            note("\n".join(["  ..."] * (len(dropped) > _LISTED) + [f"  > {line}" for line in dropped[-_LISTED:]]))


def _speed(first: Request, last: Request) -> str:
    computed, cached, count = first.prompt_tokens - first.cached_tokens, first.cached_tokens, len(last.tokens)
    # The first token comes from the prompt's step.
    return (
        f"prompt: {computed} tokens{_rate(computed, first.prompt_seconds)}{f', {cached} reused' if cached else ''}"
        f" | generation: {count} tokens{_rate(count - 1, last.generation_seconds)}"
    )


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if seconds else ""
