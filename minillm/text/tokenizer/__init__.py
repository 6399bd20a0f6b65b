"""Text to token ids and back, with the ids that llama.cpp gives, or for encoders those of transformers."""

import re
from collections.abc import Callable, Iterable
from os import PathLike

from minillm.errors import InputError, ModelError
from minillm.files.gguf import read_gguf
from minillm.files.metadata import Metadata
from minillm.text.tokenizer.merging import ByteLevel, Gemma4, SentencePiece
from minillm.text.tokenizer.pieces import Unigram, WordPiece
from minillm.text.tokenizer.scheme import Scheme
from minillm.text.tokenizer.specials import SpecialFinder
from minillm.text.tokenizer.vocabulary import BYTE, NORMAL, Vocabulary

_SCHEMES: dict[str, type[Scheme]] = {
    "llama": SentencePiece,
    "gpt2": ByteLevel,
    "gemma4": Gemma4,
    "bert": WordPiece,
    "t5": Unigram,
}


class Tokenizer:
    """The tokenizer of a GGUF file. Threads may share it."""

    def __init__(self, metadata: Metadata) -> None:
        scheme = _find_scheme(metadata)
        self._vocabulary = vocabulary = Vocabulary(metadata)
        self._scheme = scheme(vocabulary, metadata)
        self._name = str(metadata.get("general.name", "")).lower()
        self._finders: dict[frozenset[int], SpecialFinder] = {}
        self.bos_id = vocabulary.bos_id
        self.eos_id = vocabulary.eos_id
        #: Every token that ends a turn.
        self.end_ids = vocabulary.end_ids
        #: The tokens that structure a prompt and are no part of its text.
        self.control_ids = vocabulary.control_ids
        # Early Gemma 4 files wrongly say that the model takes no BOS.
        wanted = scheme is Gemma4 or metadata.flag("tokenizer.ggml.add_bos_token", default=self._scheme.add_bos)
        #: Whether the model expects its input to start with BOS.
        self.add_bos = wanted and self.bos_id is not None

    @classmethod
    def from_gguf(cls, path: str | PathLike[str]) -> "Tokenizer":
        """Read the tokenizer of a model, or of a vocabulary-only file."""
        return cls(read_gguf(path).metadata)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, bos: bool = False, special: bool = False) -> list[int]:
        """The ids of a text.

        With `bos`, they start with one BOS if the model expects it. With `special`, the text of a control token,
        such as `<|im_end|>`, becomes that token.
        """
        ids = self._encode(text, lambda token, _: special or token not in self.control_ids)
        if bos and self.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of some ids, less the space that SentencePiece puts first. `special` keeps control tokens."""
        data = b"".join(self.piece(token, special) for token in ids)
        return data.removeprefix(b" " * self._scheme.space_prefix).decode(errors="replace")

    def piece(self, id: int, special: bool = False) -> bytes:
        """The bytes of one token, which may be part of a character. A control token has none without `special`."""
        vocabulary = self._vocabulary
        if not 0 <= id < len(self):
            raise InputError(f"token id {id} is outside the vocabulary of {len(self):,} tokens")
        text, kind = vocabulary.tokens[id], vocabulary.kinds.item(id)
        if kind == NORMAL:
            return self._scheme.decode(text)
        if kind == BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        if id in vocabulary.special_ids and (special or id not in self.control_ids):
            return text.encode(errors="replace")
        return b""

    def _specials(self, reserved: frozenset[int]) -> SpecialFinder:
        """Finds the special tokens, and these too."""
        if reserved not in self._finders:
            ids = {self._vocabulary.tokens[token]: token for token in sorted(self._vocabulary.special_ids | reserved)}
            # Phi-3 was trained without the white space after its markers, and only its name says so.
            phi3 = "phi-3" in self._name or "phi3" in self._name
            eaters = ids.keys() - {"<unk>", "<s>", "<|endoftext|>"} if phi3 else ()
            self._finders[reserved] = SpecialFinder(ids, {ids[text] for text in eaters})
        return self._finders[reserved]

    def _encode(
        self, text: str, allowed: Callable[[int, int], bool], reserved: frozenset[int] = frozenset()
    ) -> list[int]:
        """`allowed(token, start)` says where a special token is read as one. Merging yields none of `reserved`."""
        require_unicode(text)
        scheme, tokens = self._scheme, self._vocabulary.tokens

        def encode_plain(plain: str) -> list[int]:
            merged = scheme.encode(plain) if plain else []
            if not reserved or reserved.isdisjoint(merged):
                return merged
            spelled = (scheme.spell(tokens[token]) if token in reserved else [token] for token in merged)
            return [token for part in spelled for token in part if token not in reserved]

        ids, done = [], 0
        for start, end, token in self._specials(reserved).find(text, allowed):
            ids += [*encode_plain(text[done:start]), token]
            done = end
        return ids + encode_plain(text[done:])


def _find_scheme(metadata: Metadata) -> type[Scheme]:
    name = metadata.text("tokenizer.ggml.model", default="none")
    if name in ("none", "no_vocab"):
        raise ModelError("the file holds no tokenizer (tokenizer.ggml.model)")
    if name not in _SCHEMES:
        raise ModelError(f"the tokenizer {name[:80]!r} is not supported; supported: {', '.join(_SCHEMES)}")
    return _SCHEMES[name]


def require_unicode(text: str) -> None:
    """Refuse lone surrogates: Python makes them of arguments that are not UTF-8, and JSON can spell them."""
    if not isinstance(text, str):
        raise InputError(f"the text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid UTF-8: it holds the surrogate {text[error.start]!a}") from None
