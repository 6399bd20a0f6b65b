"""`response_format` and `parsed`."""

import datetime
import enum
import json
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import BaseModel, Field, field_validator

import minillm
from minillm.api.typed import AnswerType
from minillm.text.chat.schema_prompt import with_schema
from tests.talk import user


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Order(BaseModel):
    """What a customer wants."""

    title: Literal["plum", "pêche"] = Field(description="The fruit")
    count: int = Field(ge=1, le=20, alias="how many")
    size: Size

    @field_validator("count")
    @classmethod
    def is_lucky(cls, count):
        if count == 13:
            raise ValueError("that is unlucky")
        return count


class Named(TypedDict):
    """Someone."""

    name: Annotated[str, Field(max_length=3, description="Their initials")]


class Person(Named, total=False):
    born: datetime.date
    children: list["Person"]


@dataclass
class Team:
    captain: Named
    home: bool = field(default=True, metadata={"description": "Whether it plays at home"})


ORDER = '{"title": "pêche", "how many": 12, "size": "large"}'
PEACHES = Order.model_validate({"title": "pêche", "how many": 12, "size": Size.LARGE})


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Order, ORDER, PEACHES),
        (list[Order], f"[{ORDER}]", [PEACHES]),
        (Team, '{"captain": {"name": "A"}}', Team({"name": "A"})),
        (
            Person,
            '{"name": "A", "children": [{"name": "B", "born": "2020-02-03"}]}',
            {"name": "A", "children": [{"name": "B", "born": datetime.date(2020, 2, 3)}]},
        ),
        (Literal["yes", "no"], '"no"', "no"),
        (list[Literal["a", "b"]], '["b", "a"]', ["b", "a"]),
        (Size, '"small"', Size.SMALL),
    ],
)
def test_parsed_has_the_type(model, says, kind, text, value):
    says(text)
    answer = model.chat("Hi", response_format=kind)
    assert answer.parsed == value and type(answer.parsed) is type(value) and answer.parsed is answer.parsed


@pytest.mark.parametrize(("kind", "instance"), [(Team, Team), (Named, dict), (Literal["yes", "no"], str)])
def test_any_model_is_held_to_the_type(model, kind, instance):
    answers = model.chat_batch(["a", "b", "c"], response_format=kind, seed=1)
    assert all(isinstance(each.parsed, instance) for each in answers)


def test_the_model_is_shown_the_schema_and_the_callers_messages_are_left_alone(model, says):
    prompts, messages = says(ORDER, '{"captain": {"name": "A"}}'), user("Twelve peaches")
    str(model.chat(messages, response_format=Order))
    str(model.chat(messages, response_format=Team))
    assert all(text in prompts[0] for text in ("What a customer wants.", "The fruit", '"title"', "pêche", "large"))
    assert all(text in prompts[1] for text in ("Someone.", "Their initials", "Whether it plays at home"))
    assert "$ref" not in "".join(prompts) and messages == user("Twelve peaches")


def test_the_schema_opens_the_users_last_message():
    parts, started = [{"type": "text", "text": "b"}], {"role": "assistant", "content": "{"}
    first, last, same = with_schema([*user("a"), *user(parts), started], {"type": "object"})
    assert [first, same] == [*user("a"), started]
    assert '{"type": "object"}' in last["content"][0]["text"] and last["content"][1:] == parts


def test_a_tagged_union_refers_to_no_missing_definition():
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    assert "$defs" not in json.dumps(AnswerType(Annotated[Cat | Dog, Field(discriminator="kind")]).schema)


def test_an_answer_that_is_cut_or_invalid_raises(model, says):
    says("120", ORDER.replace("12", "13"), ORDER, ORDER, ORDER.replace("12", "13"))
    with pytest.raises(minillm.AnswerError, match="cut after 2 tokens; raise max_tokens"):
        _ = model.chat("Hi", response_format=int, max_tokens=2).parsed
    with pytest.raises(minillm.AnswerError, match="how many: Value error, that is unlucky"):
        _ = model.chat("Hi", response_format=Order).parsed
    next(closed := model.chat("Hi", response_format=Order))
    closed.close()
    with pytest.raises(minillm.AnswerError, match="closed"):
        _ = closed.parsed
    good, bad = model.chat_batch(["a", "b"], response_format=Order, parallel=1)
    assert good.parsed == PEACHES
    with pytest.raises(minillm.AnswerError, match=r"^conversations\[1\]: .* unlucky"):
        _ = bad.parsed


def test_a_json_schema_is_parsed_to_plain_data(model):
    assert model.chat("Hi", json_schema={"const": [1]}).parsed == model.generate("", json_schema={"const": [1]}).parsed
    assert model.chat("Hi", json_schema={"const": [1]}).parsed == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "json_object"}}, "takes a type"),
        ({"response_format": ["yes", "no"]}, "takes a type"),
        ({"response_format": minillm.Model}, "response_format cannot be .*Model"),
        ({"response_format": PEACHES}, "response_format"),
        ({"response_format": Order, "json_schema": {}}, "only one"),
        ({"response_format": Order, "stop": "}"}, "stop string"),
    ],
)
def test_what_is_no_type_is_refused(model, options, message):
    with pytest.raises(minillm.InputError, match=message):
        model.chat("Hi", **options)


@pytest.mark.exhaustive
def test_a_type_checker_knows_the_type(tmp_path):
    from mypy import api

    (tmp_path / "program.py").write_text("""
from dataclasses import dataclass
from typing import Literal
from typing_extensions import assert_type
import minillm

@dataclass
class Order:
    count: int

async def use(model: minillm.Model) -> minillm.Generation:
    assert_type(model.chat("Hi", response_format=Order, seed=1, reasoning=False).parsed, Order)
    assert_type((await model.chat("Hi", response_format=list[Order])).parsed, list[Order])
    assert_type(model.chat("Hi", response_format=Literal["a", "b"]).parsed, Literal["a", "b"])
    assert_type(model.chat_batch(["Hi"], response_format=Order)[0].parsed, Order)
    return model.chat("Hi", tools=[use], tool_choice="auto")
""")
    report, _, status = api.run([str(tmp_path / "program.py")])
    assert status == 0, report
