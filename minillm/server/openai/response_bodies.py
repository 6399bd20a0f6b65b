"""What a client may send to the Responses API, and the conversation that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from minillm.server.bodies import Body, Format, Message, Sampling, past_call
from minillm.server.content import Content, Text
from minillm.server.errors import ApiError
from minillm.server.fields import Part
from minillm.server.openai.bodies import Arguments, Effort, Role
from minillm.server.openai.response_tools import Tool, Toolset, custom_arguments
from minillm.server.protocol import Json
from minillm.server.recent import Recent


class Stored(NamedTuple):
    """A response that a later one may follow."""

    messages: list[Json]  # that it answered, without the instructions
    output: list[Json]


class MessageItem(Message):
    HARMLESS = Message.HARMLESS | {"phase"}

    type: Literal["message"]
    role: Role
    content: Content = ""


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class CallItem(Part):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: Arguments = Field({})
    input: str = ""

    def for_template(self, tools: Toolset) -> Json:
        arguments = self.arguments if self.type == "function_call" else custom_arguments(self.input)
        return past_call(self.call_id, tools.offered_name(self.name, self.namespace), arguments)


class ResultItem(Part):
    TEXT = ("output",)
    HARMLESS = Part.HARMLESS | {"namespace"}

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""


class Reference(Part):
    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}


_Whole = MessageItem | ReasoningItem | CallItem | ResultItem
Item = Annotated[_Whole | Reference, Field(discriminator="type"), BeforeValidator(_typed)]
_ITEM: TypeAdapter[_Whole] = TypeAdapter(Annotated[_Whole, Field(discriminator="type")])


class NamedTool(Part):
    HARMLESS = Part.HARMLESS | {"description", "parameters", "strict"}

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class TextOptions(Part):
    format: Format = Format()


class Reasoning(Part):
    HARMLESS = Part.HARMLESS | {"summary", "context"}  # all the reasoning is returned

    effort: Effort = None


def _no_logprobs(included: str) -> str:
    if included.endswith("logprobs"):
        raise ValueError("this route gives no log-probabilities; use /v1/chat/completions")
    return included


class ResponsesBody(Body, Sampling):
    INSTEAD = {  # noqa: RUF012
        **dict.fromkeys(("response_format", "format", "output_config", "schema"), "text.format"),
        **dict.fromkeys(("system", "system_prompt"), "instructions"),
        "messages": "input",
        "conversation": "previous_response_id",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[
        list[Item], BeforeValidator(lambda text: [{"role": "user", "content": text}] if isinstance(text, str) else text)
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[Annotated[str, AfterValidator(_no_logprobs)]] = Field([])
    stream: bool = False
    tools: list[Tool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Any] = Field({})

    def messages(self, tools: Toolset, recent: Recent | None) -> list[Json]:
        """An assistant's reasoning, text and calls are items of their own, and one message to a template."""
        previous = self.previous_response_id or ""
        earlier = (recent and recent.get(previous)) if previous else Stored([], [])
        if not earlier:
            raise _forgotten("previous_response_id", previous, "previous_response_not_found")
        messages = list(earlier.messages)
        for item in (*map(_ITEM.validate_python, earlier.output), *self._items(recent)):
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
                continue
            last, role = messages[-1] if messages else {}, item.role if item.type == "message" else "assistant"
            joins = isinstance(item, CallItem) or not (last.get("content") or last.get("tool_calls"))
            if not (joins and role == last.get("role") == "assistant"):
                messages.append(last := {"role": role, "content": ""})
            # The stored ones are shared, so none is changed in place.
            if isinstance(item, CallItem):
                messages[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), item.for_template(tools)]}
            elif item.type == "reasoning":
                thoughts = (last.get("reasoning_content"), item.content or item.summary)
                messages[-1] = last | {"reasoning_content": "\n".join(filter(None, thoughts))}
            else:
                messages[-1] = last | {"content": item.content}
        return messages

    def _items(self, recent: Recent | None) -> Iterator[_Whole]:
        refers = recent and any(isinstance(item, Reference) for item in self.input)
        outputs = (
            {item["id"]: item for stored in recent.values() for item in stored.output} if recent and refers else {}
        )
        for at, item in enumerate(self.input):
            if isinstance(item, Reference) and item.id not in outputs:
                raise _forgotten(f"input.{at}", item.id)
            yield _ITEM.validate_python(outputs[item.id]) if isinstance(item, Reference) else item


def _forgotten(field: str, identity: str, code: str | None = None) -> ApiError:
    reason = "only recent responses are kept, until the server stops; send the whole conversation as input"
    return ApiError(400, f"{field}: {identity[:80]!r} is not found, since {reason}", field, code=code)
