"""Tool calls as models write them: Hermes (Qwen2.5, Qwen3, SmolLM3), Qwen3.5's XML, and Llama 3's bare JSON."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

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


OPEN, CLOSE = "<tool_call>", "</tool_call>"

_BETWEEN_CALLS = re.compile(rf"(?:\s|;|{OPEN}|{CLOSE})*")
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolChoice(NamedTuple):
    strict: Collection[str] = ()  # the tools whose arguments must fit their schemas
    required: bool = False
    only: str | None = None  # the one tool that may be called
    several: bool = True


class Toolbox:
    """The tools of one request, as chat templates take them."""

    def __init__(self, template: str, tools: Sequence[Mapping[str, Any]], choice: ToolChoice) -> None:
        self.tools, (strict, required, only, several) = tools, choice
        #: Whether calls stand between tags. Otherwise an answer that opens with a brace may be one.
        self.tagged = OPEN in template
        if not self.tagged and not ("<|start_header_id|>" in template and "tool_calls" in template):
            raise InputError("tool calls need a Qwen, Hermes or Llama 3 chat template, and this model has another")
        self._schemas = {
            function["name"]: {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
            for function in (tool["function"] for tool in tools)
            if only in (None, function["name"])
        }
        if not self._schemas:
            raise InputError(f"tool_choice names {only!r}, which is not among the tools")
        self._several = several and self.tagged and not only  # Llama 3's template takes back only one
        self._required, self._strict = required, not self._schemas.keys().isdisjoint(strict)

    def grammar(self) -> str | None:
        """Lark that holds calls to their schemas, where a call is required or a tool is strict."""
        if not (self._required or self._strict):
            return None
        key = "arguments" if self.tagged else "parameters"
        heads = [json.dumps(f'{{"name": "{name}", "{key}": ') for name in self._schemas]
        rules = [
            "call: " + " | ".join(f'{head} arguments{index} "}}"' for index, head in enumerate(heads)),
            *(f"arguments{index}: {json_rule(schema)}" for index, schema in enumerate(self._schemas.values())),
            r"TEXT: /(.|\n)*/",
        ]
        if not self.tagged:
            start = "call" if self._required else r"call | /[^{\s](.|\n)*/"
        else:
            rules += [rf'rest: "\n" call "\n{CLOSE}"', f'lead[lazy]: TEXT "{OPEN}"']
            more = rf' ("\n{OPEN}" rest)*' if self._several else ""
            start = f'"{OPEN}" rest{more}' if self._required else f"TEXT | lead rest{more}"
        return "\n".join([f"start: {start}", *rules])

    def parse(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls that a text begins with, and the text from where they end."""
        calls, done = [], 0
        while found := self._next_call(text, _skip(text, done)):
            call, done = found
            calls.append(call)
        return calls if self._several else calls[:1], text[_skip(text, done) :] if calls else text

    def _next_call(self, text: str, start: int) -> tuple[ToolCall, int] | None:
        try:
            if xml := _XML_CALL.match(text, start):
                name, end = xml[1], xml.end()
                kinds = self._schemas[name].get("properties", {})
                arguments = {key: _value(raw, kinds.get(key)) for key, raw in _XML_ARGUMENT.findall(xml[2])}
            else:
                call, end = json.JSONDecoder(strict=False).raw_decode(text, start)
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if name in self._schemas and isinstance(arguments, dict):
                return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)), end
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass  # a model can write anything, and what is not a call is content
        return None


def _skip(text: str, start: int) -> int:
    return match.end() if (match := _BETWEEN_CALLS.match(text, start)) else start


def _value(raw: str, schema: Any) -> Any:
    """XML arguments are bare text, so only the schema tells the string "7" from the number."""
    options = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
    if any("string" in option.get("type", "") for option in options):
        return raw
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(raw, raw))
    except ValueError:
        return raw
