"""Generated tokens to text, as they come."""

import codecs
from collections.abc import Sequence

from minillm.text.tokenizer import Tokenizer

_TAGS = (b"<tool_call>", b"</tool_call>", b"<think>", b"</think>", b"<|channel>", b"<channel|>")


def is_tag(tokenizer: Tokenizer, token: int) -> bool:
    """Some files make these control tokens, which have no text, but an answer cannot be understood without them."""
    return token in tokenizer.control_ids and tokenizer.piece(token, special=True) in _TAGS


class TextStream:
    """Holds back a character until all its bytes have come, and text for as long as it may start a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stops = list(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        #: Whether a stop string has appeared. Nothing comes out from its start on.
        self.stopped = False

    def push(self, id: int, special: bool = False) -> str:
        """Take a token, and return the text that is now certain. A control token has text only with `special`."""
        return self._release(self._decoder.decode(self._tokenizer.piece(id, special)))

    def flush(self) -> str:
        """Return what was held back, once no more tokens will come."""
        text = self._release(self._decoder.decode(b"", final=True))
        text, self._held = text + self._held, ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = next((start for start in range(len(text)) if self._starts_a_stop(text[start:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def _starts_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
