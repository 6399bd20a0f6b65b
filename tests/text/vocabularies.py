"""Small vocabularies of each kind, and texts that try their edges. tools/record_tokenizers.py gives both to llama.cpp.

A vocabulary holds every short run of characters in the texts, merged in a shuffled order. So a word cut one character
away from where llama.cpp cuts it gives other ids.
"""

import functools
import json
import random
import zlib

import gguf
import numpy as np

from minillm.files.metadata import Metadata
from minillm.text.tokenizer import Tokenizer
from minillm.text.tokenizer.merging import BYTE_LETTERS
from minillm.text.tokenizer.pretokenizers import PRETOKENIZERS

NAMES = ["spm", "spm-unprefixed", "phi-3", "gemma4", *sorted(PRETOKENIZERS)]

CONTROL = ["<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|end|>", "<|user|>", "<|tool_response>"]
# Some overlap, so that the order in which they are found matters.
USER_DEFINED = ["<think>", "</think>", "<tool_call>", "|>|>", "ab<", "<think>ab", "\t\t"]
# What converters leave as ordinary tokens, though they are not.
MISLABELLED = ["<|eot_id|>", "<fim_prefix>", "<|file_sep|>"]

FRAGMENTS = [
    *CONTROL,
    *USER_DEFINED,
    *MISLABELLED,
    *["ab", "Hello", "WORLD", "camelCase", "HTTPServer", "é", "É", "ßİ", "ǅ", "ʰ", "e\u0301", "\u0301"],
    *["नमस्ते", "привет", "Мир", "你好", "한국", "カナ", "🦙", "👩\u200d🚀"],
    *["'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "'ſ", "'", "’s"],
    *["1", "23", "456", "7890", "½", "٣٤", "Ⅷ", ".", ",", "...", "!?", "/", "//", *"-_$+`~^|<>。€▁"],
    *[" "] * 12,
    *["  ", "    ", "\n", "\n", "\n\n", "\r\n", "\r", "\t", "\v", "\x1c", "\x00", "\x7f", "\x85", "\xa0", "\xad"],
    *["\u2003", "\u2028", "\u3000", "\u200b", "\ufeff", "\ufffd", "\ue000", "\U0010ffff", "<unk>", "<0x41>"],
]


def random_text(generator, most=40):
    return "".join(generator.choice(FRAGMENTS) for _ in range(generator.randrange(1, most)))


_generator = random.Random(1)
TEXTS = [
    *["", " ", "\n", "a</s>b", "<s> a", "<|user|>\n  Hi<|end|> \t\tx<|endoftext|> y", "x<think>ab<think>"],
    *["I'M sure it's DON'T we'Ll", "1234567 12,345.678901", "a  b   c \n \n  d\r\n\r\n", "path/\n/to.\n\n/x"],
    *["JSONParser getHTTPCode éÉé ÉÉ", "cafe\u0301 \u0301x.\u0301", "你好\u3000世界 한국", "a `b` $c ~d", "\n" * 9],
    *(random_text(_generator) for _ in range(40)),
]


@functools.cache
def fields(name):
    """The metadata of a vocabulary, by key."""
    model = {"gemma4": "gemma4"}.get(name, "gpt2" if name in PRETOKENIZERS else "llama")
    if model == "gpt2":
        texts = [text.encode().decode("latin-1").translate(BYTE_LETTERS) for text in TEXTS]
        first = dict.fromkeys(BYTE_LETTERS, gguf.TokenType.NORMAL)
    else:
        texts = [text.replace(" ", "▁").translate({0: None, 0x1F999: None}) for text in TEXTS]  # Left to bytes.
        first = {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    runs = {text[start : start + size] for text in texts for size in range(1, 5) for start in range(len(text))}
    # Most characters are never joined to a space after them, as in real vocabularies.
    runs = {run for run in runs if run.strip("▁") == "" or "▁" not in run.replace(">▁", "").lstrip("▁")}
    runs = sorted(runs, key=lambda run: (zlib.crc32(run.encode()), run))
    kinds = {"<unk>": gguf.TokenType.UNKNOWN}
    # Only Gemma 4 has the last control token.
    kinds |= dict.fromkeys(CONTROL if model == "gemma4" else CONTROL[:-1], gguf.TokenType.CONTROL)
    kinds |= first | dict.fromkeys(USER_DEFINED, gguf.TokenType.USER_DEFINED)
    kinds |= {token: gguf.TokenType.NORMAL for token in MISLABELLED + runs if token not in kinds}
    values = {"model": model, "tokens": list(kinds), "token_type": np.array(list(kinds.values()), np.int32)}
    values |= {"bos_token_id": 1, "eos_token_id": 3}
    if model == "llama":
        values["scores"] = np.array([-(number % 97) for number in range(len(kinds))], np.float32)  # With ties.
        values["add_space_prefix"] = name != "spm-unprefixed"
    else:
        # A third of the runs are never merged into, so that only a whole-word hit gives them.
        values["merges"] = [f"{run[:i]} {run[i:]}" for n, run in enumerate(runs) if n % 3 for i in range(1, len(run))]
        values |= {"add_bos_token": False} if model == "gemma4" else {"pre": name}
    return {"general.name": name} | {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def make_tokenizer(name, /, **changes):
    """A change of None removes the key."""
    values = fields(name) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer(Metadata({key: value for key, value in values.items() if value is not None}))


def write_vocabulary(path, name):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in fields(name).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        else:
            value = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def checksum(value):
    return f"{zlib.crc32(json.dumps(value).encode()):08x}"


def observe(tokenizer):
    """What is recorded of a tokenizer, ours or llama.cpp's."""
    ids = [[tokenizer.encode(text, special=special) for special in (False, True)] for text in TEXTS]
    pieces = [tokenizer.piece(token, special).hex() for token in range(len(tokenizer)) for special in (False, True)]
    return {
        "ids": " ".join(map(checksum, ids)),
        "pieces": checksum(pieces),
        "ends": sorted(tokenizer.end_ids),
        "start": tokenizer.encode("", bos=True),
    }
