"""Ollama's routes that run a model."""

import json
import math
import re
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from minillm.errors import InputError
from minillm.server.bodies import EMBEDDING_OPTIONS, MAX_TOOLS, Body, Function, Message, Reasoning, Sampling, past_call
from minillm.server.errors import ApiError
from minillm.server.fields import Part
from minillm.server.ollama.models import timestamp
from minillm.server.protocol import Answer, Json, Ready, new_id
from minillm.server.service import Reader, Service
from minillm.text.chat.replies import Delta

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)}|$)"
_NOTHING = Delta("", "", [])


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


def _seconds(duration: Any) -> Any:
    """Go's notation, such as 1h30m."""
    if not isinstance(duration, str):
        return duration
    if len(duration) > 40 or not re.fullmatch(rf"[-+]?(?:{_AMOUNT})+", duration):
        raise ValueError('give seconds, or a duration such as "5m"')
    total = sum(float(number) * _UNITS[unit or "s"] for number, unit in re.findall(_AMOUNT, duration))
    return -total if duration.startswith("-") else total


def _no_images(images: Any) -> Any:
    if images:
        raise ValueError("only text is supported, and not images")
    return None


NoImages = Annotated[None, BeforeValidator(_no_images)]


class Kept(Body):
    keep_alive: Annotated[float | None, BeforeValidator(_seconds)] = None
    sampling: Sampling = Field(Sampling.model_construct(), alias="options")

    def idle_seconds(self) -> float | None:
        return self.keep_alive if self.keep_alive is None or self.keep_alive >= 0 else math.inf


class Generating(Kept, Sampling):
    """Options are read beside `options` too, where other protocols have them."""

    INSTEAD = {  # noqa: RUF012
        **dict.fromkeys(("response_format", "output_config", "schema"), "format"),
        **dict.fromkeys(("thinking", "reasoning", "reasoning_effort", "enable_thinking"), "think"),
        "system": 'a first message with the role "system"',
        "context": "/api/chat, with the whole conversation",
    }

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high"] | None = None

    def chosen(self) -> dict[str, Any]:
        merged = self.model_copy(update=self.sampling.options())
        options = merged.options({"type": "object"} if self.format == "json" else self.format or None)
        if options.get("max_tokens", 0) < 0:  # -2 is to fill the context
            options["max_tokens"] = -1
        return options

    def reader(self, service: Service, messages: list[Json], functions: list[Function]) -> Reader:
        effort = self.think if isinstance(self.think, str) else None
        thinking = None if self.think is None else bool(self.think)
        return service.readers(service.turn(messages, self.chosen(), functions, reasoning=thinking, effort=effort))[0]


class Called(Part):
    name: str
    arguments: dict[str, Any] = Field({})


class PastCall(Part):
    id: str = "call00000"  # Mistral's templates want nine characters
    function: Called


class ChatMessage(Message):
    TEXT = ("content", "tool_calls", "thinking")

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: Reasoning = None
    images: NoImages = None
    tool_calls: list[PastCall] = Field([])
    tool_name: str | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        calls = [past_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        fields = {"name": self.tool_name, "tool_call_id": self.tool_call_id, "tool_calls": calls or None}
        return {"role": self.role, "content": self.content, "reasoning_content": self.thinking or None} | fields


class Tool(Part):
    function: Function


class ChatBody(Generating):
    TEXT = ("messages",)

    messages: list[ChatMessage] = Field([])
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)


class GenerateBody(Generating):
    TEXT = ("prompt", "suffix")

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: NoImages = None


class EmbedBody(Kept):
    TEXT, NEUTRAL = ("input",), EMBEDDING_OPTIONS

    input: str | list[str] = ""
    truncate: bool = False
    dimensions: int | None = None


class OldEmbedBody(Kept):
    TEXT, NEUTRAL = ("prompt",), EMBEDDING_OPTIONS

    prompt: str | None = None


class Lines(Answer):
    """Each line of a stream is a whole response, which holds only what is new."""

    def __init__(self, service: Service, body: Generating, reader: Reader, shape: Callable[[Delta], Json]) -> None:
        self.requests, self.stream_type = [reader.request], "application/x-ndjson" if body.stream else None
        self._name, self._reader, self._shape, self._began = service.name, reader, shape, time.perf_counter()

    def whole(self) -> Json:
        return _response(self._name, self._shape(self._reader.read() or _NOTHING)) | self._totals()

    def news(self) -> str:
        delta = self._reader.read()
        return _line(_response(self._name, self._shape(delta))) if delta and any(delta) else ""

    def ending(self, error: ApiError | None) -> str:
        return _line(error_body(error) if error else self.whole())

    def keep_alive(self) -> str:
        return _line(_response(self._name, self._shape(_NOTHING)))

    def _totals(self) -> Json:
        request = self._reader.request
        seconds = {"total": time.perf_counter() - self._began, "load": 0}
        seconds |= {"prompt_eval": request.prompt_seconds, "eval": request.generation_seconds}
        counts = {"prompt_eval_count": request.prompt_tokens, "eval_count": len(request.tokens)}
        durations = {f"{name}_duration": int(1e9 * value) for name, value in seconds.items()}
        return {"done": True, "done_reason": request.finish_reason} | counts | durations


def _response(name: str, fields: Json) -> Json:
    return {"model": name, "created_at": timestamp(time.time()), **fields, "done": False}


def _line(body: Json) -> str:
    return json.dumps(body) + "\n"


def _as_message(delta: Delta) -> Json:
    calls = [
        {"id": new_id("call_"), "function": {"index": index, "name": name, "arguments": json.loads(arguments)}}
        for index, (name, arguments) in enumerate(delta.calls)
    ]
    parts = {key: part for key, part in {"thinking": delta.reasoning, "tool_calls": calls}.items() if part}
    return {"message": {"role": "assistant", "content": delta.content, **parts}}


def _as_text(delta: Delta) -> Json:
    return {"response": delta.content} | ({"thinking": delta.reasoning} if delta.reasoning else {})


def _only_loaded(service: Service, body: Kept, fields: Json) -> Answer:
    """A call with no prompt is how a client loads or unloads a model."""
    reason = "unload" if body.keep_alive == 0 else "load"
    return Ready(_response(service.name, fields) | {"done": True, "done_reason": reason})


def chat(service: Service, body: ChatBody) -> Answer:
    if not body.messages:
        return _only_loaded(service, body, _as_message(_NOTHING))
    messages, functions = [each.for_template() for each in body.messages], [tool.function for tool in body.tools]
    return Lines(service, body, body.reader(service, messages, functions), _as_message)


def generate(service: Service, body: GenerateBody) -> Answer:
    if not (body.prompt or body.suffix):
        return _only_loaded(service, body, _as_text(_NOTHING))
    if body.raw or body.suffix or service.runtime.chat_template is None:
        if body.system or body.think:
            raise InputError(
                f"{'system' if body.system else 'think'}: it needs the chat template, which is not used with raw, "
                "with a suffix, or by a model that has none; leave it out"
            )
        prompt = service.infill(body.prompt, body.suffix) if body.suffix else service.runtime.encode(body.prompt)
        reader = Reader(service.complete(prompt, service.settings(body.chosen()))[0])
    else:
        messages = [{"role": "system", "content": body.system}] * bool(body.system)
        reader = body.reader(service, [*messages, {"role": "user", "content": body.prompt}], [])
    return Lines(service, body, reader, _as_text)


def embed(service: Service, body: EmbedBody) -> Answer:
    if not body.input:
        return Ready({"model": service.name, "embeddings": []})
    began = time.perf_counter_ns()
    vectors, tokens = service.embed(body.input, body.truncate, body.dimensions)
    totals = {"total_duration": time.perf_counter_ns() - began, "load_duration": 0, "prompt_eval_count": tokens}
    return Ready({"model": service.name, "embeddings": vectors.tolist()} | totals, tokens)


def old_embed(service: Service, body: OldEmbedBody) -> Answer:
    if body.prompt is None:
        return Ready({"embedding": []})
    vectors, tokens = service.embed(body.prompt, False, None)
    return Ready({"embedding": vectors[0].tolist()}, tokens)
