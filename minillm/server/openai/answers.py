"""OpenAI's response bodies, from the progress of requests."""

import base64
import codecs
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from minillm.errors import ContextError, InputError
from minillm.runtime.sampling import Logprob
from minillm.server.errors import ApiError
from minillm.server.openai.bodies import ChatBody, CompletionBody, EmbeddingsBody, Sampled, reasoning_of
from minillm.server.protocol import EVENTS, Answer, Json, Ready, events, new_id
from minillm.server.scores import Scores
from minillm.server.service import Reader, Service
from minillm.text.chat.replies import CallPiece, Delta


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = error.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(error.status)
    code = "context_length_exceeded" if isinstance(error.cause, ContextError) else code
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


class Choice:
    """One entry of `choices`. This is a completion's form."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.request, self._tokenizer = reader, reader.request, reader.request.tokenizer
        self._scores = Scores(reader)

    def read(self, streaming: bool) -> Json | None:
        """What is new since the last call."""
        if not (delta := self.reader.read()):
            return None
        logprobs = None if self.request.settings.logprobs is None else self._logprobs(list(self._scores.new()))
        reason = self.request.finish_reason if self.reader.finished else None
        return {"logprobs": logprobs, "finish_reason": reason} | self._body(delta, streaming)

    def _body(self, delta: Delta, streaming: bool) -> Json:
        return {"text": delta.content}

    def _logprobs(self, scores: list[tuple[int, Logprob]]) -> Json:
        return {
            "tokens": [self._scores.spell(score.token) for _, score in scores],
            "token_logprobs": [score.logprob for _, score in scores],
            "top_logprobs": [
                {self._scores.spell(token): value for token, value in score.top.items()} for _, score in scores
            ],
            "text_offset": [offset for offset, _ in scores],
        }


class EchoChoice(Choice):
    """The prompt comes first. Every token is scored, since evaluations find the prompt's end by counting back."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._scores, self._prompt = (
            Scores(reader, every_token=True),
            self.request.history[: self.request.prompt_tokens],
        )
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._starts = [0, *accumulate(len(decoder.decode(self._tokenizer.piece(each))) for each in self._prompt)]
        self._text = b"".join(map(self._tokenizer.piece, self._prompt)).decode(errors="replace")

    def _body(self, delta: Delta, streaming: bool) -> Json:
        text, self._text = self._text + delta.content, ""
        return {"text": text}

    def _logprobs(self, scores: list[tuple[int, Logprob]]) -> Json:
        prompt, self._prompt = self._prompt, []
        earlier = [*zip(self._starts[1:], self.request.prompt_logprobs, strict=False)] if prompt else []
        logprobs = super()._logprobs([*earlier, *((self._starts[-1] + offset, score) for offset, score in scores)])
        for token in prompt[:1]:  # nothing predicts it
            for key, value in zip(logprobs, (self._scores.spell(token), None, None, 0), strict=True):
                logprobs[key].insert(0, value)
        return logprobs


class ChatChoice(Choice):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._opening: Json = {"role": "assistant"}  # only the first delta has it

    def _body(self, delta: Delta, streaming: bool) -> Json:
        reasoning, content, _ = delta
        calls = [({"index": piece.number} if streaming else {}) | _call(piece) for piece in self.reader.call_pieces()]
        parts = {"reasoning_content": reasoning, "content": content, "tool_calls": calls}
        message, self._opening = self._opening | {key: part for key, part in parts.items() if part}, {}
        ending = {"finish_reason": "tool_calls"} if self.reader.called else {}
        return ({"delta": message} if streaming else {"message": {"content": None if calls else ""} | message}) | ending

    def _logprobs(self, scores: list[tuple[int, Logprob]]) -> Json:
        return {"content": [self._scores.entry(score) for _, score in scores]}


def _call(piece: CallPiece) -> Json:
    """Clients join every string of a call's pieces, so only the first has its id and name."""
    if not piece.first:
        return {"function": {"arguments": piece.text}}
    return {"id": new_id("call_"), "type": "function", "function": {"name": piece.name, "arguments": piece.text}}


class Choices(Answer):
    def __init__(self, service: Service, body: Sampled, choices: Sequence[Choice], prefix: str, kind: str) -> None:
        self.requests = [choice.request for choice in choices]
        self.stream_type = EVENTS if body.stream else None
        self._body, self._choices, self._one_a_prompt = body, choices, self.requests[:: body.n]
        identity = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": service.name}

    def whole(self) -> Json:
        return self._usage() | {"choices": self._entries()}

    def news(self) -> str:
        return events([self._head | {"choices": [entry]} for entry in self._entries()])

    def ending(self, error: ApiError | None) -> str:
        last = [error_body(error)] if error else [self._usage()] * self._body.stream_options.include_usage
        return events(last) + "data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt = sum(request.prompt_tokens for request in self._one_a_prompt)
        cached = sum(request.cached_tokens for request in self._one_a_prompt)
        completion = sum(len(request.tokens) for request in self.requests)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return self._head | {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _entries(self) -> list[Json]:
        entries = [choice.read(self._body.stream) for choice in self._choices]
        return [{"index": index} | entry for index, entry in enumerate(entries) if entry]


def completion(service: Service, body: CompletionBody) -> Answer:
    options = body.options(body.response_format.wanted()) | {"logprobs": body.logprobs}
    settings, prompts = service.settings(options), body.prompts()
    settings = replace(settings, prompt_logprobs=body.echo and body.logprobs is not None)
    if body.suffix and not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError("with a suffix, the prompt must be text")
    encoded = (service.infill(each, body.suffix) if body.suffix else service.runtime.encode(each) for each in prompts)
    readers = (Reader(request) for prompt in encoded for request in service.complete(prompt, settings, body.n))
    return Choices(service, body, [*map(EchoChoice if body.echo else Choice, readers)], "cmpl", "text_completion")


def chat(service: Service, body: ChatBody) -> Answer:
    turn = service.turn(
        [message.for_template() for message in body.messages],
        body.chosen(),
        [tool.function for tool in body.tools if body.tool_choice != "none"],
        body.choice(),
        variables=body.chat_template_kwargs,
        **reasoning_of(body.reasoning_effort),
    )
    choices = [*map(ChatChoice, service.readers(turn, body.n))]
    return Choices(service, body, choices, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")


def embeddings(service: Service, body: EmbeddingsBody) -> Answer:
    vectors, tokens, cut = service.embed(body.input, body.truncate, body.dimensions)
    packed = body.encoding_format == "base64"
    rows = [base64.b64encode(row.astype("<f4")).decode() for row in vectors] if packed else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Ready({"object": "list", "data": data, "model": service.name, "usage": usage}, tokens, cut)
