"""Lark that holds a tool's arguments to their schema, in the notations that are not JSON."""

import json
import re

from minillm.errors import InputError
from minillm.text.chat.arguments import MEMBERS, XML_MARKS, write_value
from minillm.text.chat.dialects import GEMMA_QUOTE, Notation
from minillm.text.grammar.schema_options import TYPES, AllOf, Schema, SchemaOptions
from minillm.text.grammar.schemas import json_rule, refuse_unenforced

ANY_TEXT = "/(?s:.*)/"
_ONLY_IN_JSON = ("patternProperties", "minProperties", "maxProperties")
# llguidance knows formats only within JSON. Each pattern allows the usual spellings of its format, and no wrong one.
_DATE = "[12][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE += "|((19|20)(0[48]|[2468][048]|[13579][26])|2000)-02-29"
_CLOCK, _HOST = "([01][0-9]|2[0-3]):[0-5][0-9]", r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_HOST}",
    "uri": r"[a-z][a-z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@?\/-]|%[0-9a-fA-F]{2})+(#[a-zA-Z0-9._~=\/-]*)?",
}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class ArgumentRules:
    """Each method returns a Lark expression, and adds what that names to `rules`."""

    def __init__(self, notation: Notation, root: Schema, rules: list[str]) -> None:
        self._notation, self._options, self._rules = notation, SchemaOptions(root), rules
        self._values: dict[tuple[int, ...], str] = {}  # a schema may hold itself

    def arguments(self) -> str:
        choices = self._options.of((self._options.root,))
        if self._notation == "json" or not choices:
            return self._rule(json_rule(self._options, choices))
        return self._rule(" | ".join(map(self._members, choices)))

    def _rule(self, body: str, prefix: str = "r") -> str:
        name = f"{prefix}{len(self._rules)}"
        self._rules.append(f"""{name}: {body.strip() or '""'}""")
        return name

    def _members(self, schema: Schema) -> str:
        """In the schema's order or, as Gemma was taught, the alphabet's."""
        refuse_unenforced(schema, _ONLY_IN_JSON)
        before, _, between = MEMBERS[self._notation]
        required, others = schema.get("required", ()), schema.get("additionalProperties", ())
        known = {key: each for key, each in schema.get("properties", {}).items() if self._options.of(each)}
        keys = sorted(known, key=str.lower) if self._notation == "gemma" else known
        # `first` is the members from here on, and `later` the same after an earlier one.
        first = later = self._rule("")
        if not schema.get("properties") and self._options.of(others):
            opening, closing = map(literal, before.split("KEY"))
            member = self._rule(rf"{opening} /[A-Za-z_][A-Za-z0-9_]*/ {closing} {self._value(others)}")
            return self._rule(f"({member} ({literal(between)} {member})*)?")
        for key in reversed(list(keys)):
            member = self._rule(f"{literal(before.replace('KEY', key))} {self._value(known[key])} {later}")
            skipped = ("", "") if key in required else (f"| {first}", f"| {later}")
            first, later = self._rule(f"{member} {skipped[0]}"), self._rule(f"{literal(between)} {member} {skipped[1]}")
        return first

    def _value(self, schemas: AllOf) -> str:
        """With what follows it in a member."""
        if not (choices := self._options.of(schemas)):
            raise InputError("a parameter's schema allows no value")
        if (key := tuple(map(id, choices))) not in self._values:
            name = self._values[key] = self._rule("")
            place = len(self._rules) - 1
            self._rules[place] = f"{name}: " + " | ".join(map(self._option, choices))
        return self._values[key]

    def _option(self, schema: Schema) -> str:
        refuse_unenforced(schema)
        notation, kind, after = self._notation, schema.get("type"), MEMBERS[self._notation][1]
        if kind in ("boolean", "null"):
            values = schema.get("enum", [True, False] if kind == "boolean" else [None])
            return " | ".join(literal(write_value(notation, value) + after) for value in values)
        if kind == "string" and notation == "xml":
            return self._string(schema, "", after, XML_MARKS)
        if kind == "string" and notation == "gemma":
            return self._string(schema, GEMMA_QUOTE, GEMMA_QUOTE, (GEMMA_QUOTE,))
        if notation == "gemma" and kind is None:
            return " | ".join(self._option(schema | {"type": each}) for each in TYPES)
        if notation == "gemma" and kind == "object":
            return f'"{{" {self._members(schema)} "}}"'
        if notation == "gemma" and kind == "array":
            return f'"[" {self._items(schema)} "]"'
        return f"{self._rule(json_rule(self._options, [schema]))} {literal(after)}"

    def _items(self, schema: Schema) -> str:
        """A tuple is written whole, as far as `maxItems` lets it be."""
        least, most, items = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", ())
        first = [self._value(each) for each in schema.get("prefixItems", [])[:most]]
        whole = ' "," '.join(first)
        if most == len(first) or (least <= len(first) and not self._options.of(items)):
            return whole
        item, done = self._value(items), len(first) or 1
        more = "" if most == done else f'("," {item}){{{max(least - done, 0)},{"" if most is None else most - done}}}'
        return f"({whole or item} {more}){'' if least or first else '?'}"

    def _string(self, schema: Schema, opening: str, closing: str, marks: tuple[str, ...]) -> str:
        """One lexeme with its delimiters, since the lexer would take them for more of the string."""
        limits = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        limits.append(f"~({ANY_TEXT} ({' | '.join(map(literal, marks))}) {ANY_TEXT})")
        if "enum" in schema:
            limits.append("(" + " | ".join(literal(value) or '""' for value in schema["enum"]) + ")")
        parts = (schema, *schema.get("allOf", ()))
        for form in (part["format"] for part in parts if "format" in part):
            if form not in _FORMATS:
                raise InputError(f"the format {form[:80]} cannot be enforced in this model's tool calls; use a pattern")
            limits.append(f"/{_FORMATS[form]}/")
        for pattern in filter(None, (part.get("pattern") for part in parts)):
            inside = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], pattern.removeprefix("^"))
            ends = (ANY_TEXT * (not pattern.startswith("^")), ANY_TEXT * (not pattern.endswith("$")))
            limits.append(f"({ends[0]} /{inside.removesuffix('$')}/ {ends[1]})")
        return self._rule(f"{literal(opening)} ({' & '.join(limits)}) {literal(closing)}", "T")
