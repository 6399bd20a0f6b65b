"""How each byte-level vocabulary cuts text into words before merging: the table for tokenizer.ggml.pre."""

import zlib
from collections.abc import Sequence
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


def _gpt4(number: str, letter: str = r"\p{L}", line_ends: str = r"[\r\n]*", contraction: bool = True) -> tuple[str]:
    rest = rf"{LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+{line_ends}|{SPACES}"
    return (f"{CONTRACTION}|{rest}" if contraction else rest,)


def _cased(number: str, ending: str = "") -> tuple[str]:
    """Cuts camelCase too. As in llama.cpp, only ASCII letters have a case."""
    upper, lower = r"[^\P{L}a-z]|\p{M}", r"[^\P{L}A-Z]|\p{M}"
    word = rf"{LEAD}(?:{upper})*(?:{lower})+{ending}|{LEAD}(?:{upper})+(?:{lower})*{ending}"
    return (rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",)


# The ranges of Chinese and Korean, less the wide spaces that lie among them.
_CJK = r"(?:(?!\s)[\u0800-\u9fa5\uac00-\ud7ff])+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # The letters that have a case, less some scripts.
    r"\s?(?:(?![\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f\U00010570-\U000105bf"
    r"\U00010d40-\U00010d8f\U00016e40-\U0001dfff])[\p{Lu}\p{Ll}\p{Lt}\u0295])+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s+\Z",
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
)
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_GPT4O = _cased(THREE_DIGITS, ending=f"(?:{CONTRACTION})?")
# Threes counted from a number's end. Looking ahead to it from every group would take quadratic time.
_THOUSANDS = r"(?<!\p{N})\p{N}{1,3}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"

# Any vocabulary may be trained for any family, so a way of cutting has all of llama.cpp's names for it.
_TABLE = {
    "gpt-2 phi-2 mpt olmo a.x-4.0 exaone4 gigachat granite-docling jais mellum modern-bert trillion": Pretokenizer(
        (GPT2,)
    ),
    "starcoder refact smollm command-r codeshell exaone mellum2 minerva-7b": Pretokenizer((DIGIT, GPT2)),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "bloom gpt3-finnish poro-chat": Pretokenizer((_BLOOM,)),
    "viking": Pretokenizer((_BLOOM, DIGIT)),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
    "deepseek-llm": Pretokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Pretokenizer(_DEEPSEEK_V3),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 jina-v5-nano lfm2 midm-2.0": Pretokenizer(
        _gpt4(THREE_DIGITS), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Pretokenizer(_gpt4(THREE_DIGITS)),
    "glm4 glm5": Pretokenizer(_gpt4(THREE_DIGITS), whole_words=True),
    "minicpm5": Pretokenizer((THREE_DIGITS, *_gpt4(THREE_DIGITS)), whole_words=True),
    "qwen2 deepseek-r1-qwen bailingmoe bailingmoe2 domyn-edge f2llmv2 grok-2 hunyuan kormo llada-moe megrez "
    "solar-open stablelm2": Pretokenizer(_gpt4(DIGIT)),
    "qwen35": Pretokenizer(_gpt4(DIGIT, letter=r"\p{L}\p{M}")),
    "seed-coder": Pretokenizer(_gpt4(DIGIT, line_ends="")),
    "ufakzeka": Pretokenizer(_gpt4(DIGIT, contraction=False)),
    "tekken pixtral": Pretokenizer(_cased(DIGIT), whole_words=True, add_bos=True),
    "tekken-num3": Pretokenizer(_cased(_THOUSANDS), whole_words=True, add_bos=True),
    "gpt-4o kanana2 llama4 minimax-m2 talkie": Pretokenizer(_GPT4O),
    "inkling2": Pretokenizer(_GPT4O, whole_words=True),
}
PRETOKENIZERS = {name: pretokenizer for names, pretokenizer in _TABLE.items() for name in names.split()}

# Files from before May 2024 name no pre-tokenizer. The vocabularies of that time are known by the CRC-32 of their first
# merges, which a finetune that adds tokens leaves alone.
_FIRST_MERGES = 20_000
_BY_MERGES = {
    0x03D01398: "llama-bpe",
    0x2E0C3BE6: "qwen2",
    0x5E9DBBBE: "deepseek-coder",
    0x44DC8C29: "deepseek-llm",
    0xDBDB0532: "gpt-2",
    0x038E115D: "mpt",
    0x2AB1F69D: "starcoder",
    0xB4CA6CB9: "refact",
    0xF59F411E: "smollm",
    0x48B7795D: "command-r",
    0x6EBA965D: "falcon",
}


def find_pretokenizer(name: str, merges: Sequence[str]) -> Pretokenizer:
    if name in ("", "default"):  # the second is what a converter writes when it does not know
        name = _BY_MERGES.get(zlib.crc32("\n".join(merges[:_FIRST_MERGES]).encode(errors="replace")), name)
    if not name:
        raise ModelError(
            "the file does not say how to cut text into words (tokenizer.ggml.pre), and a guess would spoil its "
            "answers; get a newer GGUF, run the original repository by its Hugging Face name, or add the name with "
            "`gguf-new-metadata --pre-tokenizer NAME`"
        )
    if name not in PRETOKENIZERS:
        raise ModelError(
            f"the pre-tokenizer {name[:80]!r} (tokenizer.ggml.pre) is not supported, and another would cut text "
            "wrongly; a newer minillm may have it"
        )
    return PRETOKENIZERS[name]
