"""Sorts a model's text, as it comes, into reasoning, content and tool calls."""

from typing import Literal, NamedTuple

from minillm.errors import AnswerError
from minillm.text.chat.calls import ToolCall
from minillm.text.chat.dialects import reasoning_style
from minillm.text.chat.tools import Toolbox

_HEADER_STARTS, _HEADER_END = ("<|start|>", "<|channel|>", "to="), "<|message|>"
_GROWTH = 1 / 256  # of the calls' text, after which it is read again, so that the work stays linear


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class CallPiece(NamedTuple):
    """More of a call's arguments. Only the last piece closes them, and it comes once the call is certain."""

    number: int
    name: str
    text: str
    first: bool
    last: bool


class Reply:
    def __init__(self, toolbox: Toolbox | None, template: str, prompt_end: str, structured: bool = False) -> None:
        """The template tells which tags mark reasoning, and the prompt may have opened it already.

        After any reasoning, a `structured` answer is either calls or content from its first character.
        """
        self._style = style = reasoning_style(template)
        thinking = bool(style.opening) and prompt_end.rstrip().endswith(style.opening)
        self._toolbox, self._structured = toolbox, structured
        self._watched = None if style.headers or structured else toolbox  # for calls in the midst of text
        self._trigger = toolbox.style.trigger if toolbox and not style.headers else ""
        self._may_think = bool(style.opening) and not thinking
        self._part: Literal["start", "reasoning", "content", "calls"] = "reasoning" if thinking else "start"
        self._content_closing = style.content_closing * style.headers
        self._held = ""
        self._trim = thinking  # white space after a tag belongs to the tag
        self._cut = False
        self._calls: list[ToolCall] | None = None  # once the text has ended
        self._sent: list[ToolCall] = []  # as far as their pieces go
        self._characters_read = 0
        self.left_a_call = False  # in the content, since it is malformed

    def push(self, text: str, final: bool, cut: bool = False) -> Delta:
        """The part of a message that is now certain. Calls come at its end, without one that a limit has `cut`."""
        self._held, self._cut = self._held + text, cut and final
        reasoning, content = "", ""
        while True:
            before = self._part, self._held
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            if self._part == "start":
                self._open(final)
            elif self._part == "reasoning":
                reasoning += self._take_reasoning(final)
                self._close_at(self._style.closing)
            elif self._part == "content":
                content += self._take_content(final)
                self._close_at(self._content_closing)
            elif final and self._toolbox:  # only a whole call can be told from a broken one
                self._calls, rest = self._toolbox.parse(self._held, self._cut)
                self.left_a_call = self._toolbox.starts_call(rest)
                return Delta(reasoning, content + rest, self._calls)
            if before == (self._part, self._held):
                return Delta(reasoning, content, [])

    def call_pieces(self, checked_later: bool = False) -> list[CallPiece]:
        """What the calls have gained since this was last asked. A call that began here and is no call is an error.

        If they are `checked_later` against their schemas, none is certain before the end.
        """
        calls, sent, ended = self._calls, self._sent, self._calls is not None
        if calls is None:
            if self._part != "calls" or not self._toolbox or len(self._held) < self._characters_read * (1 + _GROWTH):
                return []
            calls, self._characters_read = self._toolbox.begun(self._held), len(self._held)
            if checked_later and len(calls) > 1 and not self._toolbox.is_enforced:
                calls = [calls[0]._replace(arguments=calls[0].arguments[:-1])]
        pairs = zip(calls, sent, strict=False)
        agree = all(call.name == old.name and call.arguments.startswith(old.arguments) for call, old in pairs)
        if ended and (not agree or (len(calls) < len(sent) and not self._cut)):
            name = sent[-1].name
            raise AnswerError(
                f"the model began a call of {name!r} that can be read in two ways, or not at all; try again"
            )
        if not agree or len(calls) < len(sent):  # less is known in the middle of an escape or a closer
            return []
        self._sent, pieces = calls, []
        for number, (name, arguments) in enumerate(calls):
            first = number >= len(sent)
            if text := arguments[0 if first else len(sent[number].arguments) :]:
                pieces.append(CallPiece(number, name, text, first, ended or number < len(calls) - 1))
        return pieces

    def _take_reasoning(self, final: bool) -> str:
        """Calls in it are only thoughts, unless the model stops after them."""
        closing, toolbox = self._style.closing, self._watched
        if not toolbox or not (found := toolbox.openings.search(self._held, partial=not final)):
            return self._take_until(closing, final)
        if found.start() or found.partial:
            return self._take_until(closing, final, found.start())
        written, _, after = self._held.partition(closing)
        if not after.strip() and not self._cut and toolbox.starts_call(written, partial=not final):
            if not final:
                return ""
            calls, rest = toolbox.parse(written)
            if calls and not rest:
                self._held, self._part = written, "calls"
                return ""
        return self._take_until(closing, final, found.end())

    def _take_content(self, final: bool) -> str:
        closing, toolbox, held = self._content_closing, self._watched, self._held
        if not toolbox or not (found := toolbox.openings.search(held, partial=not final or self._cut)):
            return self._take_until(closing, final)
        if found.start() or (found.partial and not final):
            return self._take_until(closing, final, found.start())
        if found.partial:  # a word or a single mark is likelier to be prose
            self._held = "" if held[1:] and not held[0].isalnum() else held
        elif found["sure"] or (final and toolbox.is_meant(held, self._cut)):
            self._part = "calls"
            return ""
        return self._take_until(closing, final, found.end()) if final else ""

    def _close_at(self, tag: str) -> None:
        if tag and self._held.startswith(tag):
            self._held, self._part, self._trim = self._held.removeprefix(tag), "start", True

    def _open(self, final: bool) -> None:
        style, opening = self._style, self._held.lstrip()
        awaited = [style.opening * self._may_think, self._trigger, style.content_opening]
        header_starts = _HEADER_STARTS * style.headers
        if opening.startswith(header_starts):
            self._read_header(opening)
        elif self._may_think and opening.startswith(style.opening):
            self._held, self._part = opening.removeprefix(style.opening), "reasoning"
            self._trim, self._may_think = True, False
        elif style.content_opening and opening.startswith(style.content_opening):
            self._held, self._part = opening.removeprefix(style.content_opening), "content"
            self._content_closing = style.content_closing
        elif self._cut and opening and any(tag.startswith(opening) for tag in (self._trigger, *header_starts)):
            self._held = ""
        elif self._toolbox and opening.startswith(self._toolbox.style.trigger or "{"):
            if self._trigger or not self._structured or self._toolbox.starts_call(opening):
                self._part = "calls"
            elif final or not self._toolbox.starts_call(opening, partial=True):
                self._part = "content"
        elif final or not any(tag.startswith(opening) for tag in (*awaited, *header_starts) if tag):
            self._part = "content" if opening or final or not self._toolbox else "start"

    def _read_header(self, opening: str) -> None:
        """Harmony's. One that is cut short holds nothing of the answer."""
        header, ended, body = opening.partition(_HEADER_END)
        if not ended:
            return
        if self._toolbox and (at := f" {header}".find(self._toolbox.style.trigger)) >= 0:
            self._held, self._part = f" {opening}"[at:], "calls"
        else:
            self._held, self._part = body, "reasoning" if "analysis" in header else "content"

    def _take_until(self, tag: str, final: bool, limit: int | None = None) -> str:
        """Take the text before the tag, or before what may turn out to be its beginning, up to a limit."""
        held = self._held
        ends = [at] if tag and (at := held.find(tag)) >= 0 else []
        if not (ends or final):
            ends = [len(held) - size for size in range(1, len(tag)) if held.endswith(tag[:size])]
        end = min([*ends, len(held) if limit is None else limit])
        self._held = held[end:]
        return held[:end]
