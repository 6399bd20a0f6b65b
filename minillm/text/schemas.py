"""A JSON Schema as a rule of llguidance's Lark."""

import json
from collections.abc import Mapping
from typing import Any

from minillm.errors import InputError

# Left free to, a small model can write white space for ever. One space after a separator is what it knows best.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """The Lark for a schema, with our style in place of any llguidance options that would loosen it."""
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise TypeError("it is not an object")
        return "%json " + json.dumps({**parsed, "x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the JSON schema is not valid JSON: {error}") from None
