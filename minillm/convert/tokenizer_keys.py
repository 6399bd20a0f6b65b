"""Turns a Hugging Face folder's tokenizer files into GGUF's `tokenizer.*` keys."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import TokenType

from minillm.convert.checkpoint import TEMPLATES, read_json
from minillm.convert.encoder_tokens import Token, encoder_vocabulary, frame_keys, steps_of
from minillm.errors import ModelError
from minillm.files.gguf import identify
from minillm.text.files import read_text

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED_LETTERS = "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba"  # how DeepSeek's long list of them starts
# GGUF has only a name for the way text is cut into words. These are the steps in tokenizer.json that each stands for.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
    (_CASED_WORDS.replace("|", f"{_CONTRACTION}?|") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "gpt-4o",
    (rf"{_CONTRACTION}|{_LEAD}" + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES,): "qwen35",
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
        r"""[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*""" + _SPACES,
    ): "deepseek-v3",
    (
        r"[\r\n]",
        _CASED_LETTERS,
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        "Digits",
    ): "deepseek-llm",
}
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_NEVER_MERGED = -1e9
# Gemma 4 marks these as special, but they part its reasoning and tool calls from the answer, so they must be shown.
_GEMMA4_MARKERS = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'


def tokenizer_keys(
    folder: Path, size: int, config: dict[str, Any], scheme: str = "", pools: bool = False
) -> dict[str, Any]:
    """The keys for a model with `size` rows of embeddings. `scheme` is its recipe's `tokenizer`."""
    description = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    pieces = encoder_vocabulary(folder, description, settings) if scheme == "bert" else None
    tokens, keys = pieces or _base_vocabulary(folder, description, scheme)
    tokens |= _added_tokens(folder, description, settings, tokens)
    if keys["model"] == "gemma4":
        shown, settings["add_bos_token"] = _GEMMA4_MARKERS.split(), True  # it needs one, whatever its files say
        tokens |= {at: Token(token.text, TokenType.USER_DEFINED) for at, token in tokens.items() if token.text in shown}
    # Ids past the embeddings cannot be run, and rows past the vocabulary are padding.
    rows = [tokens.get(index) or Token(f"[PAD{index}]", TokenType.UNUSED, _NEVER_MERGED) for index in range(size)]
    keys["tokens"] = [token.text for token in rows]
    keys["token_type"] = [int(token.type) for token in rows]
    if keys["model"] in ("llama", "t5"):
        keys["scores"] = [token.score for token in rows]
    if keys["model"] == "llama" and settings.get("add_prefix_space") is not None:
        keys["add_space_prefix"] = bool(settings["add_prefix_space"])
    ids = {token.text: index for index, token in enumerate(rows)}
    keys = _special_ids(folder, ids, settings, config) | keys
    default_bos = _starts_with_token(description.get("post_processor")) if description else True
    stated_bos = settings.get("add_bos_token")
    keys["add_bos_token"] = "bos_token_id" in keys and bool(default_bos if stated_bos is None else stated_bos)
    if pools:
        keys["add_eos_token"] = bool(settings.get("add_eos_token", scheme == "bert"))
        keys |= frame_keys(description.get("post_processor"), ids)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_template(folder, settings)


def _base_vocabulary(folder: Path, description: dict[str, Any], scheme: str) -> tuple[dict[int, Token], dict[str, Any]]:
    steps = steps_of(description.get("pre_tokenizer"), "pretokenizers")
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if not byte_level and not (scheme and description) and (folder / "tokenizer.model").exists():
        return _sentencepiece(folder / "tokenizer.model")
    if not description:
        raise ModelError(f"{folder} has neither tokenizer.json nor tokenizer.model")
    model = description["model"]
    if "merges" not in model or not (byte_level or model.get("byte_fallback")):
        raise ModelError(
            f"{folder} has a {model.get('type')!r} tokenizer; minillm converts byte-level and SentencePiece BPE"
        )
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    written = [" ".join(pair) for pair in merges]
    if byte_level:
        keys: dict[str, Any] = {"model": "gpt2", "pre": _pre_tokenizer_name(steps, model), "merges": written}
        if {"type": "NFC"} in steps_of(description.get("normalizer"), "normalizers"):
            keys["normalizer.nfc"] = True
        return {index: Token(text) for text, index in model["vocab"].items()}, keys
    # SentencePiece merges the pair whose result scores highest, so a token's score is minus its first merge's rank.
    scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
    types = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | {model.get("unk_token"): TokenType.UNKNOWN}
    tokens = {
        index: Token(text, types.get(text, TokenType.NORMAL), scores.get(text, _NEVER_MERGED))
        for text, index in model["vocab"].items()
    }
    if scheme == "gemma4":
        return tokens, {"model": scheme, "merges": written, "add_space_prefix": False}
    steps += steps_of(description.get("normalizer"), "normalizers")
    prefixed = any(
        step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps
    )
    return tokens, {"model": "llama", "pre": "default", "add_space_prefix": prefixed}


def _pre_tokenizer_name(steps: list[dict[str, Any]], model: dict[str, Any]) -> str:
    cuts = tuple(
        step["pattern"].get("Regex") if step["type"] == "Split" else step["type"]
        for step in steps
        if step.get("use_regex", True)
    )
    # Some files hold line ends as they are, and others escape them.
    cuts = tuple(cut and cut.replace("\r", r"\r").replace("\n", r"\n") for cut in cuts)
    cuts = tuple(_CASED_LETTERS if cut and cut.startswith(_CASED_LETTERS) else cut for cut in cuts)
    unusual = any(step.get("add_prefix_space") or step.get("individual_digits") is False for step in steps)
    if unusual or cuts not in _PRE_TOKENIZERS:
        raise ModelError("this model's pre-tokenizer is not one that minillm can convert; download a GGUF of the model")
    name = _PRE_TOKENIZERS[cuts]
    return "smaug-bpe" if name == "llama-bpe" and not model.get("ignore_merges") else name


def _sentencepiece(path: Path) -> tuple[dict[int, Token], dict[str, Any]]:
    """Field numbers are those of sentencepiece_model.proto, whose piece types GGUF shares."""
    try:
        fields = list(_protobuf_fields(path.read_bytes()))
        pieces = [dict(_protobuf_fields(value)) for number, value in fields if number == 1]
        tokens = [
            Token(piece[1].decode(), piece.get(3, TokenType.NORMAL), *struct.unpack("<f", piece.get(2, bytes(4))))
            for piece in pieces
        ]
        trainer, normalizer = (dict(_protobuf_fields(dict(fields)[number])) for number in (2, 3))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error):
        raise ModelError(f"{path} is not a SentencePiece model: {identify(path) or 'it is damaged'}") from None
    model_type, bpe, add_dummy_prefix = 3, 2, 3
    if trainer.get(model_type) != bpe:
        raise ModelError(f"{path} is not a BPE model, the only kind of SentencePiece that minillm runs")
    keys = {"model": "llama", "pre": "default", "add_space_prefix": bool(normalizer.get(add_dummy_prefix, True))}
    return dict(enumerate(tokens)), keys


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value |= (message[at] & 0x7F) << shift
            at += 1
            if message[at - 1] < 0x80:
                return value
        raise ValueError

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            at += size
            yield number, message[at - size : at]


def _added_tokens(
    folder: Path, description: dict[str, Any], settings: dict[str, Any], base: dict[int, Token]
) -> dict[int, Token]:
    entries = {index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()}
    entries |= {entry["id"]: entry for entry in description.get("added_tokens", [])}
    entries |= {int(index): entry for index, entry in settings.get("added_tokens_decoder", {}).items()}
    added = {}
    for index, entry in entries.items():
        text, known = entry["content"], base.get(index)
        if known and known.text == text and known.type in (TokenType.UNKNOWN, TokenType.CONTROL):
            continue
        # Publishers often forget to mark a turn's delimiters as special.
        if entry.get("special") or re.fullmatch(r"<[|｜].*[|｜]>", text):
            added[index] = Token(text, TokenType.CONTROL)
        else:
            added[index] = Token(text.replace("▁", " "), TokenType.USER_DEFINED)
    return added


def _special_ids(folder: Path, ids: dict[str, int], settings: dict[str, Any], config: dict[str, Any]) -> dict[str, int]:
    def listed(source: dict[str, Any], role: str) -> list[int]:
        value: Any = source.get(f"{role}_token_id")
        return [index for index in (value if isinstance(value, list) else [value]) if index in ids.values()]

    keys = {}
    for role, key in _SPECIAL_KEYS.items():
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        if found := [ids[text]] if text in ids else listed(config, role):
            keys[f"{key}_token_id"] = found[0]
    # GGUF has room for two more tokens that end generation.
    ends = listed(read_json(folder / "generation_config.json"), "eos") + listed(config, "eos")
    others = [index for index in dict.fromkeys(ends) if index != keys.get("eos_token_id")]
    return keys | dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))


def _starts_with_token(post_processor: dict[str, Any] | None) -> bool:
    templates = [step["single"] for step in steps_of(post_processor, "processors") if "single" in step]
    return any("SpecialToken" in template[0] for template in templates)


def _chat_template(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    path = folder / "chat_template.jinja"
    stated = read_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template")
    template = read_text(path) if path.exists() else stated
    named = template if isinstance(template, list) else [{"name": "default", "template": template}]
    others = sorted(folder.glob(f"{TEMPLATES}/[!.]*.jinja"))
    named = named + [{"name": each.stem, "template": read_text(each)} for each in others]
    return {
        f"tokenizer.chat_template.{entry['name']}".removesuffix(".default"): entry["template"]
        for entry in named
        if entry["template"]
    }
