"""Schemas as Pydantic writes them give instances that Pydantic takes."""

import enum
import uuid
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from minillm.errors import InputError
from tests.text.test_tools import guide, walk  # noqa: F401


class Colour(str, enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    lives: Literal[7, 9] = 9


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    format: bool  # a property that is named as a keyword is


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        dict[Colour, bool],
        dict[Literal["a", "b"], Colour],
        Annotated[dict[Annotated[str, pydantic.Field(pattern="^[ab]$")], bool], pydantic.Field()],
        Path,
        pydantic.UUID4,
        uuid.UUID,
        tuple[Colour, bool],
    ],
)
def test_instances_are_valid(guide, kind):  # noqa: F811
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema() | ({"maxLength": 9} if kind is Path else {})
    if "patternProperties" in schema:
        schema["additionalProperties"] = False
    texts = {walk(guide, seed, json_schema=schema) for seed in range(12)}
    assert len({repr(adapter.validate_json(text)) for text in texts}) > 1


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "string", "format": "ipvanyaddress"}, "ipvanyaddress"),
        ({"type": "object", "propertyNames": {"minLength": 3}}, "propertyNames"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(guide, schema, keyword):  # noqa: F811
    with pytest.raises(InputError, match=keyword):
        walk(guide, 0, json_schema=schema)
