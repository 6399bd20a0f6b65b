"""What the bodies of every protocol share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from minillm.errors import InputError
from minillm.runtime.settings import Options

MAX_TOOLS = 128
MAX_TEXTS = 2048  # to embed or rank in one request
Neutral = Mapping[str, tuple[Any, ...]]


class Part(BaseModel):
    """A null field is an absent one."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Open(Part):
    """Takes fields that it does not know, except those that would change the answer."""

    model_config = ConfigDict(extra="allow")
    #: Fields that cannot be honoured, each with the values at which it changes nothing.
    NEUTRAL: ClassVar[Neutral] = {}

    def unused(self) -> list[str]:
        for name, value in (self.model_extra or {}).items():
            if name in self.NEUTRAL and value not in self.NEUTRAL[name]:
                raise InputError(f"{name}: this server does not support it, and it would change the answer")
        nested = (f"{name}.{field}" for name, part in self if isinstance(part, Open) for field in part.unused())
        return [*(self.model_extra or ()), *nested]


class Body(Open):
    model: str = ""

    def idle_seconds(self) -> float | None:
        """How long the model stays loaded afterwards. None leaves that as it is."""
        return None


class Sampling(Open):
    """The options that protocols name alike. `Settings` checks the ranges."""

    NEUTRAL = {
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens"), (0,)),
        **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of", "n_cmpl"), (1,)),
        **dict.fromkeys(("ignore_eos", "use_beam_search", "n_probs"), (False,)),
        **dict.fromkeys(("lora", "stop_token_ids", "bad_words", "allowed_token_ids"), ([],)),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
        "top_n_sigma": (-1, 0),
    }

    stop: Annotated[list[str] | None, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None  # vLLM's name for it
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in Options.__annotations__ if name in Sampling.model_fields}
        return options | {
            "repeat_penalty": self.repetition_penalty if self.repeat_penalty is None else self.repeat_penalty
        }


def join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"only text content is supported, and not {kind!r:.60}")
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(join_parts)]
ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class Function(Part):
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
