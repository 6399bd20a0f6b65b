"""The log-probabilities of an answer's tokens, as its text comes out."""

import codecs
from collections.abc import Iterator

from minillm.runtime.sampling import Logprob
from minillm.server.protocol import Json
from minillm.server.service import Reader
from minillm.text.chat.stream import is_tag


class Scores:
    def __init__(self, reader: Reader, every_token: bool = False) -> None:
        """Without `every_token`, those of a stop string and of the turn's end are left out."""
        self._reader, self._tokenizer, self._every_token = reader, reader.request.tokenizer, every_token
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._characters = self._tokens = 0

    def new(self) -> Iterator[tuple[int, Logprob]]:
        """The offsets and scores of the tokens whose text has been read since the last call."""
        for score in self._reader.request.logprobs[self._tokens :]:
            is_hidden = self._characters >= self._reader.characters or score.token in self._tokenizer.end_ids
            if is_hidden and not self._every_token:
                return
            yield self._characters, score
            piece = self._tokenizer.piece(score.token, special=is_tag(self._tokenizer, score.token))
            self._characters += len(self._decoder.decode(piece))
            self._tokens += 1

    def spell(self, token: int) -> str:
        return self._tokenizer.piece(token, special=True).decode(errors="backslashreplace")

    def entry(self, score: Logprob) -> Json:
        """In the shape that OpenAI's chat and Ollama share."""
        others = [self._token(*other) for other in score.top.items()]
        return self._token(score.token, score.logprob) | {"top_logprobs": others}

    def _token(self, token: int, value: float) -> Json:
        return {"token": self.spell(token), "logprob": value, "bytes": list(self._tokenizer.piece(token, True))}
