"""What a protocol tells the core: its routes, and the shape of its answers and errors."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minillm.runtime.model_file import Purpose
from minillm.runtime.request import Request
from minillm.server.bodies import Body
from minillm.server.errors import ApiError
from minillm.server.service import Reader

Json = dict[str, Any]
EVENTS = "text/event-stream"


class Answer(ABC):
    """The response to one call. The core runs its requests, on another thread, and asks it what to send."""

    requests: Sequence[Request] = ()
    stream_type: str | None = None  # the media type, if the answer is streamed
    other_tokens = 0  # read without a request, as embeddings are
    cut = ""  # what was left out of the input to make it fit, for the log

    @abstractmethod
    def whole(self) -> Json: ...

    def news(self) -> str:
        """The stream's events since the last call."""
        return ""

    def ending(self, error: ApiError | None) -> str:
        return ""

    def keep_alive(self) -> str:
        """Something that clients pass over."""
        return ": keep-alive\n\n"


@dataclass
class Ready(Answer):
    body: Json
    other_tokens: int = 0
    cut: str = ""

    def whole(self) -> Json:
        return self.body


class Route(NamedTuple):
    body: type[Body]
    start: Callable[[Any, Any], Answer]  # called with the model's Service and the body
    purpose: Purpose | None = "generation"  # of the models that can do its job, unless all can
    loads: bool = True  # otherwise it is called with the Catalogue


class Protocol(NamedTuple):
    answers: Mapping[str, Route]  # POST routes
    error_body: Callable[[ApiError], Json]
    pages: Mapping[str, Callable[..., Json]] = {}  # GET routes, called with the Catalogue and the path's parameters


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def events(bodies: Iterable[Json], named: bool = False) -> str:
    return "".join(f"event: {body.get('type')}\n" * named + f"data: {json.dumps(body)}\n\n" for body in bodies)


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str = ""  # of a call's tool
    text: str = ""  # or its arguments
    id: str = field(default_factory=lambda: new_id(""))


class Blocks(Answer):
    """An answer that is a list of blocks. In a stream each opens, grows and closes, in named events."""

    def __init__(self, reader: Reader, stream: bool) -> None:
        self.reader, self.request, self.requests = reader, reader.request, [reader.request]
        self.stream_type, self.blocks, self._begun = EVENTS if stream else None, list[Block](), False

    @abstractmethod
    def body(self) -> Json: ...

    @abstractmethod
    def began(self) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self, error: ApiError | None) -> Iterable[Json]: ...

    def send(self, bodies: Iterable[Json]) -> str:
        return events(bodies, named=True)

    def whole(self) -> Json:
        list(self._advance())
        return self.body()

    def news(self) -> str:
        return self.send(self._advance())

    def ending(self, error: ApiError | None) -> str:
        return self.send(self.ended(error))

    def _advance(self) -> Iterator[Json]:
        delta = self.reader.read()
        if not self._begun:
            self._begun = True
            yield from self.began()
        if not delta:
            return
        parts: list[Any] = [("reasoning", "", delta.reasoning), ("content", "", delta.content)]
        parts += [("call", *call) for call in delta.calls]
        for kind, name, text in parts:
            if text and (name or not self.blocks or self.blocks[-1].kind != kind):
                yield from self._close_last()
                self.blocks.append(Block(kind, len(self.blocks), name))
                yield from self.opened(self.blocks[-1])
            if text:
                self.blocks[-1].text += text
                yield from self.grew(self.blocks[-1], text)
        if self.reader.finished:
            yield from self._close_last()

    def _close_last(self) -> Iterable[Json]:
        return self.closed(self.blocks[-1]) if self.blocks else ()
