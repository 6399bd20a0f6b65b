"""What is asked of each row, and the columns that its answer fills."""

import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from minillm.errors import InputError, MinillmError
from minillm.runtime.chooser import Chooser
from minillm.runtime.request import Request
from minillm.server.batch import reached_limit
from minillm.server.service import Reader, Service
from minillm.tables.prompt import Filled, RowPrompt
from minillm.tables.records import Record
from minillm.text.chat.schema_prompt import with_schema
from minillm.text.grammar.schema_options import Schema, SchemaOptions
from minillm.text.grammar.schemas import parsed_schema, reading_schema

_ROWS_AT_ONCE = 1024  # bounds the answers that wait for a slow one above them
_Asked = tuple[Request, Callable[[], list[Any]]]  # and what reads its values, once it has ended


class Outcome(NamedTuple):
    row: Record
    values: Sequence[Any] = ()  # one for each of the question's columns, or none
    cut_by: str | None = None  # -n or -c
    error: MinillmError | None = None


class Question(ABC):
    columns: list[str]

    def __init__(self, service: Service, system: str | None) -> None:
        self.service, self._system = service, system

    @abstractmethod
    def ask(self, prompt: Filled) -> _Asked: ...

    def _messages(self, prompt: Filled) -> list[dict[str, str]]:
        system = [] if self._system is None else [{"role": "system", "content": self._system}]
        return [*system, {"role": "user", "content": prompt.text}]


class Written(Question):
    """The model writes its answer, as text or as JSON."""

    def __init__(self, service: Service, system: str | None, raw: bool) -> None:
        super().__init__(service, system)
        self._raw, self._settings = raw or service.runtime.chat_template is None, service.settings({})
        if self._raw and system:
            raise InputError("text to continue has no place for --system; put it in the prompt (-p)")
        with reading_schema():
            self._schema = None if (given := self._settings.json_schema) is None else parsed_schema(given)
            self._fields = _fields(self._schema) if self._schema else []
        self.columns = self._fields or ["answer"]

    def ask(self, prompt: Filled) -> _Asked:
        if self._raw:
            reader = Reader(self.service.complete(self._tokens(prompt), self._settings)[0])
        else:
            messages = self._messages(prompt)
            turn = self.service.turn(with_schema(messages, self._schema) if self._schema else messages, {})
            (reader,) = self.service.readers(turn)
        return reader.request, lambda: self._values(reader)

    def _tokens(self, prompt: Filled) -> list[int]:
        """The prompt may spell control tokens, but in a cell they stay text."""
        tokenizer = self.service.runtime.tokenizer

        def allowed(token: int, start: int) -> bool:
            return token not in tokenizer.control_ids or not any(start in cell for cell in prompt.cells)

        self.service.runtime.check_length(prompt.text)
        bos, tokens = tokenizer.encode("", bos=True), tokenizer._encode(prompt.text, allowed)  # noqa: SLF001
        return tokens if tokens[:1] == bos else bos + tokens

    def _values(self, reader: Reader) -> list[Any]:
        text = delta.content if (delta := reader.read()) else ""
        if not text.strip() and reader.request.finish_reason == "length":
            raise InputError("a limit was reached before the answer began; raise -n or -c, or use --reasoning off")
        if self._schema is None:
            return [text.strip()]
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"its answer cannot be read: {error}") from None
        return [(value or {}).get(name) for name in self._fields] or [value]


class Chosen(Question):
    """The answer is the likeliest of some labels."""

    def __init__(self, service: Service, system: str | None, labels: Sequence[str]) -> None:
        super().__init__(service, system)
        self._chooser, self.columns = Chooser(service.runtime, labels), ["answer", "probability"]

    def ask(self, prompt: Filled) -> _Asked:
        choice = self._chooser.request(self._messages(prompt))
        return choice, lambda: [choice.best, round(choice.probabilities[choice.best], 6)]


def _fields(schema: Schema) -> list[str]:
    """The keys of its objects, or none if an answer may hold anything beside those."""
    options = SchemaOptions(schema)
    shapes = [each for each in options.of((schema,)) if each.get("type") != "null"]
    for shape in shapes:
        if shape.get("type") != "object" or options.of(shape["additionalProperties"]) or "patternProperties" in shape:
            return []
    return [*dict.fromkeys(name for shape in shapes for name in shape["properties"])]


def answer(rows: Iterable[Record], prompt: RowPrompt, question: Question, parallel: int) -> Iterator[Outcome]:
    """In the rows' order. A row that gives the prompt no text is not asked, since the model would invent one."""
    runtime, waiting = question.service.runtime, iter(rows)
    unwritten, ended = deque[int](), dict[int, Outcome]()  # by their lines
    running = dict[Request, tuple[Record, Callable[[], list[Any]]]]()

    def requests(group: Iterable[Record]) -> Iterator[Request]:
        for row in group:
            unwritten.append(row.line)
            if prompt.is_blank(row.cells):
                ended[row.line] = Outcome(row)
                continue
            try:
                request, read = question.ask(prompt.fill(row.cells))
            except MinillmError as error:
                ended[row.line] = Outcome(row, error=error)
            else:
                running[request] = row, read
                yield request

    def ready() -> Iterator[Outcome]:
        while unwritten and unwritten[0] in ended:
            yield ended.pop(unwritten.popleft())

    for first in waiting:
        for request in runtime.completed(requests(chain([first], islice(waiting, _ROWS_AT_ONCE - 1))), parallel):
            row, read = running.pop(request)
            try:
                if request.error:
                    raise request.error
                cut_by = reached_limit(request, runtime.context)
                ended[row.line] = Outcome(row, read(), cut_by)
            except MinillmError as error:
                ended[row.line] = Outcome(row, error=error)
            yield from ready()
        yield from ready()
