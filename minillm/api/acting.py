"""The loop in which a model calls functions and reads their results."""

import warnings
from collections.abc import Callable
from itertools import count
from typing import Any

from minillm.api.functions import FunctionTool
from minillm.api.generation import Generation, call_id, in_event_loop
from minillm.errors import InputError
from minillm.runtime.runtime import Runtime
from minillm.text.chat.dialects import call_style

Message = dict[str, Any]
_UNREADABLE = "Error: that tool call is malformed, or names no tool. The tools are: {}."


def act(
    runtime: Runtime,
    messages: list[Message],
    tools: dict[str, FunctionTool],
    rounds: int,
    answer: Callable[[int], Generation],
) -> list[Message]:
    """`answer` is given the round's number, and answers `messages` as they then stand."""
    if not (isinstance(rounds, int) and rounds >= 1):
        raise InputError(f"max_rounds must be a whole number from 1, not {rounds!r}")
    if in_event_loop() and (waiting := [name for name, tool in tools.items() if tool.is_async]):
        raise InputError(f"act cannot await {waiting[0]} inside an event loop; use asyncio.to_thread(model.act, ...)")
    for number in range(rounds):
        message = (generation := answer(number)).message()
        taken = {call.get("id") for each in messages for call in each.get("tool_calls") or ()}
        ids = (each for each in map(call_id, count()) if each not in taken)
        messages.append(message)
        for call in message.get("tool_calls", ()):
            call["id"], name = next(ids), call["function"]["name"]
            result = tools[name].result(call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": result})
        if generation.finish_reason == "stop" and _holds_call(runtime, message["content"]):
            # Some templates refuse a tool's message that follows no call.
            messages.append({"role": "user", "content": _UNREADABLE.format(", ".join(tools))})
        elif "tool_calls" not in message:
            if generation.finish_reason == "length":
                warnings.warn("act's last answer was cut by max_tokens or by the context", stacklevel=3)
            return messages
    warnings.warn(f"act stopped after max_rounds={rounds}, while the model was still calling tools", stacklevel=3)
    return messages


def _holds_call(runtime: Runtime, content: str) -> bool:
    """One that cannot be read stays in the content."""
    style = call_style(runtime.tool_template.source)
    return bool(style and (style.trigger in content if style.trigger else content.lstrip().startswith('{"name":')))
