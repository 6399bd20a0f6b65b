"""From a request to generations, and from their progress to OpenAI's response bodies."""

import codecs
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from minillm import BackendError, Generation, InputError, Logprob, Model
from minillm.generation import is_tag
from minillm.server.replies import Reply
from minillm.server.requests import ChatRequest, CompletionRequest
from minillm.server.tools import Toolbox
from minillm.settings import Settings

Json = dict[str, Any]


@dataclass(frozen=True)
class Service:
    """The model, and the defaults that the server was started with."""

    model: Model
    name: str
    reasoning: bool | None
    speculate: bool

    def settings(self, options: Mapping[str, Any]) -> Settings:
        return self.model._defaults.updated({**options, "speculate": self.speculate})

    def start(self, prompt: list[int], settings: Settings, count: int) -> list[Generation]:
        seeds = [-1 if settings.seed == -1 else settings.seed % 2**64 + index for index in range(count)]
        return [self.model._start(list(prompt), replace(settings, seed=seed)) for seed in seeds]


class Choice:
    """Follows one generation, which another thread advances. This is a completion's form."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.finished = False
        self._tokenizer = generation._tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters_read = self._characters_scored = self._tokens_scored = 0

    def read(self, streaming: bool) -> Json | None:
        """What is new since the last call, as an entry of `choices`."""
        generation = self.generation
        reason = generation.finish_reason  # read first: by the time it is set, all the text is there
        if reason == "cancelled":
            raise generation._error or BackendError("the answer was cancelled")
        text = "".join(generation._unread.popleft() for _ in range(len(generation._unread)))
        if self.finished or not (text or reason):
            return None
        self.finished = reason is not None
        self._characters_read += len(text)
        logprobs = None if generation._settings.logprobs is None else self._logprobs(list(self._new_scores()))
        return {"logprobs": logprobs, "finish_reason": reason} | self._body(text, streaming)

    def _new_scores(self) -> Iterator[tuple[int, Logprob]]:
        """Offsets and scores of the tokens whose text has come out, so none of a stop string or the turn's end."""
        for score in self.generation.logprobs[self._tokens_scored :]:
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
    def __init__(self, generation: Generation, reply: Reply) -> None:
        super().__init__(generation)
        self._reply = reply
        self._opening: Json = {"role": "assistant"}  # only the first delta has it

    def _body(self, text: str, streaming: bool) -> Json:
        message, self._opening = self._opening | self._reply.push(text, self.finished), {}
        ends_with_call = self._reply.called and self.generation.finish_reason == "stop"
        ending = {"finish_reason": "tool_calls"} if ends_with_call else {}
        if not streaming:
            return {"message": {"content": None if self._reply.called else ""} | message} | ending
        for index, call in enumerate(message.get("tool_calls", [])):
            call["index"] = index
        return {"delta": message} | ending

    def _logprobs(self, scores: list[tuple[int, Logprob]]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._spell(token), "logprob": value, "bytes": list(self._tokenizer.piece(token, True))}

        return {
            "content": [
                entry(token, value) | {"top_logprobs": [entry(*other) for other in top.items()]}
                for _, (token, value, top) in scores
            ]
        }


class Answer:
    """The response to one request."""

    def __init__(self, service: Service, request: ChatRequest | CompletionRequest) -> None:
        self._streaming = request.stream
        self._choices: list[Choice]
        if isinstance(request, ChatRequest):
            self._choices = _chat_choices(service, request)
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            self._choices = _completion_choices(service, request)
            prefix, kind = "cmpl", "text_completion"
        self.generations = [choice.generation for choice in self._choices]
        self._one_a_prompt = self.generations[:: request.n]
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
        }

    def chunks(self) -> list[Json]:
        return [self._head | {"choices": [entry]} for entry in self._news()]

    def whole(self) -> Json:
        return self.usage() | {"choices": self._news()}

    def usage(self) -> Json:
        prompt = sum(generation.prompt_tokens for generation in self._one_a_prompt)
        cached = sum(generation.cached_tokens for generation in self._one_a_prompt)
        completion = sum(len(generation.tokens) for generation in self.generations)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return self._head | {"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _news(self) -> list[Json]:
        entries = [choice.read(self._streaming) for choice in self._choices]
        return [{"index": index} | entry for index, entry in enumerate(entries) if entry]


def _completion_choices(service: Service, request: CompletionRequest) -> list[Choice]:
    settings, prompts = service.settings(request.options()), request.prompts()
    return [
        Choice(each) for prompt in prompts for each in service.start(service.model._encode(prompt), settings, request.n)
    ]


def _chat_choices(service: Service, request: ChatRequest) -> list[Choice]:
    model, settings, toolbox = service.model, service.settings(request.options()), None
    template = model._template
    if request.tools and request.tool_choice != "none":
        toolbox = Toolbox(request, template.source)
        if grammar := toolbox.grammar():
            if settings.constrained:
                raise InputError("required or strict tool calls cannot be combined with response_format or a grammar")
            settings = replace(settings, grammar=grammar)
        elif settings.json_schema is not None:
            raise InputError('response_format leaves no way to call a tool; send it with tool_choice "none"')
    elif request.tool_choice not in ("auto", "none"):
        raise InputError("tool_choice asks for a call, but there are no tools")
    template.require(reasoning=request.reasoning())
    reasoning = settings.allow_reasoning(request.reasoning())
    prompt = template.encode(
        [message.model_dump(exclude_none=True) for message in request.messages],
        tools=[tool.model_dump(exclude_none=True) for tool in request.tools] if toolbox else None,
        reasoning=service.reasoning if reasoning is None else reasoning,
    )
    # Constrained text is never reasoning, even where the template insists on opening it.
    prompt_end = "" if settings.constrained else model.tokenizer.decode(prompt[-20:], special=True)
    generations = service.start(prompt, settings, request.n)
    return [ChatChoice(each, Reply(toolbox, template.source, prompt_end)) for each in generations]
