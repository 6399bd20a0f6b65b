"""A conversation to what a request needs: its prompt, its settings, and a reader for its answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from minillm.errors import ContextError, InputError
from minillm.images.messages import take_pictures, texts_of
from minillm.images.picture import Picture
from minillm.runtime.prompt import Chunk
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.chat.dialects import CALL_STYLES, NO_REASONING, call_style, reasoning_style
from minillm.text.chat.replies import Reply
from minillm.text.chat.structure import Structure
from minillm.text.chat.template import ChatTemplate, Objects
from minillm.text.chat.tools import Toolbox, ToolChoice


class Turn(NamedTuple):
    prompt: list[int]
    settings: Settings
    reply: Callable[[], Reply]  # makes a reader for one answer
    chunks: tuple[Chunk, ...] = ()  # the images in the prompt, which a request needs with it


def _texts(messages: Any) -> list[str]:
    """Those that every template keeps. It may cut an assistant's reasoning, and it refuses what is not a message."""
    others = (each for each in messages if isinstance(each, Mapping)) if isinstance(messages, Sequence) else ()
    return [text for each in others if each.get("role") != "assistant" for text in texts_of(each.get("content"))]


def _prompt(
    runtime: Runtime, template: ChatTemplate, messages: Objects, pictures: list[Picture], **choices: Any
) -> tuple[list[int], tuple[Chunk, ...]]:
    if not pictures:
        return template.encode(messages, **choices), ()
    vision, markers, tokens = runtime.vision(pictures[0].name), [], 0
    for layout in map(vision.layout, pictures):
        markers.append(layout.markers)
        if (tokens := tokens + layout.tokens) > runtime.context:  # and the rest need not be decoded
            raise ContextError(
                f"the images have more tokens than fit in a context of {runtime.context}; send fewer{runtime.more_room}"
            )
    return vision.prompt(template.encode_around(messages, vision.placeholder, markers, **choices), pictures)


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

    With no `choice`, tools only reach the template, and calls are read if their style is known. A message's images
    are Pictures.
    """
    template = runtime.tool_template if tools else runtime.template
    messages, pictures = take_pictures(messages)
    runtime.check_length(*_texts(messages))
    style, thinking = call_style(template.source), reasoning_style(template.source)
    if choice and choice.required and not tools:
        raise InputError("tool_choice asks for a call, but there are no tools")
    if choice and tools and not style:
        raise InputError(f"tool calls need a chat template in one of these styles: {', '.join(CALL_STYLES)}")
    if not choice:
        template.require(tools=tools)
    toolbox = Toolbox(style, tools, choice or ToolChoice()) if tools and style else None
    held = toolbox if choice and toolbox and (toolbox.constrains or settings.json_schema is not None) else None
    if held and settings.grammar is not None:
        raise InputError("required or strict tool calls cannot be combined with a grammar")
    wanted = (variables or {}).get("enable_thinking") if reasoning is None else reasoning
    template.require(reasoning=wanted)
    settings.allow_reasoning(wanted)
    wanted = default_reasoning if wanted is None else wanted
    if constrained := bool(held) or settings.constrained:
        wanted = bool(wanted and thinking.opening) and settings.grammar is None
    prompt, chunks = _prompt(runtime, template, messages, pictures, tools=tools, reasoning=wanted, variables=variables)
    prompt_end = runtime.tokenizer.decode(prompt[-20:], special=True)
    if not constrained:
        return Turn(prompt, settings, partial(Reply, toolbox, template.source, prompt_end), chunks)

    last, opened = messages[-1], bool(thinking.opening) and prompt_end.rstrip().endswith(thinking.opening)
    continued = last["role"] == "assistant" and bool(last.get("content")) and not last.get("tool_calls")
    # A model that always reasons first cannot choose whether to call until it has.
    insists = (opened or thinking.headers) and bool(held and not held.required)
    thinks = (bool(wanted) or insists) and not continued
    if thinking.headers and not (thinks or held):  # the grammar then has the content alone
        prompt += [] if continued else runtime.tokenizer.encode(thinking.content_opening, special=True)
        thinking = NO_REASONING
    # Unless it thinks, the text is never reasoning, even where the template insists on opening it.
    structured = settings.json_schema is not None or bool(held and held.required)
    reply = partial(Reply, held if structured else toolbox, template.source, prompt_end * thinks, structured)
    if settings.grammar is None:
        settings = replace(settings, structure=Structure(settings.json_schema, held, reply, thinking, thinks, opened))
    return Turn(prompt, settings, reply, chunks)
