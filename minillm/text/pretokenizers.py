"""How each byte-level vocabulary cuts text into words before merging: the table for tokenizer.ggml.pre."""

from dataclasses import dataclass
from functools import cached_property

import regex

from minillm.errors import ModelError


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]  # Each cuts the words of the one before. What it does not match is a word too.
    whole_words: bool = False  # A word that is in the vocabulary skips merging.
    add_bos: bool = False  # For a file that does not say.

    @cached_property
    def _compiled(self) -> "list[regex.Pattern[str]]":
        return [regex.compile(f"({pattern})") for pattern in self.patterns]

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in self._compiled:
            words = [part for word in words for part in pattern.split(word) if part]
        return words


CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # The space or sign that a word takes with it.
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(number: str, letter: str = r"\p{L}") -> tuple[str]:
    return (rf"{CONTRACTION}|{LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{SPACES}",)


def _cased(number: str, ending: str = "") -> tuple[str]:
    """Cuts camelCase too. As in llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[^\P{L}a-z]|\p{M}", r"[^\P{L}A-Z]|\p{M}"
    word = rf"{LEAD}(?:{upper})*(?:{lower})+{ending}|{LEAD}(?:{upper})+(?:{lower})*{ending}"
    return (rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",)


# The ranges of Chinese and Korean, less the wide spaces that lie among them.
_CJK = r"(?:(?!\s)[\u0800-\u9fa5\uac00-\ud7ff])+"

_TABLE = {
    ("gpt-2", "phi-2", "mpt", "olmo"): Pretokenizer((GPT2,)),
    ("starcoder", "refact", "smollm", "command-r"): Pretokenizer((DIGIT, GPT2)),
    ("falcon",): Pretokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    ("default",): Pretokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    ("deepseek-coder",): Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): Pretokenizer(
        _gpt4(THREE_DIGITS), whole_words=True, add_bos=True
    ),
    ("dbrx", "smaug-bpe"): Pretokenizer(_gpt4(THREE_DIGITS)),
    ("qwen2", "deepseek-r1-qwen"): Pretokenizer(_gpt4(DIGIT)),
    ("qwen35",): Pretokenizer(_gpt4(DIGIT, letter=r"\p{L}\p{M}")),
    ("tekken", "pixtral"): Pretokenizer(_cased(DIGIT), whole_words=True, add_bos=True),
    ("gpt-4o",): Pretokenizer(_cased(THREE_DIGITS, ending=f"(?:{CONTRACTION})?")),
}
PRETOKENIZERS = {name: pretokenizer for names, pretokenizer in _TABLE.items() for name in names}


def find_pretokenizer(name: str) -> Pretokenizer:
    if name not in PRETOKENIZERS:
        raise ModelError(
            f"the pre-tokenizer {name[:80]!r} (tokenizer.ggml.pre) is not supported, and another would cut text "
            f"wrongly; supported: {', '.join(sorted(PRETOKENIZERS))}"
        )
    return PRETOKENIZERS[name]
