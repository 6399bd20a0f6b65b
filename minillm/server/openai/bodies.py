"""What a client may send. A field that is not here is refused, so that none is silently ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, model_validator

from minillm.errors import InputError
from minillm.runtime.settings import Options
from minillm.text.tools import Toolbox, ToolChoice

MAX_CHOICES = 32

# These label a request for OpenAI's own records, and say nothing about the answer.
_LABELS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}


class Body(BaseModel):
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


class CalledFunction(Body):
    name: str
    arguments: Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: text or "{}")]  # templates take an object


class PastCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[str | None, BeforeValidator(_join_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[PastCall] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class Function(Body):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)  # a template never sees it


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedSchema(Body):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] = Field({"type": "object"}, alias="schema")  # llama.cpp's place for it


class StreamOptions(Body):
    include_usage: bool = False


class TemplateArguments(Body):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None


class Sampled(Body):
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


class CompletionBody(Sampled):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        if several and len(self.prompt) * self.n > MAX_CHOICES:
            raise InputError(f"a request may ask for at most {MAX_CHOICES} choices, over all its prompts")
        return list(self.prompt) if several else [self.prompt]


class ChatBody(Sampled):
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

    def toolbox(self, template: str) -> Toolbox | None:
        choice = self.tool_choice
        if not self.tools and choice not in ("auto", "none"):
            raise InputError("tool_choice asks for a call, but there are no tools")
        if not self.tools or choice == "none":
            return None
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        strict = [tool.function.name for tool in self.tools if tool.function.strict]
        only = choice.function.name if isinstance(choice, Tool) else None
        return Toolbox(template, tools, ToolChoice(strict, choice != "auto", only, self.parallel_tool_calls))
