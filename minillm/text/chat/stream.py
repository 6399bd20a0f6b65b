"""Generated tokens to text, as they come."""

import codecs
from collections.abc import Sequence
from functools import reduce

from minillm.text.chat.dialects import TAGS
from minillm.text.tokenizer import Tokenizer

_TAGS = {tag.encode() for tag in TAGS}


def is_tag(tokenizer: Tokenizer, token: int) -> bool:
    """Whether it is a control token whose text belongs in an answer."""
    return token in tokenizer.control_ids and tokenizer.piece(token, special=True) in _TAGS


class TextStream:
    """Holds back a character until all its bytes have come, and text for as long as it may start a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stops = {text: text for text in stop}  # by what to look for
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        # A hidden control token that a stop string spells passes through as a lone surrogate, which no text holds.
        self._placeholders: dict[str, str] = {}
        #: The stop string that has appeared. Nothing comes out from its start on.
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, id: int, special: bool = False) -> str:
        """Take a token, and return the text that is now certain. A control token has text only with `special`."""
        piece = self._tokenizer.piece(id, special)
        return self._release(self._decoder.decode(piece) if piece else self._placeholder(id))

    def flush(self) -> str:
        """Return what was held back, once no more tokens will come."""
        text = self._release(self._decoder.decode(b"", final=True))
        text, self._held = text + self._visible(self._held), ""
        return text

    def _placeholder(self, id: int) -> str:
        name = self._tokenizer.piece(id, special=True).decode(errors="replace")
        if name and name not in self._placeholders and any(name in stop for stop in self._stops.values()):
            self._placeholders[name] = chr(0xD800 + len(self._placeholders) % 0x800)
            for stop in dict.fromkeys(self._stops.values()):
                self._stops[reduce(lambda text, pair: text.replace(*pair), self._placeholders.items(), stop)] = stop
        return self._placeholders.get(name, "")

    def _visible(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._placeholders else text

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        if self.stopped:
            return ""
        text = self._held + new
        if found := [(start, len(stop), stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, _, stop = min(found)
            self.stop_string, self._held = self._stops[stop], ""
            return self._visible(text[:start])
        openings = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        certain = next(openings, len(text))
        self._held = text[certain:]
        return self._visible(text[:certain])
