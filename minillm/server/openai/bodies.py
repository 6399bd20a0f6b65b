"""What a client may send for chat, completions and embeddings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json
from pydantic_core import from_json, to_json

from minillm.errors import InputError
from minillm.server.bodies import (
    EMBEDDING_OPTIONS,
    MAX_TOOLS,
    Body,
    Format,
    Function,
    Message,
    Reasoning,
    Sampling,
    past_call,
    without_lone_surrogates,
)
from minillm.server.content import Content
from minillm.server.fields import Part
from minillm.text.chat.tools import ToolChoice

MAX_CHOICES = 32

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]


def _past_arguments(text: Any) -> Any:
    """Clients send back a streamed call that a limit cut, with its arguments unclosed and an error as its result."""
    if not isinstance(text, str):
        return text or "{}"
    data = without_lone_surrogates(text or "{}")
    try:
        from_json(data)
    except ValueError as error:
        if str(error).startswith("EOF while parsing"):
            return to_json(from_json(data, allow_partial="trailing-strings"))
    return data


Arguments = Annotated[Json[dict[str, Any]], BeforeValidator(_past_arguments)]  # templates take an object


def reasoning_of(effort: Effort) -> dict[str, Any]:
    """For `Service.turn`."""
    return {"reasoning": False} if effort == "none" else {"reasoning": True, "effort": effort} if effort else {}


class CalledFunction(Part):
    name: str
    arguments: Arguments


class PastCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Message):
    TEXT = ("content", "tool_calls", "reasoning_content")

    role: Role
    content: Content | None = None
    name: str | None = None
    reasoning_content: Reasoning = None
    tool_calls: list[PastCall] = Field([])
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        calls = [past_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        fields = {name: getattr(self, name) for name in type(self).model_fields} | {"tool_calls": calls or None}
        return {name: value for name, value in fields.items() if value is not None}


class Tool(Part):
    type: Literal["function"]
    function: Function


class StreamOptions(Part):
    include_usage: bool = False


class Sampled(Body, Sampling):
    """What both chat and completions take."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Format = Format()


class CompletionBody(Sampled):
    INSTEAD = dict.fromkeys(("system", "messages", "tools"), "/v1/chat/completions")

    prompt: str | list[int] | list[str] | list[list[int]]
    suffix: str = ""
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        if several and len(self.prompt) * self.n > MAX_CHOICES:
            raise InputError(f"a request may ask for at most {MAX_CHOICES} choices, over all its prompts")
        return list(self.prompt) if several else [self.prompt]


class ChatBody(Sampled):
    INSTEAD = {  # noqa: RUF012
        **dict.fromkeys(("system", "system_prompt", "instructions"), 'a first message with the role "system"'),
        **dict.fromkeys(("format", "text", "output_config", "schema"), "response_format"),
        **dict.fromkeys(("think", "thinking", "reasoning", "enable_thinking"), "reasoning_effort"),
        "functions": "tools",
        "stop_sequences": "stop",
    }

    messages: list[ChatMessage] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort = None
    chat_template_kwargs: dict[str, Any] = Field({})

    def chosen(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        return self.options(self.response_format.wanted()) | {"logprobs": self.top_logprobs if self.logprobs else None}

    def choice(self) -> ToolChoice:
        only = self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None
        return ToolChoice((), self.tool_choice not in ("auto", "none"), only, self.parallel_tool_calls)


class EmbeddingsBody(Body):
    NEUTRAL = EMBEDDING_OPTIONS

    input: str | list[int] | list[str] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
