"""OpenAI's Responses API, without stored state: each call brings its whole conversation."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from minillm.server.bodies import MAX_TOOLS, Body, Function, Open, Part, Sampling, Text, past_call
from minillm.server.errors import ApiError
from minillm.server.openai.bodies import Arguments, Effort, ResponseFormat, Role, reasoning_of
from minillm.server.protocol import Block, Blocks, Json, new_id
from minillm.server.service import Service
from minillm.text.tools import ToolChoice

_TEXT_KINDS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class Item(Part):
    """Any kind of input."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Role = "assistant"
    content: Text = ""
    summary: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: Arguments = Field({})
    output: Text = ""


class Tool(Function):
    type: Literal["function"]


class TextOptions(Open):
    format: ResponseFormat = ResponseFormat()


class Reasoning(Open):
    effort: Effort = None


class ResponsesBody(Body, Sampling):
    NEUTRAL = {  # noqa: RUF012
        **Sampling.NEUTRAL,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        "background": (False,),
        "top_logprobs": (0,),
    }

    input: Annotated[
        list[Item], BeforeValidator(lambda text: [{"role": "user", "content": text}] if isinstance(text, str) else text)
    ]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = Field({})

    def messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls are items of their own, and one message to a template."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        for item in self.input:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
                continue
            last = messages[-1] if messages else {}
            joins = item.type == "function_call" or not (last.get("content") or last.get("tool_calls"))
            if not (joins and item.role == last.get("role") == "assistant"):
                messages.append(last := {"role": item.role, "content": ""})
            if item.type == "function_call":
                last.setdefault("tool_calls", []).append(past_call(item.call_id, item.name, item.arguments))
            else:
                last["reasoning_content" if item.type == "reasoning" else "content"] = item.content or item.summary
        return messages


class Response(Blocks):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        options, choice = body.options() | {"max_tokens": body.max_output_tokens}, body.tool_choice
        if body.text.format.type != "text":
            options["json_schema"] = body.text.format.value
        only = choice.name if isinstance(choice, Tool) else None
        turn = service.turn(
            body.messages(),
            options,
            body.tools if choice != "none" else (),
            ToolChoice((), choice not in ("auto", "none"), only, body.parallel_tool_calls),
            **reasoning_of(body.reasoning.effort, body.chat_template_kwargs),
        )
        super().__init__(service.readers(turn)[0], body.stream)
        echoed = body.model_dump(include={"instructions", "max_output_tokens", "tools", "parallel_tool_calls"})
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": service.name,
        }
        self._head |= echoed | {"tool_choice": {"type": "function", "name": only} if only else choice, "store": False}
        self._head |= {"temperature": turn.settings.temperature, "top_p": turn.settings.top_p, "metadata": {}}
        self._head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._numbers = count()

    def body(self) -> Json:
        request, cut = self.request, self.request.finish_reason == "length"
        reasoning = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        usage = {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens},
            "output_tokens": len(request.tokens),
            "output_tokens_details": {
                "reasoning_tokens": min(len(request.tokens), len(request.tokenizer.encode(reasoning)))
            },
            "total_tokens": len(request.history),
        }
        ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return (
            self._head
            | {"output": [*map(_item, self.blocks)], "usage": usage}
            | (ending if cut else {"status": "completed"})
        )

    def send(self, bodies: Iterable[Json]) -> str:
        return super().send(body | {"sequence_number": next(self._numbers)} for body in bodies)

    def began(self) -> Iterator[Json]:
        return ({"type": f"response.{stage}", "response": self._head} for stage in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        item: Json = _item(block) | {"status": "in_progress"} | ({} if block.name else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.name:
            yield _event(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        yield _event(block, f"{_TEXT_KINDS[block.kind]}.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        whole = {"name": block.name, "arguments": block.text} if block.name else {"text": block.text}
        yield _event(block, f"{_TEXT_KINDS[block.kind]}.done", **whole)
        if not block.name:
            yield _event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": _item(block)}

    def ended(self, error: ApiError | None) -> Iterator[Json]:
        body = self.body()
        if error:
            body |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield {"type": f"response.{body['status']}", "response": body}


def _part(block: Block) -> Json:
    return {"type": _TEXT_KINDS[block.kind], "text": block.text} | (
        {"annotations": []} if block.kind == "content" else {}
    )


def _item(block: Block) -> Json:
    if block.kind == "call":
        item: Json = {
            "type": "function_call",
            "call_id": f"call_{block.id}",
            "name": block.name,
            "arguments": block.text,
        }
    elif block.kind == "reasoning":
        item = {"type": "reasoning", "summary": [], "content": [_part(block)]}
    else:
        item = {"type": "message", "role": "assistant", "content": [_part(block)]}
    return item | {"id": _item_id(block), "status": "completed"}


def _item_id(block: Block) -> str:
    return {"content": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _event(block: Block, kind: str, **fields: Any) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index} | ({} if block.name else {"content_index": 0})
    return {"type": f"response.{kind}", **place, **fields} | (
        {"logprobs": []} if kind.startswith("output_text") else {}
    )
