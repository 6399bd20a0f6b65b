"""Checks a finished answer against its whole schema, which may say more than a grammar can enforce.

A schema can make this take any time, so it runs in llguidance's process.
"""

import json
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

from minillm.text.grammar.patterns import enforceable, for_python

Misses = Iterator[ValidationError]
_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])  # its others depend on what else is installed


def first_miss(schema: str, text: str) -> str | None:
    """Where a value breaks a schema, both given as JSON. Nothing of the value is quoted, but for its keys."""
    try:
        miss = next(_validator(schema).iter_errors(json.loads(text)), None)
    except Exception as error:  # the parts that no grammar was made from may be faulty in any way
        return f"it cannot be checked ({type(error).__name__})"
    if miss is None:
        return None
    while miss.context:  # of an optional value's alternatives, the one of its own type says the most
        fitting = [each for each in miss.context if each.relative_path or each.validator != "type"]
        if len({each.relative_schema_path[0] for each in fitting}) != 1:
            break
        miss = fitting[0]
    field = ".".join(map(str, miss.absolute_path))[:200]
    return f"{f'the field {field!r}' if field else 'it'} breaks {miss.validator or 'a schema that allows nothing'}"


@lru_cache(32)
def _validator(source: str) -> Any:
    schema = json.loads(source)
    draft = validators.validator_for(schema, Draft202012Validator)
    schema.pop("$schema", None)  # or a reference to the root would bring back the library's own keywords
    # With a registry of its own, it fetches no reference.
    return validators.extend(draft, _KEYWORDS)(schema, format_checker=_FORMATS, registry=Registry())


def _matches(pattern: str, text: str) -> bool:
    """Python's `re` lacks the Unicode classes that Pydantic's and Zod's patterns have."""
    try:
        return bool(regex.search(for_python(pattern), text))
    except regex.error:
        if enforceable(pattern) != [pattern]:
            raise
        return True  # in a syntax that only llguidance knows, which has enforced it


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Misses:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Misses:
    for key in value if isinstance(value, dict) else ():
        for pattern in filter(partial(_matches, text=key), patterns):
            yield from validator.descend(value[key], patterns[pattern], path=key)


def _additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Misses:
    for key in value if isinstance(value, dict) else ():
        patterned = (_matches(pattern, key) for pattern in schema.get("patternProperties", ()))
        if key not in schema.get("properties", ()) and not any(patterned):
            yield from (
                [ValidationError("", path=[key])] if others is False else validator.descend(value[key], others, key)
            )


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Misses:
    """As decimals, in which 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Misses:
    draft = Draft7Validator if isinstance(items, list) else Draft202012Validator
    yield from draft.VALIDATORS["items"](validator, items, value, schema)


def _exclusive(keyword: str, bound: str, validator: Any, limit: Any, value: Any, schema: Any) -> Misses:
    """In draft 4 and OpenAPI it is a flag on the bound."""
    if limit is not False:
        yield from Draft7Validator.VALIDATORS[keyword](
            validator, schema[bound] if limit is True else limit, value, schema
        )


# Schemas mix the drafts whichever they name, and grammars are written from all of them.
_KEYWORDS: dict[str, Any] = {**Draft7Validator.VALIDATORS, **Draft202012Validator.VALIDATORS} | {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
    "items": _items,
    "exclusiveMinimum": partial(_exclusive, "exclusiveMinimum", "minimum"),
    "exclusiveMaximum": partial(_exclusive, "exclusiveMaximum", "maximum"),
}
