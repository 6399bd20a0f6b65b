"""A model that a server offers, and which of them a client means by a name."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from minillm.arch import read_spec
from minillm.convert.checkpoint import read_json
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.hub import library
from minillm.runtime.model_file import Purpose

_SIZE = r"(?<![a-z])[ae]?\d+(?:\.\d+)?[bm](?![a-z\d])"  # 135m, 1.7b, and Gemma's e2b
_WORD = re.compile(rf"{_SIZE}|[a-z]+|\d+(?:\.\d+)?")


class Offer(NamedTuple):
    name: str
    path: Callable[[], Path]  # converts if it must, and never downloads
    file: Path | None  # None until it is converted
    quant: str = ""
    checkpoint: Path | None = None  # that it is converted from
    is_default: bool = False  # among the quants of one model

    @classmethod
    def of(cls, model: library.LocalModel) -> "Offer":
        file, checkpoint = (next(iter(paths), None) for paths in (model.files, model.checkpoints))
        return cls(model.name, model.path, file, model.quant, checkpoint, model.is_default)

    @property
    def size(self) -> int:
        return library.total_size(filter(None, [self.file]))

    @property
    def modified(self) -> float:
        return self.file.stat().st_mtime if self.file and self.file.exists() else 0

    @property
    def purpose(self) -> Purpose | None:
        """None if its file cannot be read."""
        return _purpose(self.file, self.checkpoint, self.modified)


@lru_cache(256)
def _purpose(file: Path | None, checkpoint: Path | None, modified: float) -> Purpose | None:
    with suppress(ModelError, OSError):
        if file:
            pools, pooling = False, read_spec(read_gguf(file)).pooling
        else:
            from minillm.convert.model_keys import describe

            assert checkpoint
            pools = (checkpoint / "modules.json").exists()
            pooling = describe(read_json(checkpoint / "config.json"), str(checkpoint), pools).spec.pooling
        return "reranking" if pooling and pooling.labels else "embedding" if pooling or pools else "generation"
    return None


def called(name: str, offers: Sequence[Offer]) -> list[Offer]:
    """Those that have the name; or else have it as a part of theirs; or else would have it in Ollama's library."""
    part = name.lower().removesuffix(":latest").removeprefix("hf.co/")
    return (
        [offer for offer in offers if offer.name.lower() == part]
        or [offer for offer in offers if part in offer.name.lower()]
        or [offer for offer in offers if _ollama_would_say(part, offer.name)]
    )


def one_of_each(offers: list[Offer]) -> list[Offer]:
    """A model's default quant stands for its others."""
    stems = {offer.name.rpartition(":")[0] for offer in offers if offer.is_default}
    return [offer for offer in offers if offer.is_default or offer.name.rpartition(":")[0] not in stems]


def _ollama_would_say(wanted: str, name: str) -> bool:
    """`llama3.2:1b` is Llama-3.2-1B-Instruct. A size follows the family at once, so `qwen3:4b` is not Qwen3-VL-4B."""
    family, _, tag = wanted[:200].partition(":")
    parts = tag.split("-") if tag else []
    if parts and re.fullmatch(_SIZE, parts[0]):
        family += f"-{parts.pop(0)}"
    is_name = "/" not in family and _WORD.match(family)
    return bool(is_name) and all(_words(part) in _words(name) for part in (family, *parts))


def _words(name: str) -> str:
    return f" {' '.join(word.removesuffix('.0') for word in _WORD.findall(name.lower()))} "
