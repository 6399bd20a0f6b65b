"""What every kind of tokenizer does: cut text into words, and turn each word into ids."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

from minillm.files.metadata import Metadata
from minillm.text.tokenizer.vocabulary import SPACE, Vocabulary

K = TypeVar("K", str, int)
V = TypeVar("V")
_MOST_KEPT, _LONGEST_KEPT = 1 << 15, 48  # Some 7 MB of ordinary words.


class Memo(dict[K, V]):
    """A function's results, in bounded memory. A hit is a plain look-up, which `map` and `str.translate` do in C."""

    def __init__(self, compute: Callable[[K], V]) -> None:
        self._compute: Callable[[Any], V] = compute

    def __missing__(self, key: K) -> V:
        value = self._compute(key)
        if len(self) >= _MOST_KEPT:
            self.clear()
        if isinstance(key, int) or len(key) <= _LONGEST_KEPT:
            self[key] = value
        return value


class Scheme(ABC):
    """Turns text that holds no special tokens into ids, and an ordinary token back into bytes."""

    add_bos = True
    space_prefix = False

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        self.vocabulary = vocabulary
        self._encoded = Memo(self.encode_word)

    @abstractmethod
    def words(self, text: str) -> list[str]:
        """Cut text where no token crosses."""

    @abstractmethod
    def encode_word(self, word: str) -> list[int]: ...

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._encoded.__getitem__, self.words(text))))

    def spell(self, part: str) -> list[int]:
        """One token for each byte. A byte that has none is the unknown token, or failing that is left out."""
        ids, unknown = self.vocabulary.ids, self.vocabulary.unknown_id
        tokens = (ids.get(f"<0x{byte:02X}>", unknown) for byte in part.encode())
        return [token for token in tokens if token is not None]

    def decode(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode(errors="replace")
