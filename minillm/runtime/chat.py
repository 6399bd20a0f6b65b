"""A conversation to what a request needs: its prompt, its settings, and a reader for its answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minillm.errors import InputError
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.chat.dialects import CALL_STYLES, call_style, reasoning_style
from minillm.text.chat.replies import Reply
from minillm.text.chat.template import Objects
from minillm.text.chat.tools import Toolbox, ToolChoice


class Turn(NamedTuple):
    prompt: list[int]
    settings: Settings
    reply: Callable[[], Reply]  # makes a reader for one answer


def _texts(messages: Any) -> list[str]:
    """Those that every template keeps. It may cut an assistant's reasoning, and it refuses what is not a message."""
    others = (each for each in messages if isinstance(each, Mapping)) if isinstance(messages, Sequence) else ()
    return [text for each in others if each.get("role") != "assistant" and isinstance(text := each.get("content"), str)]


def prepare_chat(
    runtime: Runtime,
    messages: Objects,
    settings: Settings,
    *,
    tools: Objects | None = None,
    choice: ToolChoice | None = None,
    reasoning: bool | None = None,
    default_reasoning: bool | None = None,
    variables: Mapping[str, Any] | None = None,
) -> Turn:
    """`reasoning` is refused if it cannot be had. `default_reasoning` applies without it, and only where it can.

    With no `choice`, tools only reach the template, and calls are read if their style is known.
    """
    template = runtime.tool_template if tools else runtime.template
    runtime.check_length(*_texts(messages))
    style, thinking = call_style(template.source), reasoning_style(template.source)
    if choice and choice.required and not tools:
        raise InputError("tool_choice asks for a call, but there are no tools")
    if choice and tools and not style:
        raise InputError(f"tool calls need a chat template in one of these styles: {', '.join(CALL_STYLES)}")
    if not choice:
        template.require(tools=tools)
    toolbox = Toolbox(style, tools, choice or ToolChoice()) if tools and style else None
    content_opening = thinking.content_opening * thinking.headers
    if choice and toolbox and (toolbox.constrains or settings.json_schema is not None):
        if settings.grammar is not None:
            raise InputError("required or strict tool calls cannot be combined with a grammar")
        settings = replace(settings, grammar=toolbox.grammar(settings.json_schema, content_opening), json_schema=None)
        content_opening = ""
    wanted = (variables or {}).get("enable_thinking") if reasoning is None else reasoning
    template.require(reasoning=wanted)
    wanted = settings.allow_reasoning(wanted)
    wanted = default_reasoning if wanted is None else wanted
    prompt = template.encode(messages, tools=tools, reasoning=wanted, variables=variables)
    prompt_end = runtime.tokenizer.decode(prompt[-20:], special=True)
    if settings.constrained:  # such text is never reasoning, even where the template insists on opening it
        if content_opening and messages[-1]["role"] != "assistant":
            prompt += runtime.tokenizer.encode(content_opening, special=True)
        prompt_end = ""
    return Turn(prompt, settings, partial(Reply, toolbox, template.source, prompt_end))
