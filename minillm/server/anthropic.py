"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from minillm.errors import ContextError, InputError
from minillm.runtime.chat import Turn
from minillm.server.bodies import MAX_TOOLS, Body, Format, Function, Message, Sampling, past_call
from minillm.server.content import Content, Text, read_content
from minillm.server.errors import ApiError
from minillm.server.fields import Hosted, Part
from minillm.server.protocol import Answer, Block, Blocks, Json, Protocol, Ready, Route, new_id
from minillm.server.service import Service
from minillm.text.chat.tools import ToolChoice

_ERRORS = {400: "invalid_request", 401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit"}
_DELTAS = {"reasoning": ("thinking", "thinking"), "content": ("text", "text"), "call": ("input_json", "partial_json")}


def error_body(error: ApiError) -> Json:
    kind = "request_too_large" if error.status == 413 else f"{_ERRORS.get(error.status, 'api')}_error"
    opening = "prompt is too long: " * isinstance(error.cause, ContextError)  # agents compact on these words
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


class TextBlock(Part):
    TEXT = ("text",)

    type: Literal["text"]
    text: str


class ImageBlock(Part):
    type: Literal["image"]
    source: dict[str, Any]

    @model_validator(mode="after")
    def _check(self) -> "ImageBlock":
        read_content([self.model_dump()])
        return self


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class CallBlock(Part):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: dict[str, Any] = Field({})


class ResultBlock(Part):
    TEXT = ("content",)

    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False

    def for_template(self) -> Json:
        """Templates have no other place to say that a tool failed."""
        content = self.content
        if self.is_error:
            content = (
                f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error: "}, *content]
            )
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class BlockMessage(Message):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[TextBlock | ImageBlock | ThinkingBlock | CallBlock | ResultBlock, Field(discriminator="type")]],
        BeforeValidator(lambda text: [{"type": "text", "text": text}] * bool(text) if isinstance(text, str) else text),
    ]

    def for_template(self) -> list[Json]:
        """Each result of a tool is a message of its own."""
        blocks = self.content
        results = [block.for_template() for block in blocks if block.type == "tool_result"]
        calls = [past_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
        if calls and self.role != "assistant":
            raise InputError("only the assistant's messages can have tool_use blocks")
        own = {
            "role": self.role,
            "content": read_content([block.model_dump() for block in blocks if block.type in ("text", "image")]),
            "reasoning_content": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
            "tool_calls": calls or None,
        }
        return results if results and len(results) == len(blocks) else [*results, own]


class Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: dict[str, Any] | None = Field(None, alias="input_schema")


def _tool_kind(tool: Any) -> str:
    """Anthropic's own tools have types such as web_search_20250305."""
    is_hosted = isinstance(tool, dict) and str(tool.get("type"))[-8:].isdigit()
    return "hosted" if is_hosted else "[custom]"  # errors leave out a tag with a bracket


AnyTool = Annotated[Annotated[Tool, Tag("[custom]")] | Annotated[Hosted, Tag("hosted")], Discriminator(_tool_kind)]


class Choice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None


class OutputConfig(Part):
    format: Format = Format()
    effort: str | None = None


class MessagesBody(Body, Sampling):
    INSTEAD = {  # noqa: RUF012
        **dict.fromkeys(("response_format", "format", "text", "schema"), "output_config.format"),
        **dict.fromkeys(("instructions", "system_prompt"), "system"),
        **dict.fromkeys(("think", "reasoning", "reasoning_effort", "enable_thinking"), "thinking"),
    }

    messages: list[BlockMessage] = Field(min_length=1)
    system: Text = ""
    stop_sequences: list[str] = Field([])
    stream: bool = False
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Choice = Choice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()
    chat_template_kwargs: dict[str, Any] = Field({})

    def turn(self, service: Service) -> Turn:
        messages = [{"role": "system", "content": self.system}] * bool(self.system)
        messages += [each for message in self.messages for each in message.for_template()]
        choice, stop = self.tool_choice, [*self.stop_sequences, *(self.stop or ())]
        options = self.options(self.output_config.format.wanted(), self.output_format.wanted())
        return service.turn(
            messages,
            options | {"stop": stop or None},
            [tool for tool in self.tools if isinstance(tool, Tool) and choice.type != "none"],
            ToolChoice((), choice.type in ("any", "tool"), choice.name, not choice.disable_parallel_tool_use),
            reasoning={"enabled": True, "disabled": False}.get(self.thinking.type or ""),
            usually=self.thinking.type == "adaptive",
            effort=self.output_config.effort,
            variables=self.chat_template_kwargs,
        )


class MessageAnswer(Blocks):
    def __init__(self, service: Service, body: MessagesBody) -> None:
        super().__init__(service.readers(body.turn(service))[0], body.stream)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": service.name}
        self._context = service.runtime.context

    def body(self) -> Json:
        return self._head | {"content": [*map(_content, self.blocks)], **self._stop(), "usage": self._usage()}

    def _stop(self) -> Json:
        request = self.request
        reason = "tool_use" if self.reader.called else "stop_sequence" if request.stop_string else "end_turn"
        if request.finish_reason == "length":
            reason = "max_tokens" if len(request.history) < self._context else "model_context_window_exceeded"
        return {"stop_reason": reason if self.reader.finished else None, "stop_sequence": request.stop_string}

    def _usage(self) -> Json:
        request, cached = self.request, self.request.cached_tokens
        reused = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": request.prompt_tokens - cached, "output_tokens": len(request.tokens), **reused}

    def began(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.body() | {"stop_reason": None, "stop_sequence": None}}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", key: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def abandoned(self, block: Block) -> Iterator[Json]:
        """Every block must stop. Its JSON is left open, and the stop reason is not "tool_use"."""
        return self.closed(block)

    def ended(self, error: ApiError | None) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [error_body(error)] if error else [last, {"type": "message_stop"}]

    def keep_alive(self) -> str:
        return self.send([{"type": "ping"}])


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def count_tokens(service: Service, body: MessagesBody) -> Answer:
    return Ready({"input_tokens": len(body.turn(service).prompt)})


PROTOCOL = Protocol(
    answers={
        "/v1/messages": Route(MessagesBody, MessageAnswer),
        "/v1/messages/count_tokens": Route(MessagesBody, count_tokens),
    },
    error_body=error_body,
)
