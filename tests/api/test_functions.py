"""Functions as tools, and `act`."""

import asyncio
import datetime
import json
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, TypedDict

import numpy as np
import pytest
from pydantic import Field

import minillm
from minillm.api.functions import FunctionTool
from tests.talk import user

pytestmark = pytest.mark.filterwarnings("error")


def stock(fruit: Literal["plum", "fig"], boxes: int = 1) -> int:
    """Count the fruit in stock.

    Args:
        fruit: Which fruit.
        boxes: How many boxes to open.

    Returns:
        Their number.
    """
    if fruit == "fig":
        raise LookupError("figs are out of season")
    return 12 * boxes


def sphinx(fruit: 'Literal["plum", "fig"]', boxes: "int" = 1):
    """Count the fruit in stock.

    :param fruit: Which fruit.
    :param boxes: How many boxes to open.
    """


def numpy(fruit: Literal["plum", "fig"], boxes: int = 1, *others, **more):
    """Count the fruit in stock.

    Parameters
    ----------
    fruit : str
        Which fruit.
    boxes : int
        How many boxes to open.
    """


def annotated(
    fruit: Annotated[Literal["plum", "fig"], "Which fruit."],
    boxes: int = Field(1, description="How many boxes to open."),
):
    """Count the fruit in stock."""
    return boxes


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize("function", [stock, sphinx, numpy, annotated])
def test_a_function_is_described_by_its_annotations_and_docstring(function):
    properties = {
        "fruit": {"type": "string", "enum": ["plum", "fig"], "description": "Which fruit."},
        "boxes": {"type": "integer", "default": 1, "description": "How many boxes to open."},
    }
    assert FunctionTool(function).tool["function"] == {
        "name": function.__name__,
        "description": "Count the fruit in stock.",
        "parameters": {"type": "object", "properties": properties, "required": ["fruit"]},
    }


class Place(TypedDict):
    city: str


@dataclass
class Trip:
    to: Place
    on: datetime.date


def test_arguments_arrive_as_their_types_under_any_name():
    log = []

    def book(trip: Trip, /, json, *, _id: int = 3, model_config: float = 1, into: list = log):
        into.append((trip, json, _id, model_config))

    tool = FunctionTool(book)
    assert tool.result({"trip": {"to": {"city": "Oslo"}, "on": "2027-01-02"}, "json": [1], "_id": "7"}) == "null"
    assert log == [(Trip({"city": "Oslo"}, datetime.date(2027, 1, 2)), [1], 7, 1)]
    assert FunctionTool(annotated).result({"fruit": "fig"}) == "1"


def test_what_the_caller_bound_is_not_the_models_to_change():
    tool = FunctionTool(partial(stock, boxes=2))
    assert list(tool.tool["function"]["parameters"]["properties"]) == ["fruit"]
    assert tool.result({"fruit": "plum"}) == "24"
    assert "boxes: Extra inputs are not permitted" in tool.result({"fruit": "plum", "boxes": 9})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("é", "é"),
        ("\udcff", "?"),
        ({"é": [np.int64(1), np.ones(1)]}, '{"é":[1,[1.0]]}'),
        (Trip({"city": "Oslo"}, datetime.date(2027, 1, 2)), '{"to":{"city":"Oslo"},"on":"2027-01-02"}'),
    ],
)
def test_a_result_is_text_or_json(value, text):
    def give():
        return value

    assert FunctionTool(give).result({}) == text


def test_act_returns_every_message_and_tells_the_model_of_each_error(model, says):
    wrong = call("stock", fruit="pear") + "\n" + call("stock", fruit="fig")
    prompts, question = says(wrong, call("stock", fruit="plum", boxes=2), "There are 24."), user("How many?")
    messages = model.act(question, [stock])
    assert [each["role"] for each in messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
        "tool",
        "assistant",
    ]
    results = [each for each in messages if each["role"] == "tool"]
    assert [each["content"] for each in results] == [
        "Error: the arguments are not valid: fruit: Input should be 'plum' or 'fig'",
        "Error: LookupError: figs are out of season",
        "24",
    ]
    ids = [call["id"] for each in messages for call in each.get("tool_calls", [])]
    assert [each["tool_call_id"] for each in results] == ids and len({*ids}) == 3
    assert "Count the fruit in stock." in prompts[0] and "out of season" in prompts[1] and "\n24" in prompts[2]
    assert messages[-1] == {"role": "assistant", "content": "There are 24."} and question == user("How many?")


@pytest.mark.parametrize("wrong", [call("inventory", fruit="plum"), "<tool_call>\nstock of plums\n</tool_call>"])
def test_a_call_that_cannot_be_read_is_not_taken_for_the_answer(model, says, wrong):
    prompts = says(wrong, call("stock", fruit="plum"), "Twelve.")
    assert model.act("How many?", [stock])[-1]["content"] == "Twelve."
    assert "names no tool. The tools are: stock." in prompts[1]


def test_act_stops_at_its_bound_and_can_be_carried_on(model, says):
    says(*[call("stock", fruit="plum")] * 3, "Twelve.", "Twelve.")
    with pytest.warns(UserWarning, match="max_rounds=2"):
        messages = model.act("How many?", [stock], max_rounds=2)
    assert [each["role"] for each in messages] == ["user", *["assistant", "tool"] * 2]
    messages = model.act(messages, [stock])
    assert len({each["tool_call_id"] for each in messages if each["role"] == "tool"}) == 3
    with pytest.warns(UserWarning, match="was cut"):
        assert model.act("How many?", [stock], max_tokens=3)[-1]["content"] == "Twe"


def test_a_forced_call_is_forced_once(model, says):
    says(call("stock", fruit="plum"), "Twelve.")
    assert model.act("How many?", [stock], tool_choice=stock)[-1]["content"] == "Twelve."


def test_an_interrupt_is_not_a_result(model, says):
    def wait():
        raise KeyboardInterrupt

    says(call("wait"))
    with pytest.raises(KeyboardInterrupt):
        model.act("Wait", [wait])


def test_a_coroutine_function_is_awaited(model, says):
    async def fetch():
        await asyncio.sleep(0)
        return "fetched"

    async def main():
        with pytest.raises(minillm.InputError, match="to_thread"):
            model.act("Go", [fetch])
        return await asyncio.to_thread(model.act, "Go", [fetch])

    says(call("fetch"), "Done.")
    assert asyncio.run(main())[2]["content"] == "fetched"


def unknown(thing: "Missing"): ...  # noqa: F821
def opaque(thing: minillm.Model): ...


@pytest.mark.parametrize(
    ("tools", "options", "message"),
    [
        ([lambda: 1], {}, "needs a name"),
        ([stock, partial(stock, boxes=2)], {}, "several tools are named stock"),
        ([{"name": "stock"}], {}, "must be a function"),
        ([unknown], {}, "unknown cannot be a tool: name 'Missing'"),
        ([opaque], {}, "opaque cannot be a tool"),
        ([stock], {"max_rounds": 0}, "max_rounds"),
    ],
)
def test_what_cannot_be_called_is_refused(model, tools, options, message):
    with pytest.raises(minillm.InputError, match=message):
        model.act("Hi", tools, **options)
