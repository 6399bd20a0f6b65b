"""What a client may send for chat, completions and embeddings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json

from minillm.errors import InputError
from minillm.server.bodies import MAX_TOOLS, Body, Function, Part, Sampling, Text
from minillm.text.tools import ToolChoice

MAX_CHOICES = 32

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None
Role = Annotated[
    Literal["system", "user", "assistant", "tool"],
    BeforeValidator(lambda role: "system" if role == "developer" else role),
]
Arguments = Annotated[Json[dict[str, Any]], BeforeValidator(lambda text: text or "{}")]  # templates take an object


def reasoning_of(effort: Effort, variables: dict[str, Any]) -> dict[str, Any]:
    """For `Service.turn`. Only gpt-oss has levels."""
    if effort in (None, "none"):
        return {"reasoning": effort and False, "variables": variables}
    level = {"minimal": "low", "xhigh": "high"}.get(effort or "", effort)
    return {"reasoning": True, "variables": {"reasoning_effort": level} | variables}


class CalledFunction(Part):
    name: str
    arguments: Arguments


class PastCall(Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Part):
    role: Role
    content: Text | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[PastCall] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedSchema(Part):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    value: dict[str, Any] = Field(default={"type": "object"}, alias="schema")  # llama.cpp's place for it


class StreamOptions(Part):
    include_usage: bool = False


class Sampled(Body, Sampling):
    """What both chat and completions take."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None  # llama-server's name
    response_format: ResponseFormat = ResponseFormat()

    def options(self) -> dict[str, Any]:
        limits = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        options = super().options() | {"max_tokens": next((limit for limit in limits if limit is not None), None)}
        if (wanted := self.response_format).type != "text":
            if self.json_schema is not None or (wanted.type == "json_schema" and not wanted.json_schema):
                raise InputError("give one schema, as response_format.json_schema.schema")
            options["json_schema"] = (wanted.json_schema or wanted).value
        return options


class CompletionBody(Sampled):
    prompt: str | list[int] | list[str] | list[list[int]]
    suffix: str = ""
    logprobs: int | None = None
    echo: bool = False

    def options(self) -> dict[str, Any]:
        return super().options() | {"logprobs": self.logprobs}

    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        if several and len(self.prompt) * self.n > MAX_CHOICES:
            raise InputError(f"a request may ask for at most {MAX_CHOICES} choices, over all its prompts")
        return list(self.prompt) if several else [self.prompt]


class ChatBody(Sampled):
    NEUTRAL = {  # noqa: RUF012
        **Sampled.NEUTRAL,
        **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "echo": (False,),
    }

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort = None
    chat_template_kwargs: dict[str, Any] = Field({})

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        return super().options() | {"logprobs": self.top_logprobs if self.logprobs else None}

    def choice(self) -> ToolChoice:
        only = self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else None
        return ToolChoice((), self.tool_choice not in ("auto", "none"), only, self.parallel_tool_calls)


class EmbeddingsBody(Body):
    input: str | list[int] | list[str] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
