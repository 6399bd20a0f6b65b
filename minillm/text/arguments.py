"""Reads and writes the arguments of a tool call, in each notation."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from minillm.errors import InputError
from minillm.text.dialects import GEMMA_QUOTE, Notation
from minillm.text.schemas import Schema, options

Arguments = dict[str, Any]

read_json = json.JSONDecoder(strict=False).raw_decode
_QUOTE = re.escape(GEMMA_QUOTE)
_XML = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GEMMA = re.compile(rf"{_QUOTE}(.*?){_QUOTE}|([^\s{{}}\[\],:<][^{{}}\[\],:]*)(?=:)|([{{\[])|([}}\]])", re.DOTALL)
_PYTHON = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|([^\s"'=,()\[\]{}]+)\s*=|([(\[{])|([)\]}])""", re.DOTALL)
_ESCAPE = re.compile(r"""\\([\\'"abfnrtvxNuU0-7])?""")
_WORDS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}


def read_arguments(notation: Notation, text: str, start: int, schema: Schema) -> tuple[Any, int]:
    """And where they end. Text that is not well formed raises a ValueError or a SyntaxError."""
    if notation == "json":
        return read_json(text, len(text) - len(text[start:].lstrip()))
    if notation == "xml":
        arguments = {}
        while found := _XML.match(text, start):
            arguments[found[1]], start = _xml_value(found[2], found[1], schema), found.end()
        return arguments, start
    # Both are respelled as a literal that a library reads. The head has opened their bracket.
    parts, depth, done = ["{"], 1, start
    for found in (_GEMMA if notation == "gemma" else _PYTHON).finditer(text, start):
        string, key, opens, closes = found.groups()
        depth += bool(opens) - bool(closes)
        parts.append(text[done : found.start()])
        if not depth:
            literal = "".join([*parts, "}"])
            return json.loads(literal) if notation == "gemma" else _python_value(literal), found.start()
        if notation == "gemma":
            parts.append(opens or closes or json.dumps(key.strip() if key else string))
        else:
            parts.append(f"{key!r}:" if key else _python_string(string) if string else found[0])
        done = found.end()
    raise ValueError("the arguments do not end")


def _python_string(literal: str) -> str:
    """JSON's escapes are nearly Python's, and a grammar writes those."""
    with suppress(ValueError):
        return repr(json.loads(literal, strict=False))
    # Python keeps the backslash of an unknown escape too, but prints a warning.
    return _ESCAPE.sub(lambda found: found[0] if found[1] else r"\\", literal).replace("\n", "\\n")


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node


def _python_value(literal: str) -> Any:
    return ast.literal_eval(_JsonWords().visit(ast.parse(literal, mode="eval")))


def _xml_value(raw: str, name: str, root: Schema) -> Any:
    """XML arguments are bare text, so only the schema tells the string "7" from the number."""
    kinds: list[Schema] = []
    with suppress(InputError):
        for whole in options(root, root):
            kinds += options(whole.get("properties", {}).get(name, whole.get("additionalProperties")), root)
    is_null = _WORDS.get(raw, raw) is None and any(kind.get("type") == "null" for kind in kinds)
    if not is_null and any(kind["const"] == raw if "const" in kind else kind.get("type") == "string" for kind in kinds):
        return raw
    with suppress(ValueError):
        return _WORDS[raw] if raw in _WORDS else json.loads(raw)
    return raw


def write_value(notation: Notation, value: Any, own: Callable[[str], str] = str) -> str:
    """`own` marks the notation's own text, as against the value's."""
    if notation == "gemma" and isinstance(value, str):
        return own(GEMMA_QUOTE) + value + own(GEMMA_QUOTE)
    if notation == "gemma" and isinstance(value, dict):
        return f"{{{write_arguments(notation, value, own)}}}"
    if notation == "gemma" and isinstance(value, list):
        return f"[{','.join(write_value(notation, item, own) for item in value)}]"
    if notation in ("xml", "python") and (isinstance(value, bool | None) or (notation, type(value)) == ("xml", str)):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


# What stands before and after a value, and between arguments.
MEMBERS = {
    "xml": ("<parameter=KEY>\n", "\n</parameter>\n", ""),
    "python": ("KEY=", "", ", "),
    "gemma": ("KEY:", "", ","),
}


def write_arguments(notation: Notation, arguments: Arguments, own: Callable[[str], str] = str) -> str:
    if notation == "json":
        return write_value(notation, arguments)
    before, after, between = MEMBERS[notation]
    members = (before.replace("KEY", key) + write_value(notation, each, own) + after for key, each in arguments.items())
    return between.join(members)
