"""The three kinds of tokenizer that merge a word's characters pair by pair."""

import heapq
import re
import unicodedata
from abc import abstractmethod
from functools import cached_property

from minillm.files.metadata import Metadata
from minillm.text.tokenizer.scheme import Scheme
from minillm.text.tokenizer.vocabulary import SPACE, Vocabulary

# Byte-level vocabularies write a byte as its Latin-1 character, or, if that is invisible, as one from U+0100 up.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_LETTERS = "".join(chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256))
_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(BYTE_LETTERS)}


class Merger(Scheme):
    @abstractmethod
    def rank(self, left: str, right: str) -> float | None:
        """The lowest rank merges first; None never does."""

    def encode_word(self, word: str) -> list[int]:
        ids = self.vocabulary.ids
        return [token for part in self.merge(word) for token in ([ids[part]] if part in ids else self.spell(part))]

    def merge(self, word: str) -> list[str]:
        """Merge the best pair, leftmost first, until none is left. A heap of candidates makes it O(n log n)."""
        size = len(word)
        # The part that starts at i ends at ends[i] (0 once it is merged away); the part before starts at before[i].
        ends, before = list(range(1, size + 1)), list(range(-1, size))
        heap: list[tuple[float, int, int, int]] = []

        def offer(start: int, middle: int, end: int) -> None:
            rank = self.rank(word[start:middle], word[middle:end])
            if rank is not None:
                heapq.heappush(heap, (rank, start, middle, end))

        for start in range(size - 1):
            offer(start, start + 1, start + 2)
        while heap:
            _, start, middle, end = heapq.heappop(heap)
            if ends[start] != middle or ends[middle] != end:
                continue  # One of the two has merged with something else since.
            ends[start], ends[middle], before[end] = end, 0, start
            if start > 0:
                offer(before[start], start, end)
            if end < size:
                offer(start, end, ends[end])
        return [word[start:end] for start, end in enumerate(ends) if end]


class SentencePiece(Merger):
    """Merges the pair that makes the token with the highest score."""

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        super().__init__(vocabulary, metadata)
        self.space_prefix = metadata.flag("tokenizer.ggml.add_space_prefix", default=True)
        self._scores = vocabulary.column("scores", 0)

    def words(self, text: str) -> list[str]:
        return self.vocabulary.word_start.split(SPACE * self.space_prefix + text.replace(" ", SPACE))

    def rank(self, left: str, right: str) -> float | None:
        token = self.vocabulary.ids.get(left + right)
        return None if token is None else -self._scores.item(token)


class RankedMerges(Merger):
    """Merges pairs in the order of the file's list."""

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        super().__init__(vocabulary, metadata)
        self._merges = metadata.texts("tokenizer.ggml.merges")

    @cached_property
    def _ranks(self) -> dict[str, int]:
        # Backwards, so that the first of two equal entries wins.
        return dict(zip(reversed(self._merges), reversed(range(len(self._merges))), strict=True))

    def rank(self, left: str, right: str) -> float | None:
        return self._ranks.get(f"{left} {right}")


class ByteLevel(RankedMerges):
    """GPT-2's scheme: a pre-tokenizer cuts the words, and merges work on their bytes."""

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        from minillm.text.tokenizer.pretokenizers import find_pretokenizer  # Only this kind pays to import `regex`.

        super().__init__(vocabulary, metadata)
        name = metadata.text("tokenizer.ggml.pre", default="")
        self._pretokenizer = find_pretokenizer(name, self._merges)
        # As in transformers, an encoder's letter and accents become one character. llama.cpp ignores the key here.
        encoder = metadata.text("general.architecture", "").endswith("bert")
        self._composes = encoder and metadata.flag("tokenizer.ggml.normalizer.nfc", name == "modern-bert")
        self.add_bos = self._pretokenizer.add_bos

    def words(self, text: str) -> list[str]:
        return self._pretokenizer.split(unicodedata.normalize("NFC", text) if self._composes else text)

    def encode_word(self, word: str) -> list[int]:
        letters = word.encode().decode("latin-1").translate(BYTE_LETTERS)
        if self._pretokenizer.whole_words and letters in self.vocabulary.ids:
            return [self.vocabulary.ids[letters]]
        return super().encode_word(letters)

    def spell(self, part: str) -> list[int]:
        return [self.vocabulary.ids[letter] for letter in part if letter in self.vocabulary.ids]

    def decode(self, token: str) -> bytes:
        return b"".join(_LETTER_BYTES.get(letter) or letter.encode(errors="replace") for letter in token)


class Gemma4(RankedMerges):
    """Ranked merges on SentencePiece's alphabet, within lines and within runs of newlines."""

    def words(self, text: str) -> list[str]:
        lines = re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE))
        return [word for line in lines for word in self.vocabulary.word_start.split(line)]

    def encode_word(self, word: str) -> list[int]:
        if word.startswith("\n") and word in self.vocabulary.ids:
            return [self.vocabulary.ids[word]]
        return super().encode_word(word)
