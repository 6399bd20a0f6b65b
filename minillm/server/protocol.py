"""What a protocol tells the core: its routes, and the shape of its answers and errors."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

from minillm.runtime.model_file import Purpose
from minillm.runtime.request import Request
from minillm.server.bodies import Body
from minillm.server.errors import ApiError
from minillm.server.service import Reader
from minillm.text.chat.replies import CallPiece

Json = dict[str, Any]
Kind = Literal["reasoning", "content", "call"]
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
    kind: Kind
    index: int
    name: str = ""  # of a call's tool
    text: str = ""  # or its arguments
    id: str = field(default_factory=lambda: new_id(""))


class Blocks(Answer):
    """An answer that is a list of blocks. In a stream each opens, grows and closes, in named events."""

    def __init__(self, reader: Reader, stream: bool) -> None:
        self.reader, self.request, self.requests = reader, reader.request, [reader.request]
        self.stream_type, self.blocks, self._begun = EVENTS if stream else None, list[Block](), False
        self._open: Block | None = None
        self._indices = count()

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

    def abandoned(self, block: Block) -> Iterable[Json]:
        """For a call that a limit has cut. Clients run a call when it closes, so by default it never does."""
        return ()

    def send(self, bodies: Iterable[Json]) -> str:
        return events(bodies, named=True)

    def whole(self) -> Json:
        list(self._advance())
        return self.body()

    def news(self) -> str:
        return self.send(self._advance())

    def ending(self, error: ApiError | None) -> str:
        self._drop_unfinished_call()
        return self.send(self.ended(error))

    def _advance(self) -> Iterator[Json]:
        delta, pieces = self.reader.read(), self.reader.call_pieces()
        if not self._begun:
            self._begun = True
            yield from self.began()
        if not delta:
            return
        if pieces and not pieces[0].first:  # text that comes with it was written after that call
            yield from self._add_piece(pieces.pop(0))
        if self.reader.finished and (call := self._drop_unfinished_call()):
            yield from self.abandoned(call)
        yield from self._add("reasoning", delta.reasoning)
        yield from self._add("content", delta.content)
        for piece in pieces:
            yield from self._add_piece(piece)
        if self.reader.finished:
            yield from self._close()

    def _add(self, kind: Kind, text: str, name: str = "") -> Iterator[Json]:
        if not text:
            return
        if not self._open or self._open.kind != kind:
            yield from self._close()
            self._open = Block(kind, next(self._indices), name)
            self.blocks.append(self._open)
            yield from self.opened(self._open)
        self._open.text += text
        yield from self.grew(self._open, text)

    def _add_piece(self, piece: CallPiece) -> Iterator[Json]:
        yield from self._add("call", piece.text, piece.name)
        if piece.last:
            yield from self._close()

    def _close(self) -> Iterable[Json]:
        block, self._open = self._open, None
        return self.closed(block) if block else ()

    def _drop_unfinished_call(self) -> Block | None:
        if self._open and self._open.kind == "call":
            self._open = None
            return self.blocks.pop()
        return None
