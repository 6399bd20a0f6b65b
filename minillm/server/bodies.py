"""What the bodies of every protocol share."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from minillm.errors import InputError
from minillm.runtime.settings import Options
from minillm.server.fields import Neutral, Part

MAX_TOOLS = 128
MAX_TEXTS = 2048  # to embed or rank in one request
EMBEDDING_OPTIONS: Neutral = {  # of other servers, for texts to embed or rank
    **dict.fromkeys(("input_type", "task", "prompt_name", "output_dimension", "rank_fields", "max_tokens_per_doc"), ()),
    **dict.fromkeys(("normalize", "normalized", "add_special_tokens"), (True,)),
    "embd_normalize": (2,),
    "truncate_prompt_tokens": (),
}
_LIMITS = ("max_completion_tokens", "max_output_tokens", "num_predict", "max_tokens", "n_predict", "max_new_tokens")
# Escaped backslashes and whole pairs are matched too, so that no part of one is taken for a lone half.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][\da-f]{2}", re.IGNORECASE)
_Body = TypeVar("_Body", bound="Body")


def without_lone_surrogates(json: str | bytes | bytearray) -> bytes:
    """JavaScript cuts text between the halves of an emoji. As in its own encoder, a lone half becomes U+FFFD."""
    data = json.encode(errors="surrogatepass") if isinstance(json, str) else bytes(json)
    return _SURROGATES.sub(lambda found: found[1] or rb"\ufffd", data)


# Settings pages and Go's JSON keep every number as a float.
Whole = Annotated[
    int | None, BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
]


class Sampling(Part):
    """The options that protocols name alike. `Settings` checks the ranges."""

    OUTERMOST = True

    max_tokens: Whole = Field(None, validation_alias=AliasChoices(*_LIMITS))
    stop: Annotated[list[str] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None
    seed: Whole = None
    temperature: float | None = None
    top_k: Whole = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"))
    repeat_last_n: Whole = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def options(self, *schemas: dict[str, Any] | None) -> dict[str, Any]:
        """Those that were given. A protocol may have other places for a schema too, and none may hide another."""
        given = [schema for schema in (self.json_schema, *schemas) if schema is not None]
        if any(schema != given[0] for schema in given):
            raise InputError("the request has two formats for its answer; give one schema")
        options = {name: getattr(self, name) for name in Options.__annotations__ if name in Sampling.model_fields}
        options["json_schema"] = given[0] if given else None
        return {name: value for name, value in options.items() if value is not None}


class Body(Part):
    OUTERMOST = True
    # A route that does not read the options of sampling generates nothing. Text that is too long is refused.
    HARMLESS = Part.HARMLESS | {
        "stream_options",
        "keep_alive",
        "truncate",
        "truncation",
        "store",
        *Sampling.model_fields,
    }

    model: str = ""

    @classmethod
    def model_validate_json(cls: type[_Body], json_data: str | bytes | bytearray, **options: Any) -> _Body:
        return super().model_validate_json(without_lone_surrogates(json_data), **options)

    def idle_seconds(self) -> float | None:
        """How long the model stays loaded afterwards. None leaves that as it is."""
        return None


class NamedSchema(Part):
    HARMLESS = Part.HARMLESS | {"description", "strict"}  # every schema is strict

    value: dict[str, Any] = Field(alias="schema")


class Format(Part):
    """The form of an answer. Protocols differ in where they put the schema, and either place is read."""

    HARMLESS = NamedSchema.HARMLESS

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check(self) -> "Format":
        count = (self.json_schema is not None) + (self.value is not None)
        wanted = self.type == "json_schema" or (self.type is None and bool(self.model_extra))
        if not wanted <= count <= (self.type != "text"):
            raise ValueError('give one schema, as "schema" or "json_schema.schema", with the type "json_schema"')
        return self

    def wanted(self) -> dict[str, Any] | None:
        schema = (self.json_schema or self).value
        return {"type": "object"} if schema is None and self.type == "json_object" else schema


ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class Message(Part):
    """Each protocol adds its own form of `content` and of tool calls."""

    TEXT: ClassVar[tuple[str, ...]] = ("content",)

    role: str

    @model_validator(mode="before")
    @classmethod
    def _check(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("role"), str):
            data = data | {"role": data["role"].lower()}
        if isinstance(data, dict) and data.get("images") and "images" in cls.model_fields:
            data = {"content": ""} | {key: value for key, value in data.items() if value is not None}
        # Only the user's must have content, since Ollama's client leaves out any that is empty.
        if isinstance(data, dict) and data.get("role") == "user" and data.get("content") in (None, []):
            raise ValueError('the message is the user\'s, but has no "content"')
        if isinstance(data, dict) and data.get("role") != "assistant" and data.get("tool_calls"):
            raise ValueError('only the assistant\'s messages can have "tool_calls"')
        return data


Reasoning = Annotated[str | None, Field(validation_alias=AliasChoices("reasoning_content", "thinking", "reasoning"))]


class Function(Part):
    NEUTRAL = {"input_examples": ()}  # noqa: RUF012

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": fields}


def past_call(identity: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """As chat templates take it."""
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}
