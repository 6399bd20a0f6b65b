"""OpenAI's response bodies, from the progress of requests."""

import codecs
import json
import time
import uuid
from collections.abc import Iterator, Sequence

from minillm.errors import BackendError, ContextError
from minillm.runtime.request import Request
from minillm.runtime.sampling import Logprob
from minillm.server.openai.bodies import ChatBody, CompletionBody, Sampled
from minillm.server.protocol import Answer, ApiError, Json
from minillm.server.service import Service
from minillm.text.replies import Reply
from minillm.text.stream import is_tag


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(error.status)
    code = "context_length_exceeded" if isinstance(error.cause, ContextError) else code
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


class Choice:
    """Follows one request, which another thread advances. This is a completion's form."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.finished = False
        self._tokenizer = request.tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters_read = self._characters_scored = self._tokens_scored = 0

    def read(self, streaming: bool) -> Json | None:
        """What is new since the last call, as an entry of `choices`."""
        request = self.request
        reason = request.finish_reason  # read first: by the time it is set, all the text is there
        if reason == "cancelled":
            raise request.error or BackendError("the answer was cancelled")
        text = "".join(request.unread.popleft() for _ in range(len(request.unread)))
        if self.finished or not (text or reason):
            return None
        self.finished = reason is not None
        self._characters_read += len(text)
        logprobs = None if request.settings.logprobs is None else self._logprobs(list(self._new_scores()))
        return {"logprobs": logprobs, "finish_reason": reason} | self._body(text, streaming)

    def _new_scores(self) -> Iterator[tuple[int, Logprob]]:
        """Offsets and scores of the tokens whose text has come out, so none of a stop string or the turn's end."""
        for score in self.request.logprobs[self._tokens_scored :]:
            if self._characters_scored >= self._characters_read or score.token in self._tokenizer.end_ids:
                return
            yield self._characters_scored, score
            piece = self._tokenizer.piece(score.token, special=is_tag(self._tokenizer, score.token))
            self._characters_scored += len(self._decoder.decode(piece))
            self._tokens_scored += 1

    def _spell(self, token: int) -> str:
        return self._tokenizer.piece(token, special=True).decode(errors="backslashreplace")

    def _body(self, text: str, streaming: bool) -> Json:
        return {"text": text}

    def _logprobs(self, scores: list[tuple[int, Logprob]]) -> Json:
        return {
            "tokens": [self._spell(score.token) for _, score in scores],
            "token_logprobs": [score.logprob for _, score in scores],
            "top_logprobs": [{self._spell(token): value for token, value in score.top.items()} for _, score in scores],
            "text_offset": [offset for offset, _ in scores],
        }


class ChatChoice(Choice):
    def __init__(self, request: Request, reply: Reply) -> None:
        super().__init__(request)
        self._reply = reply
        self._opening: Json = {"role": "assistant"}  # only the first delta has it

    def _body(self, text: str, streaming: bool) -> Json:
        reasoning, content, called = self._reply.push(text, self.finished)
        calls = [
            {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            | ({"index": index} if streaming else {})
            for index, call in enumerate(called)
        ]
        parts = {"reasoning_content": reasoning, "content": content, "tool_calls": calls}
        message, self._opening = self._opening | {key: part for key, part in parts.items() if part}, {}
        ending = {"finish_reason": "tool_calls"} if calls and self.request.finish_reason == "stop" else {}
        return ({"delta": message} if streaming else {"message": {"content": None if calls else ""} | message}) | ending

    def _logprobs(self, scores: list[tuple[int, Logprob]]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._spell(token), "logprob": value, "bytes": list(self._tokenizer.piece(token, True))}

        tops = ((entry(token, value), [entry(*other) for other in top.items()]) for _, (token, value, top) in scores)
        return {"content": [chosen | {"top_logprobs": others} for chosen, others in tops]}


class Choices(Answer):
    def __init__(self, service: Service, body: Sampled, choices: Sequence[Choice], prefix: str, kind: str) -> None:
        self.requests = [choice.request for choice in choices]
        self.stream_type = "text/event-stream" if body.stream else None
        self._body, self._choices, self._one_a_prompt = body, choices, self.requests[:: body.n]
        identity = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": kind, "created": int(time.time()), "model": service.name}

    def whole(self) -> Json:
        return self._usage() | {"choices": self._entries()}

    def news(self) -> str:
        return _events([self._head | {"choices": [entry]} for entry in self._entries()])

    def ending(self, error: ApiError | None) -> str:
        last = [error_body(error)] if error else [self._usage()] * self._body.stream_options.include_usage
        return _events(last) + "data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt = sum(request.prompt_tokens for request in self._one_a_prompt)
        cached = sum(request.cached_tokens for request in self._one_a_prompt)
        completion = sum(len(request.tokens) for request in self.requests)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return self._head | {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _entries(self) -> list[Json]:
        entries = [choice.read(self._body.stream) for choice in self._choices]
        return [{"index": index} | entry for index, entry in enumerate(entries) if entry]


def _events(bodies: list[Json]) -> str:
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)


def completion(service: Service, data: bytes) -> Answer:
    body = CompletionBody.model_validate_json(data)
    settings, prompts = service.settings(body.options()), map(service.runtime.encode, body.prompts())
    choices = [Choice(request) for prompt in prompts for request in service.complete(prompt, settings, body.n)]
    return Choices(service, body, choices, "cmpl", "text_completion")


def chat(service: Service, data: bytes) -> Answer:
    body = ChatBody.model_validate_json(data)
    settings, toolbox = service.settings(body.options()), body.toolbox(service.runtime.template.source)
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    choices = [ChatChoice(*each) for each in service.chat(messages, toolbox, body.reasoning(), settings, body.n)]
    return Choices(service, body, choices, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
