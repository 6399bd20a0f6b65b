"""An answer as Python's users hold it: text to iterate over, a message, or a typed value."""

import json
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from typing_extensions import Self, TypeVar

from minillm.errors import AnswerError
from minillm.runtime.prompt import Chunk
from minillm.runtime.request import FinishReason, Request
from minillm.runtime.runtime import Runtime
from minillm.runtime.sampling import Logprob
from minillm.runtime.settings import Settings

if TYPE_CHECKING:
    from minillm.text.chat.replies import Reply

T = TypeVar("T", default=Any)


def inner(name: str) -> Any:
    """An attribute of the wrapped object."""
    return property(attrgetter(f"_inner.{name}"))


def in_event_loop() -> bool:
    """A program that has not imported asyncio is spared that."""
    with suppress(KeyError, AttributeError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False


class Prepared(NamedTuple):
    """What an answer is computed from, and how it is read."""

    prompt: list[int]
    settings: Settings
    reply: "Callable[[], Reply] | None" = None
    parse: Callable[[str], Any] | None = None
    chunks: tuple[Chunk, ...] = ()

    @staticmethod
    def parser(settings: Settings) -> Callable[[str], Any] | None:
        return None if settings.json_schema is None else json.loads


class Generation(Iterator[str], Generic[T]):
    """Yields pieces of text, computing them as they are asked for. Made by `Model.generate` and `Model.chat`.

    `str(answer)` finishes it and gives its text. In a coroutine, use `async for` or `await answer`.
    """

    text: str = inner("text")  # so far
    tokens: list[int] = inner("tokens")  # with the one that ended the turn, if there was one
    finish_reason: FinishReason | None = inner("finish_reason")
    logprobs: list[Logprob] = inner("logprobs")  # one for each token, if asked for
    prompt_tokens: int = inner("prompt_tokens")
    cached_tokens: int = inner("cached_tokens")  # of the prompt, reused from earlier work
    prompt_seconds: float = inner("prompt_seconds")  # until the first token
    generation_seconds: float = inner("generation_seconds")  # from then on

    def __init__(self, runtime: Runtime, prepare: Callable[[], Prepared], name: str = "") -> None:
        """Templates, tokenizing and grammars take a while, so in an event loop they wait for the first read.

        `name` begins the errors of `parsed`.
        """
        self._runtime, self._prepare, self._preparing = runtime, prepare, threading.Lock()
        self._request: Request | None = None
        self._name, self._closed = name, False
        self._parsed: list[T] = []  # once it is known
        if not in_event_loop():
            self._start()

    def _start(self) -> Request:
        with self._preparing:
            if self._request is None:
                prompt, settings, self._reply, self._parse, chunks = self._prepare()
                self._request = self._runtime.request(prompt, settings, chunks)
                del self._prepare
                if self._closed:
                    self._request.cancel()
        return self._request

    @property
    def _inner(self) -> Request:
        return self._request or self._start()

    def __next__(self) -> str:
        return next(self._runtime.stream(self._inner))

    def __str__(self) -> str:
        deque(self, maxlen=0)
        return self.text

    def message(self) -> dict[str, Any]:
        """Finish the answer, and return it as an assistant's message that can be added to the conversation.

        It has `content` and, if there are any, `reasoning_content` and `tool_calls`, whose arguments are dictionaries.
        """
        text = str(self)
        cut = self.finish_reason != "stop"
        reasoning, content, calls = self._reply().push(text, True, cut) if self._reply else ("", text, [])
        functions = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
        called = [{"id": call_id(at), "type": "function", "function": each} for at, each in enumerate(functions)]
        parts = {"reasoning_content": reasoning, "tool_calls": called}
        return {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}

    @property
    def parsed(self) -> T:
        """Finish the answer, and return it as its `response_format`, or as plain data if it has a `json_schema`.

        It raises AnswerError if the answer was cut or is invalid. An answer that has neither gives None.
        """
        if not self._parsed:
            message = self.message()
            try:
                self._parsed = [self._read(message, self._parse) if self._parse else None]  # type: ignore[list-item]
            except AnswerError as error:
                raise AnswerError(f"{self._name}{error}") from error.__cause__
        return self._parsed[0]

    def _read(self, message: dict[str, Any], parse: Callable[[str], T]) -> T:
        if self.finish_reason != "stop":  # even if it parses: 12 may be the start of 120
            is_full = len(self._inner.history) >= self._runtime.context
            remedy = f"raise {'the context' if is_full else 'max_tokens'}" if self.finish_reason == "length" else ""
            raise AnswerError(f"the answer was cut after {len(self.tokens):,} tokens; {remedy or 'it was closed'}")
        if "tool_calls" in message:
            raise AnswerError("the model called a tool instead of answering; message() has the call")
        return parse(message["content"])

    def close(self) -> None:
        """Stop generating. Any thread may call this."""
        self._closed = True
        if self._request:
            self._request.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        request = await self._advanced(whole=False)
        if request.unread:
            return request.unread.popleft()
        raise request.error or StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._advanced(whole=True).__await__()
        str(self)
        return self

    async def _advanced(self, whole: bool) -> Request:
        """Once it has finished or, unless the `whole` is wanted, has text to read."""
        import asyncio

        from minillm.api import tasks

        tasks.close_with_task(self)
        try:
            request = self._request or await asyncio.to_thread(self._start)
            await tasks.wait(self._runtime, request, whole)
        except asyncio.CancelledError:
            self.close()
            raise
        return request


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine characters
