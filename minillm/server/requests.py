"""What a client may send. A field that is not here is refused, so that none is silently ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, ValidationError, model_validator

from minillm.errors import InputError
from minillm.settings import Options

MAX_CHOICES = 32

# These label a request for OpenAI's own records, and say nothing about the answer.
_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def explain(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    param = ".".join(map(str, first["loc"]))[:200]
    reason = "this server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
    return ApiError(400, f"{param or 'the request body'}: {reason}", param=param or None)


class Part(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None and key not in _LABELS}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text content is supported")
    return "\n".join(part["text"] for part in content)


class CalledFunction(Part):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: text or "{}")]  # templates take an object


class ToolCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Part):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[str | None, BeforeValidator(_join_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class Function(Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedSchema(Part):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] = Field({"type": "object"}, alias="schema")  # llama.cpp's place for it


class StreamOptions(Part):
    include_usage: bool = False


class TemplateArguments(Part):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None


class Sampled(Part):
    """What both endpoints take. `Settings` checks the ranges."""

    model_config = ConfigDict(extra="forbid")

    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: Annotated[list[str] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    response_format: ResponseFormat = ResponseFormat.model_validate({"type": "text"})
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def options(self) -> dict[str, Any]:
        options = {name: getattr(self, name, None) for name in Options.__annotations__}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if (wanted := self.response_format).type != "text":
            if self.json_schema is not None or (wanted.type == "json_schema" and not wanted.json_schema):
                raise InputError("give one schema, as response_format.json_schema.schema")
            options["json_schema"] = (wanted.json_schema or wanted).value
        return options


class CompletionRequest(Sampled):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        if several and len(self.prompt) * self.n > MAX_CHOICES:
            raise InputError(f"a request may ask for at most {MAX_CHOICES} choices, over all its prompts")
        return list(self.prompt) if several else [self.prompt]


class ChatRequest(Sampled):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: TemplateArguments = TemplateArguments()

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        return super().options() | {"logprobs": self.top_logprobs if self.logprobs else None}

    def reasoning(self) -> bool | None:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs.enable_thinking
        return self.reasoning_effort != "none"
