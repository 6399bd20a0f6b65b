"""Reads and writes the arguments of a tool call, in each notation."""

import ast
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from minillm.text.chat.dialects import GEMMA_QUOTE, GLM_MARKS, Notation
from minillm.text.grammar.schema_options import Schema, SchemaOptions, type_of

Arguments = dict[str, Any]

# A model can write anything, and what is not a call is content.
MALFORMED = (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError)


class Tags(NamedTuple):
    """A notation whose values are bare text between tags."""

    opening: re.Pattern[str]  # up to the value. Its group is the argument's name.
    closing: str
    padding: str  # before the closing tag, and no part of the value
    marks: tuple[str, ...]  # With no escapes, a value that holds one cannot be told from one whose end was left out.


_XML_MARKS = ("</parameter>", "<parameter=", "<parameter ", "<function=")
TAGGED = {
    "xml": Tags(re.compile(r'\s*<parameter=([^<>"\n]+)>\n?'), "</parameter>", "\n", _XML_MARKS),
    "glm": Tags(re.compile(r"\s*<arg_key>([^<>\n]+)</arg_key>\s*<arg_value>"), "</arg_value>", "", GLM_MARKS),
}
_QUOTE, _STRING = re.escape(GEMMA_QUOTE), r'"(?:[^"\\]|\\.)*"'
_BRACKETS = r"(?P<opens>[(\[{])|(?P<closes>[)\]}])"
_GEMMA = re.compile(
    rf"""{_QUOTE}(?P<string>.*?){_QUOTE}|{_STRING}|(?P<key>[^\s{{}}\[\],:<"'][^{{}}\[\],:"]*)(?=:)|{_BRACKETS}""",
    re.DOTALL,
)
_PYTHON = re.compile(
    r"""(?P<raw>[rR])?(?P<quote>"{3}|'{3}|["'])(?P<string>(?:[^\\]|\\.)*?)(?P=quote)"""
    rf"""|(?P<key>[^\s"'=,()\[\]{{}}]+)\s*=|{_BRACKETS}""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"""\\([\\'"abfnrtvxNuU0-7\n])?""")
_WORDS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}


def _object(members: Iterable[tuple[str, Any]]) -> Arguments:
    found: Arguments = {}
    for key, value in members:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key} has two values")
    return found


JSON = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def read_arguments(notation: Notation, text: str, start: int, schema: Schema) -> tuple[Any, int]:
    """And where they end. Text that is not well formed, or has two readings, raises one of `MALFORMED`."""
    if notation == "json":
        return JSON.raw_decode(text, len(text) - len(text[start:].lstrip()))
    if tags := TAGGED.get(notation):
        members = []
        while (opened := tags.opening.match(text, start)) and (end := text.find(tags.closing, opened.end())) >= 0:
            name, raw = opened[1].strip(), text[opened.end() : end].removesuffix(tags.padding)
            if any(mark in raw for mark in tags.marks):
                raise ValueError("a parameter does not end")
            members.append((name, _xml_value(raw, argument_options(name, schema))))
            start = end + len(tags.closing)
        return _object(members), start
    return _bracketed(notation, text, start, "{")


def _bracketed(notation: Notation, text: str, start: int, opening: str) -> tuple[Any, int]:
    """Gemma's or Python's, from after its opening bracket. Both are respelled as a literal that a library reads."""
    parts, depth, done = [opening], 1, start
    for found in (_GEMMA if notation == "gemma" else _PYTHON).finditer(text, start):
        string, key = found["string"], found["key"]
        depth += bool(found["opens"]) - bool(found["closes"])
        parts.append(text[done : found.start()])
        if not depth:
            literal = "".join([*parts, "}" if opening == "{" else "]"])
            return JSON.decode(literal) if notation == "gemma" else _python_value(literal), found.start()
        if string is None and key is None:
            parts.append(found[0])
        elif notation == "gemma":
            parts.append(json.dumps(key.strip() if key else string))
        else:  # in parentheses, or Python would join the pieces of a string whose quotes were not escaped
            parts.append(f"{key!r}:" if key else f"({repr(string) if found['raw'] else _python_string(found[0])})")
        done = found.end()
    raise ValueError("the arguments do not end")


def _python_string(literal: str) -> str:
    """JSON's escapes are nearly Python's, and a grammar writes those."""
    with suppress(ValueError):
        return repr(JSON.decode(literal))
    # Python keeps the backslash of an unknown escape too, but prints a warning.
    escaped = _ESCAPE.sub(lambda found: "" if found[1] == "\n" else found[0] if found[1] else r"\\", literal)
    return escaped.replace("\n", "\\n").replace("\r", "\\r")


def _python_value(literal: str) -> Any:
    def value(node: ast.expr | None) -> Any:
        match node:
            case ast.Name(id=word):
                return _WORDS[word]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [*map(value, items)]
            case ast.Dict(keys=keys, values=values):
                return _object(zip(map(value, keys), map(value, values), strict=True))
            case ast.Constant() | ast.UnaryOp():
                return ast.literal_eval(node)
        raise ValueError("an argument is not a literal")

    return value(ast.parse(literal, mode="eval").body)


def argument_options(name: str, schema: Schema) -> list[Schema]:
    """What an argument may be. Nothing is known of one that the schema leaves out, or in a faulty schema."""
    with suppress(*MALFORMED):
        return _argument_options(name, json.dumps(schema, default=dict))
    return [{}]


@lru_cache(256)  # a call is read again and again while it streams
def _argument_options(name: str, source: str) -> list[Schema]:
    with suppress(*MALFORMED):
        options, places = SchemaOptions(schema := json.loads(source)), []
        for whole in options.of((schema,)):
            patterned = [each for part in whole.get("allOf", ()) for each in part.get("patternProperties", {}).values()]
            listed = whole["properties"].get(name)
            places += [listed] if listed is not None else patterned or [whole["additionalProperties"]]
        return [option for place in places for option in options.of(place)] or [{}]
    return [{}]


def could_close_earlier(arguments: Arguments, schema: Schema) -> bool:
    """Of arguments that lacked a closing brace: whether the keys of an object at their end may belong outside it."""
    with suppress(*MALFORMED):
        options, value, outer = SchemaOptions(schema), arguments, set[str]()
        choices = options.of((schema,))
        while isinstance(value, dict) and value:
            listed = {key for choice in choices for key in choice.get("properties", ())}
            if value is not arguments and not listed - outer >= {*list(value)[1:]}:
                return True
            key, value = [*value.items()][-1]
            places = (choice["properties"][key] for choice in choices if key in choice.get("properties", ()))
            outer, choices = outer | listed, [option for place in places for option in options.of(place)]
        return False
    return True


def _xml_value(raw: str, options: list[Schema]) -> Any:
    """XML arguments are bare text, so only the schema tells the string "7" from the number."""
    kinds = {option.get("type") for option in options}
    strings = [option for option in options if option.get("type") == "string" and raw in option.get("enum", [raw])]
    with suppress(*MALFORMED):
        value = _xml_literal(raw.strip())
        kind = type_of(value)
        is_number = kind in ("integer", "number")
        # A number stays text wherever that surely fits, since text loses no digit.
        if is_number and any(option.keys() <= {"type", "enum"} for option in strings):
            return raw
        if kind == "string" and "string" in kinds:
            return raw
        if kind in kinds or (is_number and "number" in kinds) or not (strings or kinds == {"string"}):
            return value
    if not kinds & {"string", None}:
        raise ValueError("an argument cannot be read as its type")
    return raw


def _xml_literal(text: str) -> Any:
    """JSON or, as some templates show the model, a list or a dictionary as Python prints it."""
    with suppress(ValueError):
        return _WORDS[text] if text in _WORDS else JSON.decode(text)
    if text.startswith(("[", "{")):
        value, end = _bracketed("python", text, 1, text[0])
        if end == len(text) - 1:
            return value
    raise ValueError("it is no literal")


def write_value(notation: Notation, value: Any, own: Callable[[str], str] = str) -> str:
    """`own` marks the notation's own text, as against the value's."""
    if notation == "gemma" and isinstance(value, str):
        return own(GEMMA_QUOTE) + value + own(GEMMA_QUOTE)
    if notation == "gemma" and isinstance(value, dict):
        return f"{{{write_arguments(notation, value, own)}}}"
    if notation == "gemma" and isinstance(value, list):
        return f"[{','.join(write_value(notation, item, own) for item in value)}]"
    if notation in TAGGED and isinstance(value, str):
        return value
    if notation in ("xml", "python") and isinstance(value, bool | None):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


# What stands before and after a value, and between arguments.
MEMBERS = {
    "xml": ("<parameter=KEY>\n", "\n</parameter>\n", ""),
    "glm": ("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", ""),
    "python": ("KEY=", "", ", "),
    "gemma": ("KEY:", "", ","),
}


def write_arguments(notation: Notation, arguments: Arguments, own: Callable[[str], str] = str) -> str:
    if notation == "json":
        return write_value(notation, arguments)
    before, after, between = MEMBERS[notation]
    members = (before.replace("KEY", key) + write_value(notation, each, own) + after for key, each in arguments.items())
    return between.join(members)
