"""What a schema lets a model write: judged by Pydantic and jsonschema, as an answer and in each notation of calls."""

# ruff: noqa: F811

import datetime
import enum
import ipaddress
import json
import multiprocessing
import random
import sys
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from minillm.errors import BackendError, InputError
from minillm.runtime.grammar import Constraint, Grammar, Guide
from minillm.runtime.settings import Settings
from minillm.text.chat.dialects import CALL_STYLES
from minillm.text.chat.structure import Structure
from minillm.text.chat.tools import Toolbox, ToolChoice, write_calls
from tests.text.test_tools import TOKENIZER, guide, tool, walk  # noqa: F401
from tests.text.vocabularies import make_tokenizer

NOTATIONS = ["answer", "Hermes", "Qwen's XML", "LFM2", "Gemma 4"]
STRING, INTEGER, BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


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
def test_instances_are_valid(guide, kind):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema() | ({"maxLength": 9} if kind is Path else {})
    if "patternProperties" in schema:
        schema["additionalProperties"] = False
    texts = {walk(guide, seed, json_schema=schema) for seed in range(12)}
    assert len({repr(adapter.validate_json(text)) for text in texts}) > 1


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def forcing(notation, schema):
    return Toolbox(CALL_STYLES[notation], [tool("f", schema)], ToolChoice(required=True, only="f"))


def settings_for(notation, schema):
    return (
        {"json_schema": schema} if notation == "answer" else {"structure": Structure(None, forcing(notation, schema))}
    )


def allows(guide, notation, schema, value, spelled=str):
    """Whether the value can be written. `spelled` changes its text first."""
    call = {"name": "f", "arguments": value}
    text = (
        json.dumps(value, ensure_ascii=False)
        if notation == "answer"
        else write_calls(CALL_STYLES[notation], [call], str)
    )
    constraint, rest = Constraint(guide, Settings(**settings_for(notation, schema))), spelled(text).encode()
    while not constraint.ended(60):
        allowed = np.flatnonzero(constraint.mask(np.zeros(len(TOKENIZER))) == 0).tolist()
        pieces = {TOKENIZER.piece(token, special=True): token for token in allowed}
        if not (piece := max(filter(rest.startswith, pieces), key=len, default=b"")):
            return not rest and not TOKENIZER.end_ids.isdisjoint(allowed)
        constraint.take(pieces[piece])
        rest = rest.removeprefix(piece)
    return not rest


def instances(guide, notation, schema, count):
    for seed in range(count):
        text = walk(guide, seed, **settings_for(notation, schema))
        yield json.loads(text if notation == "answer" else forcing(notation, schema).parse(text)[0][0].arguments)


@pytest.mark.parametrize("notation", ["answer", "Hermes", "LFM2"])
@pytest.mark.parametrize(
    "city", [STRING, {}, STRING | {"pattern": r"^[^\x00-\x09,]+$"}, STRING | {"pattern": r"^[\x00-\xff]+$"}]
)
def test_an_accent_is_written_as_itself_and_cannot_become_a_control_character(guide, notation, city):
    assert allows(guide, notation, record(city=city), {"city": 'Zürich\n"\\'})
    assert not allows(guide, notation, record(city=city), {"city": "Z\x1f7rich"})


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize(
    "code",
    [
        {"const": "\x1b[0m"},
        {"enum": ["plain", "\x1b[0m"]},
        *(STRING | {"pattern": rf"^{escape}\[0m$"} for escape in (r"\x1b", r"\u001b", r"[\x10-\x1f]", "\x1b")),
    ],
)
def test_a_schema_that_needs_a_control_character_gets_it(guide, notation, code):
    assert allows(guide, notation, record(code=code), {"code": "\x1b[0m"})


def test_where_escapes_are_needed_a_letters_escape_is_not_bent_into_another(guide):
    schema, value = record(code={"const": "\0"}, city=STRING), {"code": "\0", "city": "Zürich"}
    assert allows(guide, "answer", schema, value, lambda text: text.replace("ü", r"\u00fc"))


def within_a_string(guide, prompt="", schema=STRING):
    constraint = Constraint(guide, Settings(json_schema=schema), TOKENIZER.encode(prompt))
    constraint.take(*TOKENIZER.encode('"'))
    return constraint


@pytest.mark.parametrize(("prompt", "written"), [("Café", "é"), (r'{"name": "Caf\u00e9"}', r"\u")])
def test_a_model_that_starts_an_escape_gets_its_best_letter_unless_it_can_copy_one(guide, prompt, written):
    logits, tokens = np.zeros(len(TOKENIZER), np.float32), {TOKENIZER.piece(t): t for t in range(len(TOKENIZER))}
    logits[[tokens[piece.encode()] for piece in (r"\u", "e", "\ufffd", "é")]] = 9, 8, 3, 2
    assert within_a_string(guide, prompt).mask(logits).argmax() == tokens[written.encode()]
    logits[tokens[rb"\u"]] = 7
    assert within_a_string(guide, prompt).mask(logits).argmax() == tokens[b"e"]


def test_an_escape_that_begins_with_a_lone_backslash_can_be_finished():
    constraint = within_a_string(Guide(make_tokenizer("qwen2")))
    for (token,) in map(TOKENIZER.encode, r"\u00e9"):
        assert constraint.mask(np.zeros(len(TOKENIZER) - 1))[token] == 0
        constraint.take(token)


def test_an_escape_that_a_pattern_would_bend_is_an_error(guide):
    constraint = within_a_string(guide, r"Caf\u00e9", STRING | {"pattern": "^.+$"})
    for token in (len(TOKENIZER) - 1, *TOKENIZER.encode("0") * 2):
        constraint.take(token)
    with pytest.raises(InputError, match="ensure_ascii"):
        constraint.mask(np.arange(len(TOKENIZER)) == TOKENIZER.encode("e")[0])


NAMED, AGED = record(name=STRING), record(age=INTEGER)
ANN = {"name": "Ann", "age": 7}


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (NAMED, {"name": "Ann"}, ANN),
        (record(pet=NAMED), {"pet": {"name": "Ann"}}, {"pet": ANN}),
        (record(pets={"type": "array", "items": NAMED}), {"pets": [{"name": "Ann"}]}, {"pets": [ANN]}),
        (NAMED | {"required": ["name", "age"]}, ANN, ANN | {"z": 1}),
        ({"allOf": [NAMED, AGED]}, ANN, ANN | {"z": 1}),
        ({"allOf": [record(pet=NAMED), record(pet=AGED)]}, {"pet": ANN}, {"pet": ANN | {"z": 1}}),
        (NAMED | {"anyOf": [AGED, record(z=BOOLEAN)]}, ANN, ANN | {"z": 1}),
        ({"$ref": "#/$defs/n", "$defs": {"n": NAMED}} | AGED, ANN, {"name": "Ann"}),
        (  # one definition, both as it is and extended
            record(a={"$ref": "#/$defs/n"}, b={"allOf": [{"$ref": "#/$defs/n"}, AGED]}) | {"$defs": {"n": NAMED}},
            {"a": {"name": "Ann"}, "b": ANN},
            {"a": ANN, "b": ANN},
        ),
        (
            {"allOf": [NAMED, {"properties": {"pet": {"$ref": "#"}}}]},
            {"name": "a", "pet": {"name": "b", "pet": {"name": "c"}}},
            {"name": "a", "pet": {"name": "b", "pet": ANN}},
        ),
        (record(pet=NAMED | {"enum": [ANN, {"age": 7}]}), {"pet": ANN}, {"pet": {"age": 7}}),
        (record(a={"$ref": "#n"}) | {"$defs": {"x": NAMED | {"$anchor": "n"}}}, {"a": {"name": "b"}}, {"a": ANN}),
        (
            record(a={"$ref": "n.json"}) | {"$id": "https://a.test/r.json", "$defs": {"x": NAMED | {"$id": "n.json"}}},
            {"a": {"name": "b"}},
            {"a": ANN},
        ),
        ({"oneOf": [NAMED, AGED]}, {"age": 7}, ANN),
        ({"allOf": [record(n=INTEGER | {"minimum": 3}), record(n={"maximum": 5})]}, {"n": 3}, {"n": 2}),
        (record(n=INTEGER | {"minimum": 3}) | {"allOf": [record(n={"minimum": 5})]}, {"n": 5}, {"n": 4}),
        (record(n={"allOf": [{"type": "number"}, INTEGER]}), {"n": 1}, {"n": 1.5}),
        (record(n={"allOf": [{"enum": [1, 5]}, {"minimum": 3}]}), {"n": 5}, {"n": 1}),
        (record(s={"allOf": [STRING, {"pattern": "^a"}, {"pattern": "z$"}]}), {"s": "abz"}, {"s": "ab"}),
        (record(s={"allOf": [{"enum": ["a", "bb", 1]}, STRING | {"minLength": 2}]}), {"s": "bb"}, {"s": "a"}),
        (record(t={"type": "array", "prefixItems": [INTEGER], "minItems": 2}), {"t": [1, 2]}, {"t": [1]}),
        (record(d=STRING | {"format": "date"}), {"d": "2028-02-29"}, {"d": "tomorrow"}),
        (record(u=STRING | {"format": "uri"}), {"u": "https://a.test/b?c=%20#d"}, {"u": "a b"}),
        (record(e=STRING | {"format": "email"}), {"e": "a.b+c@d-e.test"}, {"e": "a"}),
    ],
)
def test_composed_schemas_are_satisfiable_closed_and_enforced(guide, notation, schema, good, bad):
    jsonschema.validate(good, schema)
    if notation == "Gemma 4":
        good, bad = (json.loads(json.dumps(each, sort_keys=True)) for each in (good, bad))
    assert allows(guide, notation, schema, good)
    assert not allows(guide, notation, schema, bad)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"required": ["name"]},
        NAMED | {"additionalProperties": True},
        NAMED | {"additionalProperties": INTEGER},
        NAMED | {"patternProperties": {"^a": INTEGER}},
        NAMED | {"minProperties": 2},
        {"allOf": [NAMED, {"patternProperties": {"^a": INTEGER}}]},
    ],
)
def test_an_object_that_asks_for_more_keys_gets_them(guide, schema):
    assert allows(guide, "answer", schema, ANN)


@pytest.mark.parametrize("notation", ["Qwen's XML", "Gemma 4"])
def test_formats_outside_json_give_values_that_pydantic_takes(guide, notation):
    model = pydantic.create_model("When", day=datetime.date, at=datetime.datetime, hour=datetime.time, id=uuid.UUID)
    assert all(map(model.model_validate, instances(guide, notation, model.model_json_schema(), 8)))
    others = {"v4": ipaddress.IPv4Address, "v6": ipaddress.IPv6Address, "any": pydantic.IPvAnyAddress}
    others |= {"long": datetime.timedelta}
    model = pydantic.create_model("Where", **others)
    assert all(map(model.model_validate, instances(guide, notation, model.model_json_schema(), 8)))


def random_schema(rng, depth, is_object=False):
    scalars = [{"enum": [1, 4, "a", "bb", None]}, {"type": ["boolean", "null"]}, {"enum": [4, True, [1], {"a": 4}]}]
    scalars += [
        INTEGER | {"minimum": 0, "maximum": 9},
        {"type": "number", "minimum": 3, "maximum": 20, "multipleOf": 2},
    ]
    if not is_object and (depth <= 0 or rng.random() < 0.5):
        return rng.choice(scalars)
    if not is_object and rng.random() < 0.3:
        return {"type": "array", "items": random_schema(rng, depth - 1), "maxItems": 2, "minItems": rng.randrange(2)}
    names = rng.sample("abcd", rng.randint(1, 2))
    schema = record(**{name: random_schema(rng, depth - 1) for name in names}) | {"required": names[rng.randrange(2) :]}
    if depth > 0 and rng.random() < 0.7:
        schema[rng.choice(["allOf", "anyOf", "oneOf"])] = [random_schema(rng, depth - 1, True) for _ in range(2)]
    return schema | {"additionalProperties": False} if rng.random() < 0.1 else schema


@pytest.mark.parametrize("notation", NOTATIONS)
def test_what_is_written_for_a_random_composition_satisfies_it(guide, notation):
    checked = 0
    for seed in range(60):
        schema = random_schema(random.Random(seed), 2, True)
        try:
            values = [*instances(guide, notation, schema, 2)]
        except InputError as error:
            assert any(cause in str(error) for cause in ("allows no value", "nsatisfiable")), schema
            continue
        checked += 1
        relaxed = json.loads(json.dumps(schema).replace("oneOf", "anyOf"))  # an overlap is left to the check
        assert all(map(jsonschema.Draft202012Validator(relaxed).is_valid, values)), (schema, values)
    assert checked >= 25


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(n={"allOf": [STRING, INTEGER]}), "allows no value"),
        (record(n={"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}), "too many"),
        ({"$ref": "#"}, "without end"),
        ({"$ref": "#nowhere"}, "names nothing"),
        ({"type": "object", "properties": {"name": "string"}}, "'string' stands where a schema should"),
        ({"name": "Ann", "type": "admin"}, "'admin' is not a type"),
        (ANN, "example"),
        ({"name": STRING}, "example"),
        ({"title": "Dune", "year": 1965}, "example"),
        ({"order": 7, "items": [{"sku": 1}]}, "example"),
        ({"name": "person", "schema": ANN}, "example"),
    ],
)
def test_a_schema_that_would_not_mean_what_it_seems_to_is_refused(guide, notation, schema, cause):
    with pytest.raises(InputError, match=cause):
        Constraint(guide, Settings(**settings_for(notation, schema)))


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "person", "strict": True, "schema": NAMED},
        {"type": "json_schema", "name": "person", "description": "d", "schema": NAMED},
        {"type": "json_schema", "json_schema": {"name": "person", "schema": NAMED}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": NAMED}}},
    ],
)
def test_openais_wrappers_are_read(guide, wrapper):
    assert allows(guide, "answer", json.dumps(wrapper), {"name": "Ann"})
    assert not allows(guide, "answer", json.dumps(wrapper), {"age": 7})


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_a_fork_the_child_is_refused_and_the_parent_goes_on(guide):
    begun = Constraint(guide, Settings(json_schema=NAMED))

    def use():
        for attempt in (lambda: Constraint(guide, Settings(json_schema=NAMED)), lambda: begun.ended(0)):
            with pytest.raises(InputError, match="inherited by fork"):
                attempt()

    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert allows(guide, "answer", NAMED, {"name": "Ann"})


@pytest.mark.skipif(sys.platform == "win32", reason="there a kill and the timer give the same status")
@pytest.mark.parametrize("use", [lambda p: p.check([]), lambda p: p.follow(0, Grammar('start: "a"', []), [])])
def test_a_process_that_is_killed_is_not_called_a_slow_schema(guide, use):
    process = guide.acquire(None)
    vars(process)["_child"].kill()
    vars(process)["_child"].wait()
    process.lock.release()
    with pytest.raises(BackendError, match="ended unexpectedly"):
        use(process)
    assert allows(guide, "answer", NAMED, {"name": "Ann"})
