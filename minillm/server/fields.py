"""The fields of a request that its route does not read: each is harmless and logged, or else refused by name.

Clients add labels of their own all the time, so a name that means nothing is harmless. A name is refused if any route
reads it, if another server would, or if it is a misspelling of such a name.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar

from pydantic import AliasChoices, BaseModel, ConfigDict, model_validator
from pydantic.fields import FieldInfo

from minillm.errors import InputError

Neutral = Mapping[str, tuple[Any, ...]]  # fields, each with the values at which it changes nothing
_EMPTY: tuple[Any, ...] = ("", [], {})
_MOST_UNKNOWN = 256  # different names in a request; the search for a misspelling is slow

_UNSUPPORTED: Neutral = {
    **dict.fromkeys(("mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("min_tokens", "top_a", "no_repeat_ngram_size", "n_probs", "n_indent"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of", "n_cmpl", "num_beams"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("ignore_eos", "use_beam_search", "include_stop_str_in_output", "background"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "do_sample"), (True,)),
    **dict.fromkeys(("lora", "samplers", "stop_token_ids", "bad_words", "allowed_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("system_prompt", "system_message", "system_instruction", "instruction", "history"), ()),
    **dict.fromkeys(("template", "chat_template", "context", "enable_thinking", "schema", "functions"), ()),
    **dict.fromkeys(("generation_config", "sampling_params", "parameters", "extra_body"), ()),
    **dict.fromkeys(("audio", "image_url", "image_data", "attachments", "web_search_options", "moderation"), ()),
    **dict.fromkeys(("previous_response_id", "conversation", "mcp_servers", "container"), ()),
    "modalities": (["text"],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
}


class Hosted(BaseModel):
    """A tool that only its protocol's makers can run or describe, such as a web search. It is not offered."""

    type: str


class Part(BaseModel):
    """An object in a request. A null field is an absent one."""

    model_config = ConfigDict(strict=True, extra="allow")
    #: Whether its fields are a request's own, and not those of something within it, such as a message.
    OUTERMOST: ClassVar[bool] = False
    #: Names that cannot change the answer here, whatever they mean elsewhere.
    HARMLESS: ClassVar[frozenset[str]] = frozenset(
        {"id", "type", "name", "model", "status", "index", "user", "metadata", "cache_control", "tool_name", "call_id"}
    )
    #: Fields that cannot be honoured here, and mean nothing elsewhere.
    NEUTRAL: ClassVar[Neutral] = {}
    #: What to send in place of a field that is refused.
    INSTEAD: ClassVar[Mapping[str, str]] = {}
    #: The fields that hold its text. If all are empty, the text is probably under a name that is unknown.
    TEXT: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def unused(self) -> list[str]:
        """The harmless fields that nothing reads, here and within. Any other is refused."""
        unused: dict[str, str | None] = {}  # and what each one means elsewhere
        for path, part in self.parts():
            if isinstance(part, Hosted):
                unused[f"tools.{part.type}"] = None
                continue
            for name, value in (part.model_extra or {}).items():
                if name in _fields(type(part)):  # a second spelling of one that was read
                    continue
                known = _known(part.OUTERMOST)
                if (label := re.sub(r"\.\d+", "", path) + name) not in unused:
                    unused[label] = next(iter(get_close_matches(name[:80].lower(), known, 1, 0.9)), None)
                if len(unused) > _MOST_UNKNOWN:
                    raise InputError(f"the request has over {_MOST_UNKNOWN} fields that this server does not know")
                if problem := part._problem(name, value, unused[label]):  # noqa: SLF001
                    raise InputError(f"{path}{name[:80]}: {problem}")
        return list(unused)

    def parts(self, path: str = "") -> Iterator[tuple[str, "Part | Hosted"]]:
        """Itself and every object within it, each with its place in the request."""
        yield path, self
        for name, field in type(self).model_fields.items():
            value, name = getattr(self, name), field.alias or name
            within = enumerate(value) if isinstance(value, list) else [(None, value)]
            for index, part in within:
                if isinstance(part, Hosted):
                    yield path, part
                elif isinstance(part, Part):
                    yield from part.parts(f"{path}{name}." if index is None else f"{path}{name}.{index}.")

    def _problem(self, name: str, value: Any, meant: str | None) -> str | None:
        neutral = self.NEUTRAL.get(name, _known(self.OUTERMOST).get(meant or ""))
        if name in self.HARMLESS or value in _EMPTY or value in (neutral or ()):
            return None
        if self.TEXT and isinstance(value, str | list | dict) and not any(getattr(self, each) for each in self.TEXT):
            return f'this is not read, and there is no text beside it; give the text as "{self.TEXT[0]}"'
        if meant in _fields(type(self)):
            return f'there is no such field; did you mean "{meant}"?'
        if neutral is None:
            return None
        remedy = f"use {self.INSTEAD[meant]}" if meant and meant in self.INSTEAD else "leave it out"
        return f"this server does not support it here, and it would change the answer; {remedy}"


@cache
def _fields(part: type[Part]) -> dict[str, FieldInfo]:
    """By each name that a request may give them."""
    fields: dict[str, FieldInfo] = {}
    for name, field in part.model_fields.items():
        alias = field.validation_alias or name
        fields |= dict.fromkeys(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]), field)
    return fields


@cache
def _known(outermost: bool) -> Neutral:
    """Every name that means something to some route or server. One that is left at its default changes nothing."""
    known, parts = dict(_UNSUPPORTED), [Part]
    for part in parts:
        parts += part.__subclasses__()
        for name, field in _fields(part).items() if part.OUTERMOST or not outermost else ():
            known[name] = (*known.get(name, ()), field.default)
    return known
