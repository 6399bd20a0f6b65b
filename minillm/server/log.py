"""A line for each request. It never holds the text of a prompt or an answer."""

import logging
import re
import time
from dataclasses import dataclass, field

from minillm.server.errors import ApiError
from minillm.server.protocol import Answer

LOG = logging.getLogger("minillm.server")
_MOST_NOTED = 256
_QUOTED = re.compile(r"""(?<!\w)b?(['"])(?:\\.|(?!\1).)*\1?""", re.DOTALL)  # to the end, if it was cut short
_OWN_WORDS = re.compile(r"(?:(?:the request body|[\w.\[\]-]+): )*(?:[^:;\n]|:(?!\s))*")


def reason(error: ApiError) -> str:
    """The field and the first clause. A message has users' text only in quotes, or in the details after a colon."""
    own = _OWN_WORDS.match(_QUOTED.sub("...", str(error)[:400]))
    return ascii(own[0])[1:-1].replace("\\'", "'") if own else ""


@dataclass
class Entry:
    route: str
    status: int = 200  # of a stream that failed, the error's; 499 if the client left
    model: str = ""
    answer: Answer | None = None
    began: float = field(default_factory=time.perf_counter)
    refusal: ApiError | None = None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def refuse(self, refusal: ApiError) -> None:
        self.status, self.refusal = refusal.status, refusal

    def write(self) -> None:
        parts = [f"{time.strftime('%H:%M:%S')} {ascii(self.route[:200])[1:-1]} {self.status}", self.model]
        if requests := self.answer.requests if self.answer else ():
            prompt, cached = sum(each.prompt_tokens for each in requests), sum(each.cached_tokens for each in requests)
            count = sum(len(each.tokens) for each in requests)
            seconds = max(each.generation_seconds for each in requests)
            speed = f", {(count - len(requests)) / seconds:.1f} tokens/s" if seconds else ""
            parts += [f"prompt: {prompt} tokens, {cached} cached", f"generation: {count} tokens{speed}"]
        elif self.answer and self.answer.other_tokens:
            parts.append(f"input: {self.answer.other_tokens} tokens")
        parts += [self.answer.cut if self.answer else "", reason(self.refusal) if self.refusal else ""]
        LOG.info(" | ".join([*filter(None, parts), f"{self.seconds:.2f} s"]))


class Unused:
    """Says once that a field has no effect."""

    def __init__(self) -> None:
        self._noted: set[str] = set()

    def note(self, fields: list[str]) -> None:
        for name in (name[:80] for name in fields):
            if name not in self._noted and len(self._noted) < _MOST_NOTED:
                self._noted.add(name)
                LOG.warning(f"note: the field {name!a} is accepted, and has no effect")
