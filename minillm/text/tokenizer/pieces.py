"""The encoders' tokenizers, which cover a word with the vocabulary's pieces and merge nothing."""

import math
import re
from functools import cached_property

import numpy as np

from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.text.tokenizer.normalisers import BertNormaliser, Charsmap
from minillm.text.tokenizer.scheme import Scheme
from minillm.text.tokenizer.vocabulary import MAX_SPECIAL_LENGTH, NORMAL, SPACE, Vocabulary

_LONGEST_WORD = 100  # To WordPiece a longer one is unknown.
_UNKNOWN_PENALTY = 10.0
_UNIGRAM_WORD = re.compile(f"{SPACE}[^\\s{SPACE}]*|[^\\s{SPACE}]+")


class Pieces(Scheme):
    """A word's first piece starts with SPACE."""

    space_prefix = True

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        super().__init__(vocabulary, metadata)
        if vocabulary.unknown_id is None:
            raise ModelError("the vocabulary has no unknown token (tokenizer.ggml.unknown_token_id)")
        if max(map(len, vocabulary.tokens)) > MAX_SPECIAL_LENGTH:
            raise ModelError(f"the vocabulary has a token over the limit of {MAX_SPECIAL_LENGTH} characters")
        self._unknown = vocabulary.unknown_id

    @cached_property
    def _reach(self) -> dict[str, int]:
        """The length of the longest piece that starts with these two characters."""
        return {piece[:2]: len(piece) for piece in sorted(self.vocabulary.tokens, key=len)}


class WordPiece(Pieces):
    """BERT's: the longest piece that fits, from the left. A word that pieces do not cover is unknown as a whole."""

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        super().__init__(vocabulary, metadata)
        # Older files do not say, but only a cased vocabulary has capitals.
        lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", f"{SPACE}A" not in vocabulary.ids)
        self._normalise = BertNormaliser(lowercase, metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase))

    def words(self, text: str) -> list[str]:
        return self._normalise(text).split()

    def encode_word(self, word: str) -> list[int]:
        if len(word) > _LONGEST_WORD:
            return [self._unknown]
        ids, controls = self.vocabulary.ids, self.vocabulary.control_ids
        tokens, rest = list[int](), SPACE + word
        while rest:
            # A SPACE that the text itself holds starts no word.
            reach = 1 if tokens and rest[0] == SPACE else self._reach.get(rest[:2], 1)
            for size in range(min(reach, len(rest)), 0 if tokens else 1, -1):
                if (token := ids.get(rest[:size])) is not None and token not in controls:
                    break
            else:
                return [self._unknown]
            tokens.append(token)
            rest = rest[size:]
        return tokens


class Unigram(Pieces):
    """XLM-RoBERTa's: of all ways to cover a word, the one whose scores have the highest sum."""

    def __init__(self, vocabulary: Vocabulary, metadata: Metadata) -> None:
        super().__init__(vocabulary, metadata)
        scores, ordinary = vocabulary.column("scores", 0).astype(np.float64), vocabulary.kinds == NORMAL
        if not np.all(np.abs(scores) <= np.finfo(np.float32).max):
            raise ModelError("the vocabulary is damaged: tokenizer.ggml.scores holds values that are not finite")
        self._scores = np.where(ordinary, scores, -math.inf)
        self._unknown_score = float(scores.min(where=ordinary, initial=0)) - _UNKNOWN_PENALTY
        rules = metadata.array("tokenizer.ggml.precompiled_charsmap", np.empty(0)).tobytes()
        self._normalise = Charsmap(rules) if rules else str

    def words(self, text: str) -> list[str]:
        return text.split(" ")  # Not yet normalised, so that a word met before costs one look-up.

    def encode_word(self, word: str) -> list[int]:
        parts = _UNIGRAM_WORD.findall(self._normalise(f" {word}"))
        return [token for part in parts for token in self._best_cover(SPACE + part.removeprefix(SPACE))]

    def _best_cover(self, word: str) -> list[int]:
        """Viterbi's search. Characters that no piece covers are one unknown token for each run of them."""
        ids, score_of, reach, size = self.vocabulary.ids, self._scores.item, self._reach, len(word)
        # For the text up to each place: the best sum, and where the last piece of that cover starts.
        best, last = [0.0] + [-math.inf] * size, [(0, self._unknown)] * (size + 1)
        for start in range(size):
            before = best[start]
            for end in range(start + 1, min(start + reach.get(word[start : start + 2], 1), size) + 1):
                if (token := ids.get(word[start:end])) is not None and (total := before + score_of(token)) > best[end]:
                    best[end], last[end] = total, (start, token)
            if before + self._unknown_score > best[start + 1]:
                best[start + 1], last[start + 1] = before + self._unknown_score, (start, self._unknown)
        tokens: list[int] = []
        while size:
            size, token = last[size]
            if token != self._unknown or tokens[-1:] != [token]:
                tokens.append(token)
        return tokens[::-1]
