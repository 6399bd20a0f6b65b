"""The options of one generation: their names, defaults and limits."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypedDict

from minillm.errors import InputError
from minillm.files.metadata import Metadata

if TYPE_CHECKING:
    from minillm.text.chat.structure import Structure

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


class Options(TypedDict, total=False):
    """Keyword arguments of `generate` and `chat`. None means the file's default, or else minillm's."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | str | None
    grammar: str | None
    speculate: bool | None


def _within(default: float | None, kind: type, low: float = -math.inf, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (kind, low, high)})


_FILE_PREFIX = "general.sampling."
_FILE_KEYS = {"temp": "temperature", "penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}
_FILE_KEYS |= {name: name for name in ("top_k", "top_p", "min_p")}
# Ways of sampling that a file may ask for and minillm lacks, with the value that turns each off.
_LACKING = {"mirostat": 0, "xtc_probability": 0, "num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1}


@dataclass(frozen=True)
class Settings:
    """Options, checked and complete. The defaults, and the meanings of -1 and 0, are llama.cpp's."""

    max_tokens: int = _within(-1, Integral, -1)  # -1 for no limit
    stop: Sequence[str] = ()
    seed: int = _within(-1, Integral)  # -1 for a random one
    temperature: float = _within(0.8, Real, 0, 1000)
    top_k: int = _within(40, Integral, -1)  # 0 or -1 keeps all
    top_p: float = _within(0.95, Real, 0, 1)
    min_p: float = _within(0.05, Real, 0, 1)
    repeat_penalty: float = _within(1.0, Real, 0.01, 100)
    repeat_last_n: int = _within(64, Integral, -1)  # the tokens that all three penalties look back on; -1 for all
    presence_penalty: float = _within(0.0, Real, -100, 100)
    frequency_penalty: float = _within(0.0, Real, -100, 100)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = _within(None, Integral, 0, MAX_LOGPROBS)  # alternatives to report beside each token
    json_schema: Mapping[str, Any] | str | None = None
    grammar: str | None = None
    speculate: bool = True
    prompt_logprobs: bool = False  # not an option: score the prompt's tokens too, so that none comes from the cache
    structure: "Structure | None" = None  # not an option: `json_schema` together with a chat's tools and reasoning
    required: Mapping[str, str] = field(default_factory=dict)  # options that the file leaves no default for, and why

    def __post_init__(self) -> None:
        for entry in (entry for entry in fields(self) if entry.metadata):
            name, value, (kind, low, high) = entry.name, getattr(self, entry.name), entry.metadata["range"]
            if value is not None and not (isinstance(value, kind) and low <= value <= high):
                noun = "a whole number" if kind is Integral else "a number"
                raise InputError(f"{name} must be {noun} from {low} to {high}, not {value!r}")
        for name, expected in (("stop", Collection), ("logit_bias", Mapping), ("grammar", str | None)):
            if not isinstance(value := getattr(self, name), expected):
                raise InputError(f"{name} cannot be of type {type(value).__name__}")
        fitting = (isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop)
        if len(self.stop) > MAX_STOPS or not all(fitting):
            raise InputError(f"stop takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters")
        biases = self.logit_bias.values()
        if not all(isinstance(bias, Real) and (-1e6 <= bias <= 1e6 or bias == -math.inf) for bias in biases):
            raise InputError("a logit_bias must be from -1e6 to 1e6, or -inf")
        if self.json_schema is not None and self.grammar is not None:
            raise InputError("give a JSON schema or a grammar, not both")

    @property
    def constrained(self) -> bool:
        return self.json_schema is not None or self.grammar is not None or self.structure is not None

    def allow_reasoning(self, reasoning: bool | None) -> bool | None:
        """Structured output has none unless it is asked for. A grammar describes the whole text."""
        if self.grammar is not None and reasoning:
            raise InputError(
                "a grammar binds from the first token, which leaves no place to reason; turn reasoning off"
            )
        return bool(reasoning) if self.constrained else reasoning

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """For one generation."""
        settings = self.with_defaults(options)
        if settings.required:
            raise InputError(next(iter(settings.required.values())))
        return settings

    def with_defaults(self, options: Mapping[str, Any]) -> "Settings":
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        required = {name: why for name, why in self.required.items() if name not in given}
        settings = replace(self, **given, required=required)
        if settings.constrained and settings.stop:
            raise InputError("a stop string could cut structured output short; leave one of the two out")
        return settings


def file_settings(metadata: Mapping[str, Any]) -> Settings:
    """The defaults, as a model's publisher changed them.

    Where the publisher's value cannot be used, no other default takes its place: each generation must make the choice.
    """
    settings, required = Settings(), {}
    for key, name in _FILE_KEYS.items():
        try:
            settings = settings.updated({name: metadata.get(_FILE_PREFIX + key)})
        except InputError as error:
            required[name] = f"the model's {_FILE_PREFIX}{key} cannot be used ({error!s:.200}); give {name} yourself"
    for key, off in _LACKING.items():
        if isinstance(value := metadata.get(_FILE_PREFIX + key), Real) and value != off:
            required["temperature"] = (
                f"the model asks for a way of sampling that minillm lacks ({_FILE_PREFIX}{key}); "
                "give a temperature (--temp) to sample without it"
            )
    return replace(settings, required=required)


def suppressed_tokens(metadata: Metadata, vocabulary: int) -> dict[int, float]:
    """A bias that forbids the tokens that the publisher says must never be sampled, such as those for images."""
    key = "tokenizer.ggml.suppress_tokens"
    tokens = metadata.array(key).tolist() if key in metadata else []
    return {int(token): -math.inf for token in tokens if 0 <= token < vocabulary}
