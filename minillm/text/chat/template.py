"""A conversation to a prompt, by the model's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import Template, TemplateSyntaxError
from jinja2.sandbox import SecurityError

from minillm.errors import InputError, MinillmError, ModelError
from minillm.text.chat import marks, parts
from minillm.text.chat.dialects import CallStyle, call_style, reasoning_style
from minillm.text.chat.sandbox import Sandbox
from minillm.text.chat.tools import write_calls
from minillm.text.tokenizer import Tokenizer, require_unicode
from minillm.text.tokenizer.vocabulary import IMAGE_MARKER

Objects = Sequence[Mapping[str, Any]]
Variables = Mapping[str, Any] | None
Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_TAG_NAME = re.compile(r"\w(.*\w)?")
# Converters give some markers of turns, calls and images the kind "user-defined", which is read from any text.
_TURN_MARKER = re.compile(rf"<\|.+>|<.+\|>|<start_of_turn>|{IMAGE_MARKER.pattern}")
_GAP = "\ud802"  # stands for a run of a picture's rows. Like a mark, it is in no message.

_TAG = re.compile(r"<[|｜/]?\w[^<>\s]{0,64}>|\[/?[A-Z_]{3,64}\]")


class ChatTemplate:
    """A Jinja chat template. It is compiled on first use, so a broken one does not stop plain completion.

    `system` is for a conversation that opens without a system message. `examples` are put before every conversation.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, system: str = "", examples: Objects = ()) -> None:
        self.source, self._system, self._examples = source, system, examples
        self._tokenizer, self._calls = tokenizer, call_style(source)

    def render(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        reasoning: bool | None = None,
        open_turn: bool = True,
        variables: Variables = None,
        placeholder: str = "",
    ) -> str:
        """The prompt as text. `reasoning` turns thinking on or off; None leaves it to the template."""
        conversation = _as_json(self._opened(messages), tools, variables)
        return marks.unmark(self._prompt(conversation, reasoning, open_turn, placeholder))

    def encode(
        self,
        messages: Objects,
        *,
        tools: Objects | None = None,
        reasoning: bool | None = None,
        open_turn: bool = True,
        variables: Variables = None,
    ) -> list[int]:
        """The prompt as ids. Only the template makes control tokens: the same text in a message stays text."""
        conversation = _as_json(self._opened(messages), tools, variables)
        return self._with_one_bos(self._ids(self._prompt(conversation, reasoning, open_turn), conversation.lower()))

    def encode_around(
        self,
        messages: Objects,
        placeholder: str,
        markers: Sequence[Sequence[str]],
        *,
        tools: Objects | None = None,
        reasoning: bool | None = None,
        variables: Variables = None,
    ) -> list[list[int]]:
        """The ids before each run of a picture's rows, and after the last.

        The template writes `placeholder` for each image part. That gives way to the picture's `markers`, which have a
        run between each and the next.
        """
        conversation = _as_json(self._opened(messages), tools, variables)
        if not (written := self._mark(placeholder)).startswith(marks.WHOLE):
            raise ModelError(f"the model has no token for {placeholder}, so the projector is another model's")
        first, *rest = self._prompt(conversation, reasoning, True, placeholder).split(written)
        if len(rest) != len(markers):
            raise InputError(f"the chat template writes {len(rest)} images, where the messages have {len(markers)}")
        pictures = (_GAP.join(map(self._mark, texts)) + after for texts, after in zip(markers, rest, strict=True))
        quoted = conversation.lower()
        opening, *others = (self._ids(text, quoted) for text in "".join([first, *pictures]).split(_GAP))
        return [self._with_one_bos(opening), *others]

    def _ids(self, marked: str, quoted: str) -> list[int]:
        """`quoted` is all that the conversation holds, in lower case."""
        found = marks.find_marks(marked)

        def allowed(token: int, start: int) -> bool:
            if token not in self._reserved or (start, marks.WHOLE) in found:
                return True
            # Where the template opens a tag and goes on with a name, a message may supply that only if it is a role.
            name = _TAG_NAME.search(self._text_of(token).lower())
            if name is None or (start + name.start(), marks.OPENED) not in found:
                return False
            return name[0] in ROLES or name[0] not in quoted

        return self._tokenizer._encode(marks.unmark(marked), allowed, self._reserved)  # noqa: SLF001

    def require(self, *, tools: Objects | None = None, reasoning: bool | None = None) -> None:
        """Refuse a choice that the template would certainly pass over in silence."""
        if reasoning is not None and not isinstance(reasoning, bool):
            raise InputError(f"reasoning must be True, False or None, not {reasoning!r}")
        if tools and "tools" not in self.source and not (self._calls and self._calls.listing):
            raise InputError("the chat template has no place for tools; describe them in a message instead")
        if reasoning and "think" not in self.source.lower():
            raise InputError("reasoning cannot be turned on: the chat template has no such mode")
        if reasoning is False and "<think>" in self.source and "enable_thinking" not in self.source:
            prompt = self.render([{"role": "user", "content": "Hi"}])
            if prompt.rstrip().endswith("<think>"):
                raise InputError("reasoning cannot be turned off: the chat template starts every answer with it")

    def _opened(self, messages: Objects) -> Objects:
        _check_messages(messages)
        if messages[0]["role"] in ("system", "developer"):
            return [messages[0], *self._examples, *list(messages)[1:]]
        return [*[{"role": "system", "content": self._system}] * bool(self._system), *self._examples, *messages]

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        """Some templates write BOS and some leave it to the tokenizer."""
        tokenizer, bos = self._tokenizer, self._tokenizer.bos_id
        if bos is None:
            return ids
        texts = (at for at, token in enumerate(ids) if token != bos and tokenizer.piece(token, True).strip())
        start = next(texts, len(ids))
        if not tokenizer.add_bos and bos not in ids[:start]:
            return ids
        return [bos, *(token for token in ids[:start] if token != bos), *ids[start:]]

    def _text_of(self, token: int | None) -> str:
        return "" if token is None else self._tokenizer.piece(token, special=True).decode(errors="replace")

    @cached_property
    def _reserved(self) -> frozenset[int]:
        """The tokens that no message may make."""
        vocabulary = self._tokenizer._vocabulary  # noqa: SLF001
        added = vocabulary.special_ids - vocabulary.control_ids
        markers = (token for token in added if _TURN_MARKER.fullmatch(self._text_of(token)))
        # A tag that the template writes and the vocabulary holds whole is a marker, even if the file calls it ordinary.
        written = [*_TAG.findall(self.source), *map(self._text_of, (vocabulary.bos_id, vocabulary.eos_id))]
        tags = filter(_TAG.fullmatch, [*written, *(f"<|{role}|>" for role in ROLES)])
        return vocabulary.control_ids.union(markers, vocabulary.ordinary(tags))

    def _mark(self, text: str) -> str:
        finder = self._tokenizer._specials(self._reserved)  # noqa: SLF001
        matches = finder.find(text, lambda token, _: token in self._reserved)
        return marks.mark(text, [match.start for match in matches])

    @cached_property
    def _template(self) -> Template:
        try:
            return Sandbox(unmark=marks.unmark).build(self.source, marks.Marker(self._mark))
        except TemplateSyntaxError as error:
            raise _unusable(f"line {error.lineno}: {error.message}") from None
        except Exception as error:  # Python's compiler has limits of its own, such as on nesting.
            raise _unusable(error) from None

    def _prompt(self, conversation: str, reasoning: bool | None, open_turn: bool, placeholder: str = "") -> str:
        """Where the template has no place for a part of the conversation, that goes where the model will see it."""
        messages, tools, variables = json.loads(conversation)
        ends_in_calls = bool(messages[-1].get("tool_calls"))
        if placeholder:  # few templates look for an image in a tool's result, and some look for none
            own = ["user"] * (placeholder in self._try([{"type": "image"}]))
            for message in messages:
                if parts.count_images(message["content"]) and message["role"] not in own:
                    message["content"] = parts.as_text(message["content"], self._mark(placeholder))
        if any(message["role"] == "system" for message in messages[1:]) and not self._shows_later_system:
            messages = _without_later_system(messages)
        if tools and self._calls and self._calls.listing and "tools" not in self.source:
            listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            listing = {"role": "system", "content": listed.join(map(self._mark, self._calls.listing.split("TOOLS")))}
            messages = _one_system_message([*messages, listing])
        if self._calls and (self._calls.as_content or "tool_calls" not in self.source):
            messages = [self._with_calls_as_text(message, self._calls) for message in messages]
        if any(message["role"] == "system" for message in messages) and not self._shows_first_system:
            messages = _without_system_message(messages)

        last = messages[-1]
        goes_on = open_turn and messages[1:] and last["role"] == "assistant" and not ends_in_calls
        started = messages.pop() if goes_on and isinstance(last["content"], str) else None
        if reasoning is not None:
            variables = {"thinking": reasoning, **variables, "enable_thinking": reasoning}
        variables |= {"messages": messages, "tools": tools or None, "add_generation_prompt": open_turn}
        prompt = self._run(variables, len(conversation))
        return self._continued(prompt, started) if started and started["content"] else prompt

    def _continued(self, prompt: str, started: Message) -> str:
        """An assistant's last message is the start of the answer, so any reasoning is over."""
        style = reasoning_style(self.source)
        if style.headers:
            prompt += self._mark(style.content_opening)
        elif style.opening and marks.unmark(prompt).rstrip().endswith(style.opening):
            prompt += f"{started.get('reasoning_content', '')}\n{self._mark(style.closing)}\n\n"
        return prompt + started["content"]

    def _with_calls_as_text(self, message: Message, style: CallStyle) -> Message:
        if not message.get("tool_calls"):
            return message
        try:
            content = message["content"] + write_calls(style, message["tool_calls"], self._mark)
            return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError('a past tool call needs a "function" with a "name" and "arguments"') from None

    @cached_property
    def _shows_first_system(self) -> bool:
        return self._shows("system", "user")

    @cached_property
    def _shows_later_system(self) -> bool:
        return self._shows("user", "assistant", "system", "user")

    def _shows(self, *roles: str) -> bool:
        """Whether the system message is written, and no earlier than it stands."""
        messages = [{"role": role, "content": f"the {role} speaks"} for role in roles]
        with suppress(InputError):
            prompt = self._run({"messages": messages, "add_generation_prompt": True}, 0)
            return "the system speaks" in prompt.rpartition("the assistant speaks")[2]
        return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates would leave out content that is plain text."""
        text = "the user speaks"
        return "image" in self.source and text not in self._try(text) and text in self._try(parts.as_parts(text))

    def _try(self, content: parts.Content) -> str:
        """The prompt for one message of the user's, or nothing if the template refuses it."""
        with suppress(InputError):
            variables = {"messages": [{"role": "user", "content": content}], "add_generation_prompt": True}
            return marks.unmark(self._run_as_given(variables, 0))
        return ""

    def _run(self, variables: dict[str, Any], size: int) -> str:
        if self._needs_parts:
            for message in variables["messages"]:
                message["content"] = parts.as_parts(message["content"])
        return self._run_as_given(variables, size)

    def _run_as_given(self, variables: dict[str, Any], size: int) -> str:
        template, tokenizer = self._template, self._tokenizer
        ends = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        variables = {"tools": None, "documents": None} | variables
        variables |= {name: self._mark(self._text_of(token)) for name, token in ends.items()}
        try:
            return Sandbox.run(template, variables, size)
        except MinillmError as error:
            raise InputError(marks.unmark(str(error))) from None
        except (SecurityError, RecursionError) as error:
            raise _unusable(error) from None
        except Exception as error:  # A template is a program: it can fail in any way that Python can.
            raise InputError(f"the chat template fails on these messages: {marks.unmark(str(error))[:300]}") from None


def _one_system_message(messages: list[Message]) -> list[Message]:
    texts = [message["content"] for message in messages if message["role"] == "system"]
    if not all(isinstance(text, str) for text in texts):
        return messages
    others = (message for message in messages if message["role"] != "system")
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _without_later_system(messages: list[Message]) -> list[Message]:
    """Each joins a message beside it. At the front, it would have the whole conversation computed again."""
    joined, takes_next = messages[:1], False
    for message in messages[1:]:
        last, is_system = joined[-1], message["role"] == "system"
        joins = last["role"] != "assistant" if is_system else takes_next and message["role"] == "user"
        if joins and (content := parts.joined(last["content"], message["content"])):
            joined[-1] = last | {"content": content}
        else:
            joined.append(message | {"role": "user"} if is_system else message)
        takes_next = is_system and joined[-1]["role"] == "user"  # templates want the roles to alternate
    return joined


def _without_system_message(messages: list[Message]) -> list[Message]:
    """It is joined to the first user message."""
    match _one_system_message(messages):
        case [{"role": "system", "content": str(system)}, {"role": "user", "content": own} as first, *rest] if (
            both := parts.joined(system, own)
        ):
            return [first | {"content": both if system else own}, *rest]
        case [{"role": "system"} as system, *rest]:
            return [system | {"role": "user"}, *rest]
    return messages


def _check_messages(messages: Objects) -> None:
    if isinstance(messages, str | Mapping) or not isinstance(messages, Sequence) or not messages:
        raise InputError('the messages must be a list such as [{"role": "user", "content": "Hi"}], and not empty')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f'message {number} has no role; it must look like {{"role": "user", "content": "Hi"}}')
        if message["role"] == "user" and message.get("content") is None:
            raise InputError(f'message {number} is the user\'s, but has no "content"')


def _as_json(messages: Objects, tools: Objects | None, variables: Variables) -> str:
    """Going through JSON checks the conversation, measures it, and keeps the caller's objects from the template."""
    if taken := _OWN_VARIABLES.intersection(variables or ()):
        raise InputError(f"{min(taken)} cannot be set as a variable of the chat template")
    try:
        conversation = json.dumps([list(map(_tidy, messages)), tools, dict(variables or {})], ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"messages and tools may hold only what JSON can: {error}") from None
    require_unicode(conversation)
    return conversation


def _tidy(message: Mapping[str, Any]) -> dict[str, Any]:
    """As in `transformers`: a null field is an absent one, and reasoning goes by any of three names."""
    fields = {key: value for key, value in message.items() if value is not None}
    fields.setdefault("content", "")  # A message that only calls a tool has none, and many templates need it.
    thoughts = [fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields]
    return {"thinking": thoughts[0], **fields, "reasoning_content": thoughts[0]} if thoughts else fields


def _unusable(reason: object) -> ModelError:
    return ModelError(
        f"the chat template cannot be used: {str(reason)[:300].rstrip('.')}; "
        "give another with --chat-template-file, or complete plain text with --raw"
    )
