"""A floor under a text's number of tokens, found a hundred times faster than the tokens themselves."""

import numpy as np
from numpy.typing import NDArray

from minillm.text.tokenizer import Tokenizer
from minillm.text.tokenizer.vocabulary import SPACE

_HEAD = 4  # bytes of a token that say how long it can be
_SLOT_BITS = 21
_CHUNK = 2**17  # characters


class TokenFloor:
    """Covers a text with the fewest tokens, supposing each to be the longest that begins as it does."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [tokenizer.piece(token, special=True) for token in range(len(tokenizer))]
        # A byte with no token of its own may be dropped, and so may white space after a marker. They count for nothing.
        self._free = bytes(set(range(256)) - {piece[0] for piece in pieces if len(piece) == 1})
        markers = (pieces[token].decode(errors="replace") for token in tokenizer.end_ids)
        if any(len(tokenizer.encode(f"{marker}\n\n", special=True)) == 1 for marker in markers):
            self._free += b" \t\n\r\f\v"
        pieces = [piece for piece in map(self._counted, pieces) if len(piece) >= _HEAD]
        self._longest = np.full(2**_SLOT_BITS, _HEAD - 1, np.int32)
        heads = np.frombuffer(b"".join(piece[:_HEAD] for piece in pieces), np.uint32)
        np.maximum.at(self._longest, _slots(heads), np.fromiter(map(len, pieces), np.int32))
        self._longest_of_all = int(self._longest.max())

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether the text certainly has more tokens than this. It is read no further than it takes to tell."""
        for start in range(0, len(text), _CHUNK):
            data = self._counted(text[start : start + _CHUNK].encode(errors="replace"))
            heads = np.ndarray(max(0, len(data) - _HEAD + 1), np.uint32, data, strides=(1,))
            reach = np.maximum.accumulate(np.arange(len(heads)) + self._longest[_slots(heads)])
            at = self._longest_of_all if start else 0  # a token of the chunk before may run this far
            while at < len(reach):
                at, tokens = reach.item(at), tokens - 1
            if tokens < 0:
                return True
        return False

    def _counted(self, data: bytes) -> bytes:
        return data.replace(SPACE.encode(), b" ").translate(None, self._free)


def _slots(heads: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """A hash. Heads that share a slot only lower the floor."""
    return (heads * np.uint32(0x9E3779B1)) >> np.uint32(32 - _SLOT_BITS)
