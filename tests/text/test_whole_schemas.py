"""Schemas as Pydantic and Zod write them: what a grammar enforces of them, and the check of the rest."""

# ruff: noqa: F811

import json
import re
from typing import Annotated, Literal

import pydantic
import pytest

from minillm.errors import AnswerError, InputError
from minillm.runtime.grammar import Constraint
from minillm.runtime.settings import Settings
from minillm.text.chat.dialects import CALL_STYLES
from minillm.text.chat.structure import Structure
from minillm.text.chat.tools import Toolbox, ToolChoice
from minillm.text.grammar.patterns import enforceable
from minillm.text.grammar.validation import first_miss
from tests.text.test_schemas import BOOLEAN, INTEGER, NAMED, NOTATIONS, STRING, allows, record
from tests.text.test_tools import guide, tool  # noqa: F401

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
ZOD_BASE64 = "^$|^(?:[0-9a-zA-Z+/]{4})*(?:(?:[0-9a-zA-Z+/]{2}==)|(?:[0-9a-zA-Z+/]{3}=))?$"
PASSWORD = r"^(?=.*[A-Z])(?=.*\d)[a-zA-Z\d]{4,6}$"
UUID = "123e4567-e89b-42d3-a456-426614174000"


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def zod_record(keys):
    return {"type": "object", "propertyNames": STRING | keys, "additionalProperties": INTEGER}


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(set[str]), ["b", "a"], ["a", 1]),
        (of(set[Literal["a", "b", "c"]]), ["c", "a"], ["a", "a"]),
        (of(set[Literal[1, 2, 3, 4, 5]]), [5, 1], [1] * 6),
        (of(Annotated[dict[str, int], pydantic.Field(max_length=2)]), {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}),
        (of(Annotated[dict[str, int], pydantic.Field(min_length=1)]), {"a": 1}, {}),
        (of(Annotated[dict[Literal["a", "b"], int], pydantic.Field(max_length=1)]), {"b": 1}, {"c": 1}),
        (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "1.50", "1,50"),  # a Decimal
        (zod_record({}), {"a": 1}, {"a": "b"}),
        (zod_record({"minLength": 2, "maxLength": 3}), {"ab": 1}, {"a": 1}),
        (zod_record({"pattern": "^x[0-9]$"}), {"x1": 1}, {"y1": 1}),
        (zod_record({"format": "uuid"}), {UUID: 1}, {"a": 1}),
        (STRING | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a..b@c.org"),
        (STRING | {"format": "base64", "pattern": ZOD_BASE64}, "aGk=", "aGk"),
        (STRING | {"pattern": PASSWORD}, "ab1C", "abcd1"),
        ({"anyOf": [{"not": {}}, STRING | {"maxLength": 2}]}, "ab", "abc"),
    ],
)
def test_what_can_be_enforced_is(guide, notation, schema, good, bad):
    schema = record(v=schema)
    assert allows(guide, notation, schema, {"v": good}) and not allows(guide, notation, schema, {"v": bad})
    assert first_miss(json.dumps(schema), json.dumps({"v": good})) is None
    assert "'v" in first_miss(json.dumps(schema), json.dumps({"v": bad}))


def check(guide, schema, value):
    constraint = Constraint(guide, Settings(json_schema=schema))
    assert constraint.check(json.dumps(value))
    return constraint.ended(60)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "keyword"),
    [
        (of(set[str] | None), ["a", "b"], ["secret", "secret"], "uniqueItems"),
        (of(Annotated[dict[Literal["a", "b"], int], pydantic.Field(max_length=1)]), {}, {"a": 1, "b": 1}, "maxProp"),
        (STRING | {"pattern": r"^(?!admin)\p{L}+$"}, "Zoë", "admin", "pattern"),
        (STRING | {"pattern": r"^(?<c>.)\k<c>\b"}, "aa", "ab", "pattern"),
        (INTEGER | {"not": {"const": 3}}, 2, 3, "not"),
        ({"type": "array", "contains": INTEGER}, ["a", 1], ["a"], "contains"),
        ({"oneOf": [INTEGER, {"type": "number", "minimum": 5}]}, 1, 7, "oneOf"),
        ({"properties": {"a": BOOLEAN, "b": BOOLEAN}, "dependencies": {"a": ["b"]}}, {}, {"a": True}, "dependencies"),
    ],
)
def test_the_rest_is_checked_and_a_miss_names_its_field(guide, schema, good, bad, keyword):
    schema = record(v=schema)
    assert all(allows(guide, "answer", schema, {"v": value}) for value in (good, bad))
    assert check(guide, schema, {"v": good})
    with pytest.raises(AnswerError, match=f"the answer does not fit.* 'v' breaks {keyword}") as miss:
        check(guide, schema, {"v": bad})
    assert "secret" not in str(miss.value)


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.1}, 0.3, 0.35),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": False}, 1, 0),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"prefixItems": [INTEGER], "items": STRING}, [1, "a"], ["a", "a"]),
        ({"patternProperties": {r"^\p{Lu}": INTEGER}, "additionalProperties": False}, {"É": 1}, {"é": 1}),
        ({"multipleOf": 0.1, "items": {"$ref": "#"}}, [0.3], [0.35]),
        ({"format": "date"}, "2028-02-29", "2027-02-29"),
    ],
)
def test_the_check_reads_a_schema_as_grammars_do(draft, schema, good, bad):
    source = json.dumps(draft | schema)
    assert first_miss(source, json.dumps(good)) is None and "breaks" in first_miss(source, json.dumps(bad))


def test_a_reference_to_another_document_is_never_opened(tmp_path):
    (other := tmp_path / "other.json").write_text("false")
    assert "cannot be checked" in first_miss(json.dumps({"not": {"$ref": other.as_uri()}}), "1")


def test_a_check_that_would_never_end_is_a_failure(guide):
    twice = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}
    with pytest.raises(AnswerError, match="cannot be checked"):
        check(guide, INTEGER | {"not": {"$ref": "#/$defs/0"}, "$defs": twice}, 1)
    assert check(guide, INTEGER, 1)


@pytest.mark.parametrize(
    "pattern", [ZOD_EMAIL, PASSWORD, r"^(?=a|b)..$|c", r"(?<![ab])(.)\1", r"^[(?=]\(?=\b", r"^(?=a(?!b)).*"]
)
def test_an_enforceable_pattern_rules_out_nothing_that_its_source_allows(pattern):
    texts = ["a@b.cd", "ab1C", "ac", "bb", "c", "cc", "(=a", "((=a", ""]
    matching = [text for text in texts if re.search(pattern, text)]
    assert matching and all(re.search(each, text) for each in enforceable(pattern) for text in matching)


def constrain(guide, notation, choice, **schemas):
    toolbox = Toolbox(CALL_STYLES[notation], [tool(*each) for each in schemas.items()], choice)
    return Constraint(guide, Settings(structure=Structure(None, toolbox)))


@pytest.mark.parametrize("notation", NOTATIONS[1:])
@pytest.mark.parametrize(
    "faulty",
    [{"type": "elf"}, {"$ref": "#/nowhere"}, STRING | {"pattern": "(a"}, INTEGER | {"minimum": 2, "maximum": 1}],
)
def test_an_error_names_the_tool_and_the_field(guide, notation, faulty):
    with pytest.raises(InputError, match=r"^in the field 'zip' of the tool 'g', "):
        constrain(guide, notation, ToolChoice(["g"]), f=NAMED, g=record(city=STRING, zip=faulty))


def test_an_error_in_an_answers_schema_names_the_field(guide):
    with pytest.raises(InputError, match=r"^in the field 'zip', .*elf"):
        Constraint(guide, Settings(json_schema=record(city=STRING, zip={"type": "elf"})))


def test_a_faulty_schema_does_no_harm_beside_a_strict_tool(guide):
    assert not constrain(guide, "Hermes", ToolChoice(["f"]), f=NAMED, g=record(zip={"type": "elf"})).ended(60)
