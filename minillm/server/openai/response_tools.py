"""The tools of the Responses API, as the plain functions that a chat template takes."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag
from pydantic_core import from_json

from minillm.errors import InputError
from minillm.server.bodies import MAX_TOOLS, Function, ToolName
from minillm.server.fields import Hosted, Part

_INPUT = "input"  # the one argument of the function that stands for a custom tool


class FunctionTool(Function):
    type: Literal["function"]


class CustomFormat(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class CustomTool(Part):
    """It takes free text."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()

    def function(self) -> Function:
        text, form = {"type": "string"}, self.format
        if form.definition:
            text["description"] = f"Text that follows this {form.syntax} grammar:\n{form.definition}"
        parameters = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
        return Function(name=self.name, description=self.description, parameters=parameters)


class Namespace(Part):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


def _kind(tool: Any) -> Any:
    """A tool with a name and an unknown type is a mistake, since no hosted one has a name."""
    if not isinstance(tool, dict):
        return getattr(tool, "type", None)
    kind = tool.get("type")
    return kind if kind in ("function", "custom", "namespace") or "name" in tool else "hosted"


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[Hosted, Tag("hosted")],
    Discriminator(_kind),
]


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    """A namespace's tool keeps its short name, which small models write more surely, unless another has it too."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        members: list[tuple[FunctionTool | CustomTool, Namespace | None]] = []
        for tool in tools:
            if isinstance(tool, Namespace):
                members += [(member, tool) for member in tool.tools]
            elif not isinstance(tool, Hosted):
                members.append((tool, None))
        if len(members) > MAX_TOOLS:
            raise InputError(f"tools: there are {len(members):,} with the namespaces', and the limit is {MAX_TOOLS}")
        uses = Counter(member.name for member, _ in members)
        self.functions: list[Function] = []
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        for member, group in members:
            name = f"{group.name}.{member.name}" if group and uses[member.name] > 1 else member.name
            function = (member.function() if member.type == "custom" else member).model_copy(update={"name": name})
            if group and group.description and member is group.tools[0]:  # once, as it may be long
                function.description = f"{function.description or ''}\n\n{group.name}: {group.description}".lstrip()
            self.functions.append(function)
            self.callees[name] = Callee(member.name, group.name if group else None, member.type == "custom")

    def offered_name(self, name: str, namespace: str | None) -> str:
        return next((offered for offered, callee in self.callees.items() if callee[:2] == (name, namespace)), name)


def custom_arguments(text: str) -> dict[str, Any]:
    return {_INPUT: text}


def custom_input(arguments: str, whole: bool) -> str:
    """The text in a call's arguments, which may be unfinished, under whatever name the model gave it."""
    with suppress(ValueError):
        values = from_json(arguments, allow_partial="trailing-strings")
        if texts := [value for value in values.values() if isinstance(value, str)]:
            return texts[0]
        if whole and values:  # the model wrote JSON where a string of it belongs
            return json.dumps(values.get(_INPUT, values), ensure_ascii=False)
    return ""
