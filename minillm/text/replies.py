"""Sorts a model's text, as it comes, into reasoning, content and tool calls."""

from typing import Literal, NamedTuple

from minillm.text.tools import OPEN, Toolbox, ToolCall

# What opens and closes the reasoning: most models' tags, then Gemma 4's.
_REASONING_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"))
# gpt-oss's Harmony format writes a message to each of two channels. Its `<|end|>` means something else to Phi-3.
_HARMONY_REASONING = ("<|channel|>analysis<|message|>", "<|end|>")
_HARMONY_CONTENT = ("<|start|>assistant<|channel|>final<|message|>", "<|channel|>final<|message|>")


def is_harmony(template: str) -> bool:
    return _HARMONY_CONTENT[1] in template


class Delta(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class Reply:
    def __init__(self, toolbox: Toolbox | None, template: str, prompt_end: str) -> None:
        """The template tells which tags mark reasoning, and the prompt may have opened it already."""
        self._think, self._thought = next((tags for tags in _REASONING_TAGS if tags[1] in template), ("", ""))
        self._content_tags = _HARMONY_CONTENT if is_harmony(template) else ()
        if self._content_tags:
            self._think, self._thought = _HARMONY_REASONING
        thinking = bool(self._think) and prompt_end.rstrip().endswith(self._think)
        self._toolbox = toolbox
        self._may_think = bool(self._think) and not thinking
        self._part: Literal["start", "reasoning", "content", "calls"] = "reasoning" if thinking else "start"
        self._held = ""
        self._trim = thinking  # white space after a tag belongs to the tag

    def push(self, text: str, final: bool) -> Delta:
        """The part of a message that is now certain."""
        self._held += text
        reasoning, content, calls = "", "", list[ToolCall]()
        while True:
            part = self._part
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            if part == "start":
                self._open(final)
            elif part == "reasoning":
                reasoning += self._take_until(self._thought, final)
                if self._held.startswith(self._thought):
                    self._held, self._part, self._trim = self._held.removeprefix(self._thought), "start", True
            elif part == "content":
                content += self._take_until(OPEN if self._toolbox and self._toolbox.tagged else "", final)
                if self._held.startswith(OPEN):
                    self._part = "calls"
            elif final and self._toolbox:  # only a whole call can be told from a broken one
                calls, rest = self._toolbox.parse(self._held)
                content += rest
            if part == self._part:
                return Delta(reasoning, content, calls)

    def _open(self, final: bool) -> None:
        opening = self._held.lstrip()
        awaited = [*[self._think] * self._may_think, *[OPEN] * bool(self._toolbox), *self._content_tags]
        if self._may_think and opening.startswith(self._think):
            self._held, self._part = opening.removeprefix(self._think), "reasoning"
            self._trim, self._may_think = True, False
        elif tag := next(filter(opening.startswith, self._content_tags), None):
            self._held, self._part = opening.removeprefix(tag), "content"
        elif self._toolbox and opening.startswith(OPEN if self._toolbox.tagged else "{"):
            self._part = "calls"
        elif final or not any(tag.startswith(opening) for tag in awaited):
            self._part = "content"

    def _take_until(self, tag: str, final: bool) -> str:
        """Take the text before the tag, or before what may turn out to be its beginning."""
        end = self._held.find(tag) if tag else -1
        if end < 0:
            partial = (size for size in range(len(tag) - 1, 0, -1) if self._held.endswith(tag[:size]))
            end = len(self._held) - (0 if final else next(partial, 0))
        text, self._held = self._held[:end], self._held[end:]
        return text
