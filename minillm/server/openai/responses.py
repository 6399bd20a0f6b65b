"""OpenAI's Responses API, without stored state: each call brings its whole conversation."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from minillm.server.bodies import MAX_TOOLS, Body, Format, Function, Message, Sampling, Text, past_call
from minillm.server.errors import ApiError
from minillm.server.fields import Part
from minillm.server.openai.bodies import Arguments, Effort, Role, reasoning_of
from minillm.server.protocol import Block, Blocks, Json, new_id
from minillm.server.service import Service
from minillm.text.chat.tools import ToolChoice

_TEXT_KINDS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class MessageItem(Message):
    HARMLESS = Message.HARMLESS | {"phase"}

    type: Literal["message"]
    role: Role
    content: Text = ""


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class CallItem(Part):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    arguments: Arguments = Field({})


class ResultItem(Part):
    TEXT = ("output",)

    type: Literal["function_call_output"]
    call_id: str = ""
    output: Text = ""


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type"), BeforeValidator(_typed)
]


class Tool(Function):
    type: Literal["function"]


class TextOptions(Part):
    format: Format = Format()


class Reasoning(Part):
    HARMLESS = Part.HARMLESS | {"summary", "context"}  # all the reasoning is returned, and none is stored

    effort: Effort = None


def _no_logprobs(included: str) -> str:
    if included.endswith("logprobs"):
        raise ValueError("this route gives no log-probabilities; use /v1/chat/completions")
    return included


class ResponsesBody(Body, Sampling):
    INSTEAD = {  # noqa: RUF012
        **dict.fromkeys(("response_format", "format", "output_config", "schema"), "text.format"),
        **dict.fromkeys(("system", "system_prompt"), "instructions"),
        **dict.fromkeys(("messages", "previous_response_id", "conversation"), "input, with the whole conversation"),
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[
        list[Item], BeforeValidator(lambda text: [{"role": "user", "content": text}] if isinstance(text, str) else text)
    ]
    instructions: str | None = None
    include: list[Annotated[str, AfterValidator(_no_logprobs)]] = Field([])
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
            last, role = messages[-1] if messages else {}, item.role if item.type == "message" else "assistant"
            joins = item.type == "function_call" or not (last.get("content") or last.get("tool_calls"))
            if not (joins and role == last.get("role") == "assistant"):
                messages.append(last := {"role": role, "content": ""})
            if item.type == "function_call":
                last.setdefault("tool_calls", []).append(past_call(item.call_id, item.name, item.arguments))
            elif item.type == "reasoning":
                thoughts = (last.get("reasoning_content"), item.content or item.summary)
                last["reasoning_content"] = "\n".join(filter(None, thoughts))
            else:
                last["content"] = item.content
        return messages


class Response(Blocks):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        options, choice = body.options(body.text.format.wanted()), body.tool_choice
        only = choice.name if isinstance(choice, Tool) else None
        turn = service.turn(
            body.messages(),
            options,
            body.tools if choice != "none" else (),
            ToolChoice((), choice not in ("auto", "none"), only, body.parallel_tool_calls),
            variables=body.chat_template_kwargs,
            **reasoning_of(body.reasoning.effort),
        )
        super().__init__(service.readers(turn)[0], body.stream)
        echoed = body.model_dump(include={"instructions", "tools", "parallel_tool_calls"})
        echoed["max_output_tokens"] = body.max_tokens
        self._head: Json = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._head["model"] = service.name
        self._head |= echoed | {"tool_choice": {"type": "function", "name": only} if only else choice, "store": False}
        self._head |= {"temperature": turn.settings.temperature, "top_p": turn.settings.top_p, "metadata": {}}
        self._head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._numbers = count()

    def body(self) -> Json:
        request, cut = self.request, self.request.finish_reason == "length"
        reasoning = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning_tokens = min(len(request.tokens), len(request.tokenizer.encode(reasoning)))
        usage = {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens},
            "output_tokens": len(request.tokens),
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": len(request.history),
        }
        unfinished = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = unfinished if cut else {"status": "completed"}
        return self._head | {"output": [*map(_item, self.blocks)], "usage": usage, **ending}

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
    annotations: Json = {"annotations": []} if block.kind == "content" else {}
    return {"type": _TEXT_KINDS[block.kind], "text": block.text, **annotations}


def _item(block: Block) -> Json:
    item: Json
    if block.kind == "call":
        item = {"type": "function_call", "call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
    elif block.kind == "reasoning":
        item = {"type": "reasoning", "summary": [], "content": [_part(block)]}
    else:
        item = {"type": "message", "role": "assistant", "content": [_part(block)]}
    return item | {"id": _item_id(block), "status": "completed"}


def _item_id(block: Block) -> str:
    return {"content": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _event(block: Block, kind: str, **fields: Any) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index} | ({} if block.name else {"content_index": 0})
    logprobs: Json = {"logprobs": []} if kind.startswith("output_text") else {}
    return {"type": f"response.{kind}", **place, **fields, **logprobs}
