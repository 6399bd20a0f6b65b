"""A conversation to what a request needs: its prompt, its settings, and a reader for its answer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.replies import Reply
from minillm.text.template import Objects
from minillm.text.tools import Toolbox, ToolChoice

_FREE = ToolChoice()


class Turn(NamedTuple):
    prompt: list[int]
    settings: Settings
    reply: Callable[[], Reply]  # makes a reader for one answer


def prepare_chat(
    runtime: Runtime,
    messages: Objects,
    settings: Settings,
    *,
    tools: Objects | None = None,
    choice: ToolChoice = _FREE,
    reasoning: bool | None = None,
    default_reasoning: bool | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Turn:
    """`reasoning` is a wish, refused if it cannot be met. `default_reasoning` stands in for it only where it can."""
    template = runtime.template
    if not tools and (choice.required or choice.only):
        raise InputError("tool_choice asks for a call, but there are no tools")
    toolbox = Toolbox(template.source, tools, choice) if tools else None
    if toolbox and (grammar := toolbox.grammar()):
        if settings.constrained:
            raise InputError("required or strict tool calls cannot be combined with response_format or a grammar")
        settings = replace(settings, grammar=grammar)
    reasoning = runtime.reasoning(
        (variables or {}).get("enable_thinking") if reasoning is None else reasoning, settings
    )
    prompt = template.encode(messages, tools=tools, reasoning=default_reasoning if reasoning is None else reasoning)
    # Constrained text is never reasoning, even where the template insists on opening it.
    prompt_end = "" if settings.constrained else runtime.tokenizer.decode(prompt[-20:], special=True)
    return Turn(prompt, settings, partial(Reply, toolbox, template.source, prompt_end))
