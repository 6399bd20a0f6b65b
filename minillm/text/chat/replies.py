"""Sorts a model's text, as it comes, into reasoning, content and tool calls."""

from typing import Literal, NamedTuple

from minillm.text.chat.dialects import reasoning_style
from minillm.text.chat.tools import Toolbox, ToolCall

_HEADER_STARTS, _HEADER_END = ("<|start|>", "<|channel|>", "to="), "<|message|>"


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class Reply:
    def __init__(self, toolbox: Toolbox | None, template: str, prompt_end: str) -> None:
        """The template tells which tags mark reasoning, and the prompt may have opened it already."""
        self._style = style = reasoning_style(template)
        thinking = bool(style.opening) and prompt_end.rstrip().endswith(style.opening)
        self._toolbox = toolbox
        self._trigger = toolbox.style.trigger if toolbox and not style.headers else ""
        self._may_think = bool(style.opening) and not thinking
        self._part: Literal["start", "reasoning", "content", "calls"] = "reasoning" if thinking else "start"
        self._content_closing = style.content_closing * style.headers
        self._held = ""
        self._trim = thinking  # white space after a tag belongs to the tag

    def push(self, text: str, final: bool) -> Delta:
        """The part of a message that is now certain."""
        self._held += text
        reasoning, content, calls = "", "", list[ToolCall]()
        while True:
            before = self._part, self._held
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            if self._part == "start":
                self._open(final)
            elif self._part == "reasoning":
                reasoning += self._take_until([self._style.closing], final)
                self._close_at(self._style.closing)
            elif self._part == "content":
                content += self._take_until([self._trigger, self._content_closing], final)
                if self._trigger and self._held.startswith(self._trigger):
                    self._part = "calls"
                self._close_at(self._content_closing)
            elif final and self._toolbox:  # only a whole call can be told from a broken one
                calls, rest = self._toolbox.parse(self._held)
                return Delta(reasoning, content + rest, calls)
            if before == (self._part, self._held):
                return Delta(reasoning, content, calls)

    def _close_at(self, tag: str) -> None:
        if tag and self._held.startswith(tag):
            self._held, self._part, self._trim = self._held.removeprefix(tag), "start", True

    def _open(self, final: bool) -> None:
        style, opening = self._style, self._held.lstrip()
        awaited = [style.opening * self._may_think, self._trigger, style.content_opening]
        if style.headers and opening.startswith(_HEADER_STARTS):
            self._read_header(opening)
        elif self._may_think and opening.startswith(style.opening):
            self._held, self._part = opening.removeprefix(style.opening), "reasoning"
            self._trim, self._may_think = True, False
        elif style.content_opening and opening.startswith(style.content_opening):
            self._held, self._part = opening.removeprefix(style.content_opening), "content"
            self._content_closing = style.content_closing
        elif self._toolbox and opening.startswith(self._toolbox.style.trigger or "{"):
            self._part = "calls"
        elif final or not any(tag.startswith(opening) for tag in (*awaited, *_HEADER_STARTS * style.headers) if tag):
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

    def _take_until(self, tags: list[str], final: bool) -> str:
        """Take the text before the first of the tags, or before what may turn out to be the beginning of one."""
        held, tags = self._held, [tag for tag in tags if tag]
        ends = [at for tag in tags if (at := held.find(tag)) >= 0]
        if not (ends or final):
            ends = [len(held) - size for tag in tags for size in range(1, len(tag)) if held.endswith(tag[:size])]
        end = min(ends, default=len(held))
        self._held = held[end:]
        return held[:end]
