"""The `context` of /api/generate, in which the client carries a conversation from one call to the next.

It is the token ids of the system message, and then of each question and answer. An id one past the vocabulary's last
ends each. So it is read back as messages, and a follow-up gets the prompt that /api/chat would.
"""

from itertools import cycle, pairwise

from minillm.errors import InputError
from minillm.server.protocol import Json
from minillm.text.tokenizer import Tokenizer

_GUARD = "."  # keeps a text's leading space apart from the one that SentencePiece adds


def write_context(tokenizer: Tokenizer, messages: list[Json]) -> list[int]:
    texts = [""] * (messages[0]["role"] != "system") + [message["content"] for message in messages]
    return [token for text in texts for token in (*tokenizer.encode(_GUARD + text), len(tokenizer))]


def read_context(tokenizer: Tokenizer, context: list[int], system: str) -> list[Json]:
    """A new `system` message replaces the one that it holds."""
    end = len(tokenizer)
    stops = [at + 1 for at, token in enumerate(context) if token == end]
    if context and not (len(stops) % 2 and context[-1] == max(context) == end and min(context) >= 0):
        raise InputError("context: it is not one that this server returned for this model; leave it out to start anew")
    texts = [tokenizer.decode(context[start : stop - 1]).partition(_GUARD)[2] for start, stop in pairwise([0, *stops])]
    system = system or "".join(texts[:1])
    turns = [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts[1:])]
    return [{"role": "system", "content": system}] * bool(system) + turns
