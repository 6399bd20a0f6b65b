"""JSON Schema, as llguidance takes it."""

import json
from collections.abc import Mapping
from functools import reduce
from typing import Any
from urllib.parse import unquote

from minillm.errors import InputError

Schema = dict[str, Any]

# Left free to, a small model can write white space for ever. One space after a separator is what it knows best.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
# These say how a value is used or stored, and rule none out.
_IDLE_FORMATS = ("path", "file-path", "directory-path", "password", "binary", "int32", "int64", "float", "double")
_UUIDS = {f"uuid{n}": f"^HHHHHHHH-HHHH-{n}HHH-[89ab]HHH-H{{12}}$".replace("H", "[0-9a-f]") for n in range(1, 9)}
_NOTES = {"title", "description", "default", "examples", "$comment", "deprecated", "type"}
_MOST_OPTIONS = 1000


def parsed_schema(schema: Mapping[str, Any] | str) -> Schema:
    """With what Pydantic and OpenAPI write said again in keywords that can be enforced."""
    try:
        parsed = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False, default=dict))
        if not isinstance(parsed, dict):
            raise TypeError("it is not an object")
        return _plain(parsed, parsed)
    except InputError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"the JSON schema is not valid JSON Schema: {error}") from None


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """The Lark for a schema, with our style in place of any llguidance options that would loosen it."""
    return "%json " + json.dumps(parsed_schema(schema) | {"x-guidance": _JSON_STYLE})


def _plain(schema: Any, root: Schema) -> Any:
    if isinstance(schema, list):
        return [_plain(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: _plain(schema[key], root) for key in _SCHEMAS if key in schema}
    for key in schema.keys() & _MAPS_OF_SCHEMAS:
        schema[key] = {name: _plain(each, root) for name, each in schema[key].items()}
    if (form := schema.get("format")) in _IDLE_FORMATS:
        del schema["format"]
    elif form in _UUIDS and "pattern" not in schema:
        schema["pattern"] = _UUIDS[schema.pop("format")]
    if (tag := schema.pop("discriminator", None)) and "oneOf" in schema and "anyOf" not in schema:
        # The tag tells the options apart, so at most one fits. A tag with a default must still be written.
        schema["anyOf"] = [{"allOf": [option, {"required": [tag["propertyName"]]}]} for option in schema.pop("oneOf")]
    if "propertyNames" in schema and not schema.keys() & {"properties", "patternProperties"}:
        return _with_listed_keys(schema, root)
    return schema


def _with_listed_keys(schema: Schema, root: Schema) -> Schema:
    names, values = options(schema["propertyNames"], root), schema.get("additionalProperties", True)
    rest = {key: value for key, value in schema.items() if key != "propertyNames"} | {"additionalProperties": False}
    if all(option.keys() - _NOTES == {"const"} for option in names):
        return rest | {"properties": {str(option["const"]): values for option in names}}
    if len(names) == 1 and names[0].keys() - _NOTES == {"pattern"}:
        return rest | {"patternProperties": {names[0]["pattern"]: values}}
    return schema


def options(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """A schema as alternatives, each with one type or one value, and no reference at its top."""
    if not isinstance(schema, dict):
        return [{}] * bool(schema)
    if depth > 32:
        raise InputError("the JSON schema refers to itself without end")
    rest = dict(schema)
    if reference := rest.pop("$ref", None):
        parts = [_referred(reference, root)]
    elif choices := rest.pop("anyOf", None) or rest.pop("oneOf", None):
        parts = choices
    elif every := rest.pop("allOf", None):
        parts = [reduce(_merged, every)]
    elif isinstance(rest.get("enum"), list):
        parts = [{"const": value} for value in rest.pop("enum")]
    elif isinstance(rest.get("type"), list):
        parts = [{"type": kind} for kind in rest.pop("type")]
    else:
        return [rest]
    found: list[Schema] = []
    for part in parts:
        found += options(_merged(part, rest), root, depth + 1) if part is not False else []
        if len(found) > _MOST_OPTIONS:
            raise InputError(f"a value of the JSON schema has over {_MOST_OPTIONS:,} alternatives")
    return found


def _merged(first: Any, second: Any) -> Schema:
    first, second = (each if isinstance(each, dict) else {} for each in (first, second))
    both = {"required": [*first.get("required", ()), *second.get("required", ())]}
    both |= {"properties": first.get("properties", {}) | second.get("properties", {})}
    if clash := [key for key in first.keys() & second.keys() - both.keys() - _NOTES if first[key] != second[key]]:
        raise InputError(f"the JSON schema gives one value two of {clash[0]}, which cannot be enforced here")
    return second | first | {key: value for key, value in both.items() if value}


def _referred(reference: str, root: Schema) -> Any:
    steps = (unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:])
    try:
        return reduce(lambda at, step: at[int(step) if isinstance(at, list) else step], steps, root)
    except (LookupError, TypeError, ValueError):
        raise InputError(f"the JSON schema's $ref {reference[:200]!r} names nothing in it") from None
