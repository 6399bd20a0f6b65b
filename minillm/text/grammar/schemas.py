"""Reads a JSON Schema as users give it, and writes it as llguidance takes it."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import regex

from minillm.errors import InputError
from minillm.text.grammar.patterns import for_python
from minillm.text.grammar.schema_options import KEYWORDS, UNENFORCED, Schema, SchemaOptions

# Left free to, a small model can write white space for ever. One space after a separator is what it knows best.
_JSON_STYLE = '"x-guidance":{"whitespace_flexible":false,"item_separator":", ?","key_separator":": ?",'
# A rule ends in one of these. llguidance's default allows \u for control characters alone, which bends \u00e9 into one.
PLAIN_LETTERS = _JSON_STYLE + r'"json_allowed_escapes":"nrbtf\"\\"}}'
ESCAPED_LETTERS = _JSON_STYLE + '"json_allow_general_unicode_escapes":true}}'
_CONTROLS = "".join(chr(code) for code in (*range(32), 127) if chr(code) not in "\n\r\b\t\f")
_OTHER_ASCII = "".join(chr(code) for code in range(128) if chr(code) not in _CONTROLS)
_PATTERN_ATOM = re.compile(r"\[(?:\\.|[^\]\\]){0,200}\]|\\(?:x\w\w|u\w{4}|U\w{8}|.)|[\0-\x1f\x7f]", re.DOTALL)

_SHAPING = {"type", "properties", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}
_NOTES = {"title", "description", "default", "examples", "$comment", "$schema", "$id", "$defs", "definitions"}
_PARTLY_ENFORCED = "|".join(
    map(re.escape, [*UNENFORCED, "oneOf", "minProperties", "maxProperties", "patternProperties"])
)
_LEFT_TO_THE_CHECK = re.compile(rf'"(?:{_PARTLY_ENFORCED})": |\(\?(?:<?[=!]|P=|>)|\\\\[bBk1-9]')
_INLINE_CHARACTERS = 60  # a longer schema is written once, and referred to


@contextmanager
def reading_schema() -> Iterator[None]:
    """A schema is checked as it is used, and any value in it may have the wrong type."""
    try:
        yield
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"the JSON schema is not valid JSON Schema: {error}") from None


def parsed_schema(schema: Mapping[str, Any] | str) -> Schema:
    """Without OpenAI's wrappers. JSON Schema ignores unknown keys, so to it an example would allow any answer."""
    parsed = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False, default=dict))
    if not isinstance(parsed, dict):
        raise TypeError("it is not an object")
    for key in ("response_format", "format", "json_schema", "schema"):
        if isinstance(parsed.get(key), dict) and (parsed.get("type") == "json_schema" or not parsed.keys() & _SHAPING):
            parsed = parsed[key] if parsed.keys() <= {key, "type", "name", "description", "strict"} else parsed
    keys = parsed.keys() - _NOTES
    only_limits = keys and keys <= KEYWORDS and not isinstance(parsed.get("items"), list)
    if parsed.keys() - {"$schema"} and not keys & _SHAPING and not only_limits:
        raise InputError(
            'the JSON schema has no "type" or "properties", so it looks like an example of an answer; describe the '
            'answer, as in {"type": "object", "properties": {"name": {"type": "string"}}}, or give {} for any JSON'
        )
    return parsed


def schema_rule(schema: Mapping[str, Any] | str) -> str:
    """The Lark for an answer in JSON."""
    with reading_schema():
        options = SchemaOptions(parsed_schema(schema))
        return json_rule(options, options.of((options.root,)))


def json_rule(options: SchemaOptions, choices: list[Schema]) -> str:
    """The Lark for JSON that fits one of the choices."""
    if not choices:
        raise InputError("the JSON schema allows no value, since its keywords contradict each other")
    writer = _Writer(options)
    schema = writer.write(choices)
    while writer.unwritten:
        name, choices = writer.unwritten.pop()
        writer.definitions[name] = writer.write(choices)
    text = json.dumps(schema | {"$defs": writer.definitions}, separators=(",", ":"))
    return f"%json {text[:-1]},{ESCAPED_LETTERS if writer.needs_controls else PLAIN_LETTERS}"


def is_enforced(schema: Schema) -> bool:
    """True only if it has nothing that a grammar leaves to the check of the finished answer."""
    return not _LEFT_TO_THE_CHECK.search(json.dumps(schema, default=str))


def each_field(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Each of an object's properties, with the schema of an object that has only that one."""
    properties = schema.get("properties")
    for name in properties if isinstance(properties, Mapping) else ():
        yield name, schema | {"type": "object", "properties": {name: schema["properties"][name]}, "required": [name]}


class _Writer:
    def __init__(self, options: SchemaOptions) -> None:
        self._options, self._names = options, dict[tuple[int, ...], str]()
        self.definitions: Schema = {}
        self.unwritten: list[tuple[str, list[Schema]]] = []
        self.needs_controls = False

    def write(self, choices: list[Schema]) -> Schema:
        self.needs_controls = self.needs_controls or any(map(_needs_controls, choices))
        return self._nested(choices[0] if len(choices) == 1 else {"anyOf": choices})

    def _nested(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._nested(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._nested(each) for each in value]
        if not isinstance(value, tuple):
            return value
        if (choices := self._options.of(value)) in ([], [{}]):
            return bool(choices)
        if (key := tuple(map(id, choices))) not in self._names:
            if len(repr(choices)) <= _INLINE_CHARACTERS and not any("items" in option for option in choices):
                return self.write(choices)
            self._names[key] = str(len(self._names))
            self.unwritten.append((self._names[key], choices))
        return {"$ref": f"#/$defs/{self._names[key]}"}


def _needs_controls(option: Schema) -> bool:
    """Whether one of its values, or a place in one of its patterns, can be written only with a \\u escape."""
    if any(isinstance(value, str) and not set(value).isdisjoint(_CONTROLS) for value in option.get("enum", ())):
        return True
    for part in (option, *option.get("allOf", ())):
        for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
            for atom in set(_PATTERN_ATOM.findall(for_python(pattern))):
                with suppress(regex.error):  # llguidance is the judge of a pattern
                    if regex.search(atom, _CONTROLS) and not regex.search(atom, _OTHER_ASCII):
                        return True
    return False
