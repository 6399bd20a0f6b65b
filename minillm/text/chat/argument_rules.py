"""Lark that holds a tool's arguments to their schema, in the notations that are not JSON."""

import json

from minillm.errors import InputError
from minillm.text.chat.arguments import MEMBERS, TAGGED, write_value
from minillm.text.chat.dialects import GEMMA_QUOTE, Notation
from minillm.text.grammar.patterns import FORMATS, as_lexeme
from minillm.text.grammar.schema_options import TYPES, AllOf, Schema, SchemaOptions
from minillm.text.grammar.schemas import json_rule

ANY_TEXT = "/(?s:.*)/"
_KEY, _PATTERNED_KEY = "/[A-Za-z_][A-Za-z0-9_]*/", "/[A-Za-z0-9_][A-Za-z0-9_.-]*/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _repeated(item: str, least: int, most: int | None, done: int) -> str:
    return "" if most == done else f"({item}){{{max(least - done, 0)},{'' if most is None else most - done}}}"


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
        before, _, between = MEMBERS[self._notation]
        if not schema.get("properties"):
            return self._entries(schema)
        required = schema.get("required", ())
        known = {key: each for key, each in schema.get("properties", {}).items() if self._options.of(each)}
        keys = sorted(known, key=str.lower) if self._notation == "gemma" else known
        # `first` is the members from here on, and `later` the same after an earlier one.
        first = later = self._rule("")
        for key in reversed(list(keys)):
            member = self._rule(f"{literal(before.replace('KEY', key))} {self._value(known[key])} {later}")
            skipped = ("", "") if key in required else (f"| {first}", f"| {later}")
            first, later = self._rule(f"{member} {skipped[0]}"), self._rule(f"{literal(between)} {member} {skipped[1]}")
        return first

    def _entries(self, schema: Schema) -> str:
        """Of an object that lists no keys."""
        before, _, between = MEMBERS[self._notation]
        opening, closing = map(literal, before.split("KEY"))
        patterned = [part for part in schema.get("allOf", ()) if "patternProperties" in part]
        others = schema.get("additionalProperties", ())
        kinds = [
            (f"{_PATTERNED_KEY} & {as_lexeme(pattern)}", others + own)
            for part in patterned
            for pattern, own in part["patternProperties"].items()
        ]
        members = [
            f"{opening} {self._rule(key, 'T')} {closing} {self._value(value)}"
            for key, value in kinds or [(_KEY, others)]
            if self._options.of(value)
        ]
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        if not members or most == 0:
            return self._rule("")
        member = self._rule(" | ".join(members))
        return self._rule(f"({member} {_repeated(f'{literal(between)} {member}', least, most, 1)}){'?' * (not least)}")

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
        notation, kind, after = self._notation, schema.get("type"), MEMBERS[self._notation][1]
        if kind in ("boolean", "null"):
            values = schema.get("enum", [True, False] if kind == "boolean" else [None])
            return " | ".join(literal(write_value(notation, value) + after) for value in values)
        if kind == "string" and notation in TAGGED:
            return self._string(schema, "", after, TAGGED[notation].marks)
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
        more = _repeated(f'"," {item}', least, most, done)
        return f"({whole or item} {more}){'' if least or first else '?'}"

    def _string(self, schema: Schema, opening: str, closing: str, marks: tuple[str, ...]) -> str:
        """One lexeme with its delimiters, since the lexer would take them for more of the string."""
        limits = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        limits.append(f"~({ANY_TEXT} ({' | '.join(map(literal, marks))}) {ANY_TEXT})")
        if "enum" in schema:
            limits.append("(" + " | ".join(literal(value) or '""' for value in schema["enum"]) + ")")
        parts = (schema, *schema.get("allOf", ()))
        limits += [as_lexeme(f"^({FORMATS[part['format']]})$") for part in parts if "format" in part]
        limits += [as_lexeme(part["pattern"]) for part in parts if "pattern" in part]
        return self._rule(f"{literal(opening)} ({' & '.join(limits)}) {literal(closing)}", "T")
