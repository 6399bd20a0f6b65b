"""Lark that holds a tool's arguments to their schema, in the notations that are not JSON."""

import json
import re
from typing import Any

from minillm.errors import InputError
from minillm.text.arguments import MEMBERS, write_value
from minillm.text.dialects import GEMMA_QUOTE, Notation
from minillm.text.schemas import Schema, json_rule, options

ANY_TEXT = "/(?s:.*)/"
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "dependentRequired"}
_UNENFORCED |= {"dependentSchemas", "minProperties", "maxProperties"}
_JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class ArgumentRules:
    """Each method returns a Lark expression, and adds what that names to `rules`."""

    def __init__(self, notation: Notation, root: Schema, rules: list[str]) -> None:
        self._notation, self._root, self._rules = notation, root, rules
        self._values: dict[str, str] = {}  # a schema may hold itself

    def arguments(self) -> str:
        if self._notation == "json":
            return self._rule(json_rule(self._root))
        return self._rule(" | ".join(map(self._members, options(self._root, self._root))))

    def _rule(self, body: str, prefix: str = "r") -> str:
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"""{name}: {body.strip() or '""'}""")
        return name

    def _members(self, schema: Schema) -> str:
        """In the schema's order or, as Gemma was taught, the alphabet's."""
        _refuse_unenforced(schema)
        before, _, between = MEMBERS[self._notation]
        required, others = schema.get("required", ()), schema.get("additionalProperties", "properties" not in schema)
        known = dict.fromkeys(required, others) | schema.get("properties", {})
        keys = sorted(known, key=str.lower) if self._notation == "gemma" else {**schema.get("properties", {}), **known}
        # `first` is the members from here on, and `later` the same after an earlier one.
        first = later = self._rule("")
        if others and not known:
            opening, closing = map(literal, before.split("KEY"))
            member = self._rule(rf"{opening} /[A-Za-z_][A-Za-z0-9_]*/ {closing} {self._value(others)}")
            return self._rule(f"({member} ({literal(between)} {member})*)?")
        for key in reversed(list(keys)):
            member = self._rule(f"{literal(before.replace('KEY', key))} {self._value(known[key])} {later}")
            skipped = ("", "") if key in required else (f"| {first}", f"| {later}")
            first, later = self._rule(f"{member} {skipped[0]}"), self._rule(f"{literal(between)} {member} {skipped[1]}")
        return first

    def _value(self, schema: Any) -> str:
        """With what follows it in a member."""
        if (key := json.dumps(schema)) not in self._values:
            name = self._values[key] = self._rule("")
            place, kinds = len(self._rules) - 1, options(schema, self._root)
            if not kinds:
                raise InputError("a parameter's schema allows no value")
            self._rules[place] = f"{name}: " + " | ".join(map(self._option, kinds))
        return self._values[key]

    def _option(self, schema: Schema) -> str:
        notation, kind, after = self._notation, schema.get("type"), MEMBERS[self._notation][1]
        if "const" in schema or kind in ("boolean", "null"):
            values = [schema["const"]] if "const" in schema else [True, False] if kind == "boolean" else [None]
            return " | ".join(literal(write_value(notation, value) + after) for value in values)
        if kind == "string" and notation != "python":
            return self._string(schema, *(("", after) if notation == "xml" else (GEMMA_QUOTE, GEMMA_QUOTE)))
        if notation == "gemma" and kind is None:
            return " | ".join(self._option(schema | {"type": each}) for each in _JSON_TYPES)
        if notation == "gemma" and kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if notation == "gemma" and kind == "array":
            return f'"[" {self._items(schema)} "]"'
        # Its references start from the whole schema.
        text = json.dumps({"allOf": [schema], "$defs": {"whole": self._root}})
        whole = text.replace('"$ref": "#', '"$ref": "#/$defs/whole') if '"$ref"' in json.dumps(schema) else schema
        return f"{self._rule(json_rule(whole))} {literal(after)}"

    def _items(self, schema: Schema) -> str:
        _refuse_unenforced(schema)
        if "prefixItems" in schema:
            return ' "," '.join(map(self._value, schema["prefixItems"]))
        item, least, most = self._value(schema.get("items", True)), schema.get("minItems", 0), schema.get("maxItems")
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return "" if most == 0 else f"({item} {more}){'' if least else '?'}"

    def _string(self, schema: Schema, opening: str, closing: str) -> str:
        """One lexeme with its delimiters, since the lexer would take them for more of the string."""
        _refuse_unenforced(schema)
        limits = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        limits.append(f"~({ANY_TEXT} {literal(closing.strip())} {ANY_TEXT})")
        if pattern := schema.get("pattern"):
            inside = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], pattern.removeprefix("^"))
            ends = (ANY_TEXT * (not pattern.startswith("^")), ANY_TEXT * (not pattern.endswith("$")))
            limits.append(f"({ends[0]} /{inside.removesuffix('$')}/ {ends[1]})")
        return self._rule(f"{literal(opening)} ({' & '.join(limits)}) {literal(closing)}", "T")


def _refuse_unenforced(schema: Schema) -> None:
    if keywords := [key for key in schema if key in _UNENFORCED and schema[key] is not False]:
        raise InputError(f"the schema's {keywords[0]} cannot be enforced in the way that this model writes tool calls")
