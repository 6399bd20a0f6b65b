"""What BERT and SentencePiece do to a text before they look it up, as Hugging Face's tokenizers do it."""

import string
import unicodedata

import numpy as np

from minillm.errors import ModelError
from minillm.text.tokenizer.scheme import Memo

# Hugging Face starts the sixth range at 2B920, though its block starts at 2B820, and the models were trained so.
_CJK = (
    *((0x3400, 0x4DBF), (0x4E00, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x2A6DF)),
    *((0x2A700, 0x2B81F), (0x2B920, 0x2CEAF), (0x2F800, 0x2FA1F)),
)
_LONGEST_REPLACEMENT = 64  # bytes; NFKC's longest has 33
_LONGEST_CLUSTER = 5  # bytes; a longer one is looked up a character at a time


class BertNormaliser:
    """Drops control characters, and makes a word of each punctuation mark and Chinese character."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents
        self._table = Memo(self._replacement)

    def __call__(self, text: str) -> str:
        return text.translate(self._table)

    def _replacement(self, code: int) -> str:
        text = chr(code)
        if text == "\ufffd" or (unicodedata.category(text) in ("Cc", "Cf", "Co") and text not in "\t\n\r"):
            return ""
        if self._strip_accents:
            text = "".join(part for part in unicodedata.normalize("NFD", text) if unicodedata.category(part) != "Mn")
        text = text.lower() if self._lowercase else text
        if any(first <= code <= last for first, last in _CJK):
            return f" {text} "
        return "".join(f" {part} " if _is_punctuation(part) else part for part in text)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


class Charsmap:
    """SentencePiece's precompiled rules, mostly NFKC's: a double-array trie of UTF-8, and then the replacements."""

    def __init__(self, data: bytes) -> None:
        import regex  # Only it knows what a grapheme cluster is.

        end = 4 + int.from_bytes(data[:4], "little")
        if end % 4 or not 4 < end <= len(data):
            raise _damaged()
        self._units, self._replacements = np.frombuffer(data[4:end], "<u4"), data[end:]
        self._clusters, self._table = regex.compile(r"\X"), Memo(self._replacement)

    def __call__(self, text: str) -> str:
        return "".join(map(self._table.__getitem__, text if text.isascii() else self._clusters.findall(text)))

    def _replacement(self, cluster: str) -> str:
        key = cluster.encode()
        if len(key) <= _LONGEST_CLUSTER and (found := self._shortest_match(key)) is not None:
            return found
        return "".join(map(self._table.__getitem__, cluster)) if len(cluster) > 1 else cluster

    def _shortest_match(self, key: bytes) -> str | None:
        """A unit holds its byte in bits 0 to 7, whether a key ends there in bit 8, and the way to its children."""
        try:
            at = _to_children(self._units.item(0))
            for byte in key.partition(b"\0")[0]:
                unit = self._units.item(at := at ^ byte)
                if unit & 0x800000FF != byte:
                    break
                at ^= _to_children(unit)
                if unit & 0x100:
                    start = self._units.item(at) & 0x7FFFFFFF
                    end = self._replacements.index(0, start, start + _LONGEST_REPLACEMENT + 1)
                    return self._replacements[start:end].decode()
        except (IndexError, ValueError):
            raise _damaged() from None
        return None


def _to_children(unit: int) -> int:
    return (unit >> 10) << (8 if unit & 0x200 else 0)


def _damaged() -> ModelError:
    return ModelError("the vocabulary's normalisation rules (tokenizer.ggml.precompiled_charsmap) are damaged")
