"""A Python type as a JSON Schema, and JSON as a value of that type. pydantic does both."""

import dataclasses
import sys
import typing
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import typing_extensions
from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from minillm.errors import AnswerError, InputError

T = TypeVar("T")
UNUSABLE = (PydanticUserError, PydanticUndefinedAnnotation, NameError, TypeError)
_REFERENCE = "#/$defs/"


class _Plain(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the field's name, in every prompt


class AnswerType(Generic[T]):
    def __init__(self, kind: Any) -> None:
        if isinstance(kind, Mapping | str | list | tuple | set):
            raise InputError(
                'response_format takes a type, such as Order, list[Order] or Literal["yes", "no"]; '
                "give a JSON Schema as json_schema"
            )
        try:
            admit_typed_dicts(kind)
            self._adapter: TypeAdapter[T] = TypeAdapter(kind)
            self.schema = schema_of(self._adapter)
        except UNUSABLE as error:
            raise InputError(f"response_format cannot be {kind!r:.100}: {first_sentence(error)}") from None

    def parse(self, text: str) -> T:
        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            raise AnswerError(f"the answer does not fit its response_format: {problems(error)}") from error


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """Definitions are written in place unless they recur, since small models and some templates follow no reference."""
    schema = adapter.json_schema(schema_generator=_Plain)
    definitions = schema.get("$defs", {})

    def inlined(value: Any, within: tuple[str, ...]) -> Any:
        if isinstance(value, list):
            return [inlined(each, within) for each in value]
        if not isinstance(value, dict):
            return value
        # A discriminator names definitions too. It is only a hint, as each choice has its tag as a constant.
        left_out = {"discriminator"} if isinstance(value.get("oneOf"), list) else set()
        if not (isinstance(reference := value.get("$ref"), str) and reference.startswith(_REFERENCE)):
            return {key: inlined(each, within) for key, each in value.items() if key not in left_out}
        if reference in within:
            raise RecursionError
        beside = {key: each for key, each in value.items() if key != "$ref"}
        return inlined(definitions[reference.removeprefix(_REFERENCE)], (*within, reference)) | beside

    try:
        return inlined({key: value for key, value in schema.items() if key != "$defs"}, ())
    except RecursionError:
        return schema


def problems(error: ValidationError) -> str:
    places = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:5])
    return "; ".join(f"{place}: {message}" if place else message for place, message in places)


def first_sentence(error: Exception) -> str:
    """pydantic's messages go on with advice about its own settings."""
    return str(error).partition("\n")[0].partition(". ")[0]


def admit_typed_dicts(kind: Any, seen: tuple[Any, ...] = ()) -> None:
    """Before Python 3.12, pydantic takes only typing_extensions' TypedDict. So each of typing's gets such a twin."""
    if sys.version_info >= (3, 12) or kind in seen:
        return
    has_fields = isinstance(kind, type) and (typing_extensions.is_typeddict(kind) or dataclasses.is_dataclass(kind))
    hints = typing_extensions.get_type_hints(kind, None, {kind.__name__: kind}, True) if has_fields else {}
    for inner in (*typing.get_args(kind), *hints.values()):
        admit_typed_dicts(inner, (*seen, kind))
    if typing.is_typeddict(kind) and not hasattr(kind, "__get_pydantic_core_schema__"):
        marks = (typing_extensions.Required, typing_extensions.NotRequired)
        marked = {
            key: hint if typing.get_origin(hint) in marks else marks[key in kind.__optional_keys__][hint]
            for key, hint in hints.items()
        }
        twin = typing_extensions.TypedDict(kind.__name__, marked)  # type: ignore[misc]
        twin.__doc__ = kind.__doc__
        kind.__get_pydantic_core_schema__ = lambda _, handler: handler.generate_schema(twin)
