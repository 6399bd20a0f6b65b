"""Ollama's routes that run a model."""

import json
import time
from collections.abc import Callable, Sequence

from minillm.errors import InputError
from minillm.runtime.chat import Turn
from minillm.server.bodies import Function
from minillm.server.errors import ApiError
from minillm.server.ollama.bodies import ChatBody, EmbedBody, GenerateBody, Generating, Kept, OldEmbedBody
from minillm.server.ollama.context import read_context, write_context
from minillm.server.ollama.models import timestamp
from minillm.server.protocol import Answer, Json, Ready, new_id
from minillm.server.scores import Scores
from minillm.server.service import Reader, Service
from minillm.server.truncation import Fitted, fit
from minillm.text.chat.replies import Delta

_NOTHING = Delta("", "", [])


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


class Lines(Answer):
    """Each line of a stream is a whole response, which holds only what is new."""

    def __init__(
        self, service: Service, body: Generating, reader: Reader, shape: Callable[[Delta], Json], cut: str = ""
    ) -> None:
        self.requests, self.stream_type = [reader.request], "application/x-ndjson" if body.stream else None
        self._name, self._reader, self._shape, self._began = service.name, reader, shape, time.perf_counter()
        self._scores, self._said, self.cut = Scores(reader), "", cut

    def whole(self) -> Json:
        return _response(self._name, self._read() or self._shape(_NOTHING)) | self._totals()

    def news(self) -> str:
        return _line(_response(self._name, fields)) if (fields := self._read()) else ""

    def _read(self) -> Json | None:
        delta = self._reader.read() or _NOTHING
        self._said += delta.content
        if scores := [self._scores.entry(score) for _, score in self._scores.new()]:
            return self._shape(delta) | {"logprobs": scores}
        return self._shape(delta) if any(delta) else None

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


class LinesWithContext(Lines):
    def __init__(self, service: Service, body: Generating, reader: Reader, messages: list[Json], cut: str = "") -> None:
        super().__init__(service, body, reader, _as_text, cut)
        self._messages = messages

    def _totals(self) -> Json:
        messages = [*self._messages, {"role": "assistant", "content": self._said}]
        return super()._totals() | {"context": write_context(self._reader.request.tokenizer, messages)}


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


def _fit(service: Service, body: Generating, messages: list[Json], functions: Sequence[Function] = ()) -> Fitted:
    effort = body.think if isinstance(body.think, str) else None
    thinking = None if body.think is None else bool(body.think)

    def prepare(kept: list[Json]) -> Turn:
        return service.turn(kept, body.chosen(), functions, reasoning=thinking, effort=effort)

    return fit(messages, prepare, service.runtime.context, body.truncate)


def chat(service: Service, body: ChatBody) -> Answer:
    if not body.messages:
        return _only_loaded(service, body, _as_message(_NOTHING))
    messages, functions = [each.for_template() for each in body.messages], [tool.function for tool in body.tools]
    turn, _, cut = _fit(service, body, messages, functions)
    return Lines(service, body, service.readers(turn)[0], _as_message, cut)


def generate(service: Service, body: GenerateBody) -> Answer:
    if not (body.prompt or body.suffix or body.images):
        return _only_loaded(service, body, _as_text(_NOTHING))
    runtime, is_raw = service.runtime, body.raw or bool(body.suffix)
    if body.context and is_raw:
        raise InputError("context: it cannot be used with raw or with a suffix; leave it out")
    question = {"role": "user", "content": body.prompt, "images": body.images or None}
    messages = [*read_context(runtime.tokenizer, body.context, body.system), question]
    if not is_raw and runtime.chat_template is not None:
        turn, messages, cut = _fit(service, body, messages)
        return LinesWithContext(service, body, service.readers(turn)[0], messages, cut)
    if body.system or body.images:
        raise InputError(
            f"{'system' if body.system else 'images'}: it needs the chat template, which is not used with raw, "
            "with a suffix, or by a model that has none; leave it out"
        )
    text = "".join(message["content"] for message in messages)
    prompt = service.infill(text, body.suffix) if body.suffix else runtime.encode(text)
    reader = Reader(service.complete(prompt, service.settings(body.chosen()))[0])
    return Lines(service, body, reader, _as_text) if is_raw else LinesWithContext(service, body, reader, messages)


def embed(service: Service, body: EmbedBody) -> Answer:
    if not body.input:
        return Ready({"model": service.name, "embeddings": []})
    began = time.perf_counter_ns()
    vectors, tokens, cut = service.embed(body.input, body.truncate, body.dimensions)
    totals = {"total_duration": time.perf_counter_ns() - began, "load_duration": 0, "prompt_eval_count": tokens}
    return Ready({"model": service.name, "embeddings": vectors.tolist()} | totals, tokens, cut)


def old_embed(service: Service, body: OldEmbedBody) -> Answer:
    if body.prompt is None:
        return Ready({"embedding": []})
    vectors, tokens, cut = service.embed(body.prompt, body.truncate, None)
    return Ready({"embedding": vectors[0].tolist()}, tokens, cut)
