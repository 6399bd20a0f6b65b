"""The special tokens that go around a text, or a pair of texts, for a model that embeds or ranks."""

from typing import NamedTuple

from minillm.files.metadata import Metadata
from minillm.text.tokenizer import Tokenizer


class Framed(NamedTuple):
    tokens: list[int]
    second: int  # where the second text starts


class Framer:
    def __init__(self, tokenizer: Tokenizer, metadata: Metadata) -> None:
        self._tokenizer = tokenizer

    def text(self, text: str, limit: int | None = None) -> Framed:
        return Framed(tokens := self._tokenizer.encode(text, bos=True)[:limit], len(tokens))

    def pair(self, query: str, document: str, limit: int | None = None) -> Framed:
        first = self.text(query).tokens
        return Framed((first + self._tokenizer.encode(document))[:limit], len(first))
