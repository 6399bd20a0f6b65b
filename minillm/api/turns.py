"""The arguments of `chat`, in each form that Python takes them, to the runtime's turns."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from minillm.api.generation import Prepared
from minillm.errors import InputError
from minillm.images.messages import read_images
from minillm.runtime.chat import prepare_chat
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.chat.schema_prompt import with_schema
from minillm.text.chat.template import Objects
from minillm.text.chat.tools import ToolChoice

if TYPE_CHECKING:
    from minillm.api.functions import FunctionTool


class Chat:
    """All that a call of `chat` says beside its messages. pydantic is imported only for types and functions."""

    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        tools: Any,
        tool_choice: Any,
        response_format: Any,
        reasoning: bool | None,
        variables: Mapping[str, Any] | None,
    ) -> None:
        if not isinstance(variables, Mapping | None):
            raise InputError(f"chat_template_kwargs must be a dictionary, not {type(variables).__name__}")
        self._runtime, self._settings, self._reasoning, self._variables = runtime, settings, reasoning, variables
        self._tools, self._choice = _chosen([_described(each) for each in listed_tools(tools)], tool_choice)
        self._type = None
        if response_format is not None:
            from minillm.api.typed import AnswerType

            if settings.constrained:
                raise InputError("response_format takes the place of json_schema and grammar; give only one of them")
            self._type = AnswerType[Any](response_format)
            self._settings = settings.with_defaults({"json_schema": self._type.schema})

    def prepare(self, messages: Objects) -> Prepared:
        messages = read_images(messages)
        if self._type and isinstance(messages, list):
            messages = with_schema(messages, self._type.schema)
        turn = prepare_chat(
            self._runtime,
            messages,
            self._settings,
            tools=self._tools or None,
            choice=self._choice,
            reasoning=self._reasoning,
            variables=self._variables,
        )
        parse = self._type.parse if self._type else Prepared.parser(self._settings)
        return Prepared(turn.prompt, turn.settings, turn.reply, parse, turn.chunks)


def listed_tools(tools: Any) -> list[Any]:
    if tools is not None and (isinstance(tools, str) or not isinstance(tools, Sequence)):
        raise InputError(f"tools must be a list of functions or of their descriptions, not {type(tools).__name__}")
    return list(tools or ())


def function_tools(functions: Any) -> "dict[str, FunctionTool]":
    from minillm.api.functions import FunctionTool

    if others := [each for each in listed_tools(functions) if not callable(each)]:
        raise InputError(f"act calls its tools, so each must be a function, not {others[0]!r:.100}")
    tools = [*map(FunctionTool, listed_tools(functions))]
    if repeated := [name for name, count in Counter(each.name for each in tools).items() if count > 1]:
        raise InputError(f"several tools are named {repeated[0]}, so a call could mean either")
    return {each.name: each for each in tools}


def _described(tool: Mapping[str, Any] | Callable[..., Any]) -> Any:
    if isinstance(tool, Mapping):
        return tool
    if not callable(tool):
        raise InputError(f"a tool must be a function, or a dictionary that describes one, not {tool!r:.100}")
    from minillm.api.functions import FunctionTool

    return FunctionTool(tool).tool


def _name(tool: Any) -> str | None:
    """Chat Completions nests a function's fields, and Responses does not."""
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return _name(_described(tool)) if callable(tool) else None


def _chosen(tools: list[Any], choice: Any) -> tuple[list[Any], ToolChoice | None]:
    """The tools that the model is offered, and what it must do with them."""
    match choice:
        case None:
            return tools, None
        case "none":
            return [], None
        case "auto" | "required":
            return tools, ToolChoice(required=choice == "required")
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}} | {
            "type": "allowed_tools",
            "mode": "auto" | "required" as mode,
            "tools": [*allowed],
        }:
            names = [*map(_name, allowed)]
            if unknown := [name for name in names if name not in map(_name, tools)]:
                raise InputError(f"tool_choice names {unknown[0]!r}, which is not among the tools")
            return _chosen([tool for tool in tools if _name(tool) in names], mode)
    if name := choice if isinstance(choice, str) else _name(choice):
        return tools, ToolChoice(required=True, only=name)
    raise InputError(
        'tool_choice must be "auto", "none", "required", a tool\'s name, or {"type": "function", "function": '
        f'{{"name": ...}}}}, not {choice!r:.100}'
    )
