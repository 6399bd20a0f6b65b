"""What a client may send to Ollama's routes that run a model."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from minillm.errors import InputError
from minillm.server.bodies import EMBEDDING_OPTIONS, MAX_TOOLS, Body, Function, Message, Reasoning, Sampling, past_call
from minillm.server.fields import Part
from minillm.server.protocol import Json

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)}|$)"


def _seconds(duration: Any) -> Any:
    """Go's notation, such as 1h30m."""
    if not isinstance(duration, str):
        return duration
    if len(duration) > 40 or not re.fullmatch(rf"[-+]?(?:{_AMOUNT})+", duration):
        raise ValueError('give seconds, or a duration such as "5m"')
    total = sum(float(number) * _UNITS[unit or "s"] for number, unit in re.findall(_AMOUNT, duration))
    return -total if duration.startswith("-") else total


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
        "context": "messages, with the whole conversation",
    }

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = 0

    def chosen(self) -> dict[str, Any]:
        merged = self.model_copy(update=self.sampling.options())
        options = merged.options({"type": "object"} if self.format == "json" else self.format or None)
        if options.get("max_tokens", 0) < 0:  # -2 is to fill the context
            options["max_tokens"] = -1
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true")
        return options | {"logprobs": self.top_logprobs if self.logprobs else None}


class Called(Part):
    name: str
    arguments: dict[str, Any] = Field({})


class PastCall(Part):
    id: str = "call00000"  # Mistral's templates want nine characters
    function: Called


class ChatMessage(Message):
    TEXT = ("content", "tool_calls", "thinking", "images")

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: Reasoning = None
    images: list[str] = Field([])
    tool_calls: list[PastCall] = Field([])
    tool_name: str | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        calls = [past_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        fields: Json = {"name": self.tool_name, "tool_call_id": self.tool_call_id, "tool_calls": calls or None}
        fields["images"] = self.images or None
        return {"role": self.role, "content": self.content, "reasoning_content": self.thinking or None} | fields


class Tool(Part):
    function: Function


class ChatBody(Generating):
    TEXT = ("messages",)

    messages: list[ChatMessage] = Field([])
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)


class GenerateBody(Generating):
    TEXT = ("prompt", "suffix", "images")

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = Field([])
    images: list[str] = Field([])


class EmbedBody(Kept):
    TEXT, NEUTRAL = ("input",), EMBEDDING_OPTIONS

    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int | None = None


class OldEmbedBody(Kept):
    TEXT, NEUTRAL = ("prompt",), EMBEDDING_OPTIONS

    prompt: str | None = None
    truncate: bool = True
