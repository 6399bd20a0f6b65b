"""OpenAI's Responses API."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from minillm.runtime.chat import Turn
from minillm.server.errors import ApiError
from minillm.server.fields import Hosted
from minillm.server.openai.bodies import reasoning_of
from minillm.server.openai.response_bodies import NamedTool, ResponsesBody, Stored
from minillm.server.openai.response_tools import Toolset, custom_input
from minillm.server.protocol import Block, Blocks, Json, new_id
from minillm.server.service import Service
from minillm.server.truncation import fit
from minillm.text.chat.tools import ToolChoice

_TEXT_KINDS = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "tool_choice", "parallel_tool_calls", "previous_response_id", "truncation"}


class Response(Blocks):
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        self._tools = tools = Toolset(body.tools)
        options, choice = body.options(body.text.format.wanted()), body.tool_choice
        only = tools.offered_name(choice.name, choice.namespace) if isinstance(choice, NamedTool) else None

        def prepare(messages: list[Json]) -> Turn:
            return service.turn(
                [{"role": "system", "content": body.instructions}] * bool(body.instructions) + messages,
                options,
                tools.functions if choice != "none" else (),
                ToolChoice((), choice not in ("auto", "none"), only, body.parallel_tool_calls),
                variables=body.chat_template_kwargs,
                **reasoning_of(body.reasoning.effort),
            )

        messages = body.messages(tools, service.recent)
        turn, self._messages, self.cut = fit(messages, prepare, service.runtime.context, body.truncation == "auto")
        super().__init__(service.readers(turn)[0], body.stream)
        self._recent = service.recent if body.store else None
        self._head: Json = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._head |= {"model": service.name, "max_output_tokens": body.max_tokens, "store": bool(self._recent)}
        self._head |= body.model_dump(include=_ECHOED)
        self._head["tools"] = [
            tool.model_dump(exclude_unset=True) for tool in body.tools if not isinstance(tool, Hosted)
        ]
        self._head |= {"temperature": turn.settings.temperature, "top_p": turn.settings.top_p, "metadata": {}}
        self._head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None, "usage": None}
        self._numbers, self._input_sent = count(), 0

    def whole(self) -> Json:
        return self._stored(super().whole())

    def _stored(self, body: Json) -> Json:
        if self._recent:
            stored = Stored(self._messages, body["output"])
            self._recent.put(body["id"], stored, len(json.dumps(stored)))
        return body

    def body(self) -> Json:
        request, cut = self.request, self.request.finish_reason == "length"
        reasoning = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning_tokens = min(len(request.tokens), len(request.tokenizer.encode(reasoning)))
        usage = {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(request.tokens),
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": len(request.history),
        }
        unfinished = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        ending = unfinished if cut else {"status": "completed"}
        return self._head | {"output": [*map(self._item, self.blocks)], "usage": usage, **ending}

    def send(self, bodies: Iterable[Json]) -> str:
        return super().send(body | {"sequence_number": next(self._numbers)} for body in bodies)

    def began(self) -> Iterator[Json]:
        return ({"type": f"response.{stage}", "response": self._head} for stage in ("created", "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        self._input_sent = 0
        item: Json = self._item(block) | {"status": "in_progress"} | ({} if block.name else {"content": []})
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.name:
            yield _event(block, "content_part.added", part=_part(block))

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if self._is_custom(block):
            yield from self._new_input(block, whole=False)
        else:
            yield _event(block, f"{_TEXT_KINDS[block.kind]}.delta", delta=text)

    def _new_input(self, block: Block, whole: bool) -> Iterator[Json]:
        if text := custom_input(block.text, whole)[self._input_sent :]:
            self._input_sent += len(text)
            yield _event(block, "custom_tool_call_input.delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        if self._is_custom(block):
            yield from self._new_input(block, whole=True)
            yield _event(block, "custom_tool_call_input.done", input=item["input"])
        else:
            whole = {"name": item["name"], "arguments": block.text} if block.name else {"text": block.text}
            yield _event(block, f"{_TEXT_KINDS[block.kind]}.done", **whole)
        if not block.name:
            yield _event(block, "content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self, error: ApiError | None) -> Iterator[Json]:
        body = self.body()
        if error:
            body |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield {"type": f"response.{body['status']}", "response": body if error else self._stored(body)}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools.callees[block.name].is_custom

    def _item(self, block: Block) -> Json:
        item: Json
        if block.kind == "call":
            name, namespace, is_custom = self._tools.callees[block.name]
            item = {"type": "function_call", "arguments": block.text}
            if is_custom:
                item = {"type": "custom_tool_call", "input": custom_input(block.text, whole=True)}
            item |= {"call_id": f"call_{block.id}", "name": name} | ({"namespace": namespace} if namespace else {})
        elif block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": [_part(block)]}
        else:
            item = {"type": "message", "role": "assistant", "content": [_part(block)]}
        return item | {"id": _item_id(block), "status": "completed"}


def _part(block: Block) -> Json:
    annotations: Json = {"annotations": []} if block.kind == "content" else {}
    return {"type": _TEXT_KINDS[block.kind], "text": block.text, **annotations}


def _item_id(block: Block) -> str:
    return {"content": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _event(block: Block, kind: str, **fields: Any) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index} | ({} if block.name else {"content_index": 0})
    logprobs: Json = {"logprobs": []} if kind.startswith("output_text") else {}
    return {"type": f"response.{kind}", **place, **fields, **logprobs}
