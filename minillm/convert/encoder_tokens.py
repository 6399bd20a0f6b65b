"""The `tokenizer.ggml.*` keys of models that embed or rank: WordPiece, Unigram, and the tokens around a text."""

from base64 import b64decode
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from minillm.convert.checkpoint import read_json
from minillm.errors import ModelError
from minillm.text.files import read_text
from minillm.text.tokenizer.vocabulary import SPACE

_BERT_TOKENS = {"bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_USUAL_WORDPIECE = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_USUAL_WORDPIECE |= dict.fromkeys(("clean_text", "handle_chinese_chars", "tokenize_chinese_chars"), True)


class Token(NamedTuple):
    text: str
    type: int = TokenType.NORMAL
    score: float = 0.0


Vocabulary = tuple[dict[int, Token], dict[str, Any]]


def steps_of(stage: dict[str, Any] | None, sequence_key: str) -> list[dict[str, Any]]:
    """A stage is nothing, one step, or a sequence of steps."""
    return list(stage.get(sequence_key, [stage])) if stage else []


def encoder_vocabulary(folder: Path, description: dict[str, Any], settings: dict[str, Any]) -> Vocabulary | None:
    """None for RoBERTa's, which is a decoder's kind. `description` is tokenizer.json."""
    if "merges" in description.get("model", {}):
        return None
    steps = steps_of(description.get("normalizer"), "normalizers")
    steps += steps_of(description.get("pre_tokenizer"), "pretokenizers")
    lowered = read_json(folder / "sentence_bert_config.json").get("do_lower_case")
    if not description and (folder / "vocab.txt").exists():
        if not (kind := settings.get("tokenizer_class") or "BertTokenizer").startswith("BertTokenizer"):
            raise _unusual(kind)
        texts = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
        return _wordpiece(dict(enumerate(texts)), settings, lowered)
    if not description:
        raise ModelError(f"{folder} has neither tokenizer.json nor vocab.txt")
    model, kinds = description["model"], [step["type"] for step in steps]
    if kinds == ["BertNormalizer", "BertPreTokenizer"] and isinstance(model["vocab"], dict):
        return _wordpiece({at: text for text, at in model["vocab"].items()}, model | steps[0] | settings, lowered)
    # Runs of spaces need no step of their own, since words are cut at them.
    steps = [step for step in steps if step["type"] not in ("WhitespaceSplit", "Strip") and not _joins_spaces(step)]
    if [step["type"] for step in steps] not in (["Precompiled", "Metaspace"], ["Metaspace"]) or "unk_id" not in model:
        raise _unusual(", ".join(kinds))
    if lowered or model.get("byte_fallback") or steps[-1].get("prepend_scheme") == "never":
        raise _unusual("Unigram with do_lower_case or byte_fallback, or with no leading space")
    tokens = {at: Token(text, score=float(score)) for at, (text, score) in enumerate(model["vocab"])}
    tokens[model["unk_id"]] = Token(tokens[model["unk_id"]].text, TokenType.UNKNOWN)
    keys = {"model": "t5", "pre": "default", "add_space_prefix": True, "remove_extra_whitespaces": True}
    rules = {"precompiled_charsmap": b64decode(steps[-2]["precompiled_charsmap"])} if steps[:-1] else {}
    return tokens, keys | rules | {"unknown_token_id": model["unk_id"]}


def _joins_spaces(step: dict[str, Any]) -> bool:
    return step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"} and step["content"] in (" ", SPACE)


def _wordpiece(texts: dict[int, str], settings: dict[str, Any], lowered: bool | None) -> Vocabulary:
    """GGUF marks the piece that starts a word, where WordPiece marks the others."""
    for key, usual in _USUAL_WORDPIECE.items():
        if settings.get(key, usual) != usual:
            raise _unusual(f"{key} is {settings[key]}")
    tokens = {at: Token(text[2:] if text.startswith("##") else SPACE + text) for at, text in texts.items()}
    named = {role: at for at, text in texts.items() for role, usual in _BERT_TOKENS.items() if text == usual}
    tokens |= {at: Token(texts[at], TokenType.CONTROL) for at in named.values()}
    lowercase = bool(settings.get("do_lower_case", settings.get("lowercase", True)))
    strip = settings.get("strip_accents")
    keys = {"model": "bert", "pre": "default", "normalizer.lowercase": lowercase or bool(lowered)}
    keys["normalizer.strip_accents"] = lowercase if strip is None else bool(strip)
    roles = {"bos": "bos", "eos": "eos", "seperator": "eos", "unknown": "unk"}
    return tokens, keys | {f"{key}_token_id": named[role] for key, role in roles.items() if role in named}


def frame_keys(post_processor: dict[str, Any] | None, ids: dict[str, int]) -> dict[str, Any]:
    """The tokens that go around a text. They need not be those that the other files call BOS and EOS."""
    for step in steps_of(post_processor, "processors"):
        if "cls" in step:
            before, after, doubled = step["cls"][:1], step["sep"][:1], step["type"] == "RobertaProcessing"
        elif "single" in step:
            single = [part.get("SpecialToken", {}).get("id") for part in step["single"]]
            before, after = single[: single.index(None)], single[single.index(None) + 1 :]
            doubled = len(step["pair"]) > 2 + len(before) + 2 * len(after)
        else:
            continue
        if max(len(before), len(after)) > 1:
            raise _unusual("several tokens on one side of a text")
        ends = {"bos": before, "eos": after, "seperator": after}
        flags = {"add_bos_token": bool(before), "add_eos_token": bool(after), "add_sep_token": doubled and bool(after)}
        return flags | {f"{role}_token_id": ids[text] for role, texts in ends.items() for text in texts}
    return {}


def _unusual(what: str) -> ModelError:
    return ModelError(f"this model's tokenizer ({what:.120}) is not one that minillm can convert")
