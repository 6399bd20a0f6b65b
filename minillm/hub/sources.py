"""Turns what a user calls a model (a file, a folder or a Hugging Face name) into a local GGUF file."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from minillm.errors import ModelError
from minillm.files.gguf import shard_names
from minillm.hub.checkpoint import read_json, weight_files
from minillm.hub.conversions import CONVERTED_TYPES, converted, converted_type
from minillm.hub.repository import Repository, UnreachableError

DEFAULT_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0")  # in order of preference
_HUB_NAME = re.compile(
    r"(?P<host>(https?://)?(hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)/?(:(?P<quant>.+))?", re.ASCII
)
_FILE_LINK = re.compile(  # as a browser shows it, or the page's download button gives it
    r"(https://(?:hf|huggingface)\.co/[^/]+/[^/]+)/(?:blob|resolve)/main/([^?]+\.gguf)(?:\?download=true)?"
)
_NOT_MODELS = re.compile(r"mmproj|imatrix\.gguf$|(^|/)(imatrix|\.|(mtp|eagle3|dflash|dspark)[-_./])", re.IGNORECASE)
# A draft for speculation if other models lie beside it. Whole models that keep their draft layers have MTP in capitals.
_MAYBE_DRAFT = re.compile(r"[-_.](mtp|(?i:eagle3|dflash|dspark))[-_.]")
_SETTINGS_FILES = """config.json generation_config.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja chat_template.json tokenizer.model tokenizer.json model.safetensors.index.json"""
_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")

Kind = Literal["model", "safetensors", "adapter"]


def resolve(source: str | os.PathLike[str]) -> Path:
    """Download and convert as needed. What is already cached is used without the network."""
    path, name, quant = locate(source)
    return converted(path, quant, name) if path.is_dir() else path


def locate(source: str | os.PathLike[str], *, safetensors: bool = False) -> tuple[Path, str, str | None]:
    """A GGUF file or a safetensors folder, the model's name, and the quant asked for. `safetensors` prefers those."""
    return _locate(source, "safetensors" if safetensors else "model")


def locate_adapter(source: str | os.PathLike[str]) -> Path:
    """A GGUF file or a PEFT folder, named as a model would be."""
    return _locate(source, "adapter")[0]


def _locate(source: str | os.PathLike[str], kind: Kind) -> tuple[Path, str, str | None]:
    text, noun = os.fspath(source), "adapter" if kind == "adapter" else "model"
    if not text:
        raise ModelError(f"the {noun}'s name is empty")
    stem, _, tag = text.rpartition(":")
    path = Path(os.path.expanduser(text))
    settings = _PEFT_FILES[0] if kind == "adapter" else "config.json"
    if path.suffix == ".safetensors" and path.exists() and path.with_name(settings).exists():
        path = path.parent
    if path.is_dir():
        return _in_folder(path, None, kind)
    if path.exists():
        return path, path.stem, None
    if stem and os.path.isdir(folder := os.path.expanduser(stem)):
        return _in_folder(Path(folder), _quant(tag), kind)
    link = _FILE_LINK.fullmatch(text)
    named = _HUB_NAME.fullmatch(link.expand(r"\1:\2") if link else text) if isinstance(source, str) else None
    if not named or (named["repository"].lower().endswith(".gguf") and not named["host"]):
        folder = "PEFT" if kind == "adapter" else "model"
        raise ModelError(
            f"{text} does not exist; give a GGUF file, a {folder} folder, or a Hugging Face user/repo[:QUANT]"
        )
    quant = _quant(named["quant"])
    return _on_hub(Repository(named["repository"]), quant, kind), named["repository"], quant


def _quant(tag: str | None) -> str | None:
    """Ollama and Docker call the default `latest`."""
    return None if not tag or tag.lower() == "latest" else tag


def _in_folder(folder: Path, quant: str | None, kind: Kind) -> tuple[Path, str, str | None]:
    name = folder.resolve().name
    files = [path.name for path in folder.iterdir()]
    models = _gguf_models(files, quant)
    has_safetensors = "config.json" in files and any(file.endswith(".safetensors") for file in files)
    if kind == "adapter":
        if _is_peft(files, models, quant, str(folder)):
            return folder, name, quant
    elif has_safetensors and (kind == "safetensors" or not quant or not _matching(models, quant)):
        return folder, name, quant
    elif _PEFT_FILES[0] in files and not models:
        raise _adapter_as_model(str(folder))
    return folder / _choose(models, quant, str(folder)), name, quant


def _on_hub(repository: Repository, quant: str | None, kind: Kind) -> Path:
    wanted, current = quant or repository.default_file or DEFAULT_QUANTS[0], repository.current_snapshots()
    for snapshot in current:
        if cached := _in_snapshot(snapshot, wanted, quant, kind):
            return cached
    try:
        sizes = repository.list_files()
    except UnreachableError:
        # Another quant than the default, or an older revision, will do only when the hub cannot be asked.
        for snapshot in dict.fromkeys([*current, *repository.snapshots()]):
            cached = _in_snapshot(snapshot, wanted, quant, kind)
            if not (cached or quant or kind == "safetensors"):
                with suppress(ModelError):
                    cached = snapshot / _choose(_whole_models(snapshot, None), None, repository.name)
            if cached:
                repository.warn_if_stale(snapshot)
                return cached
        raise
    models = _gguf_models(sizes, quant)
    has_safetensors = "model.safetensors" in sizes or "model.safetensors.index.json" in sizes
    if kind == "adapter":
        if _is_peft(sizes, models, quant, repository.name):
            return _download_peft(repository, sizes)
    elif _PEFT_FILES[0] in sizes and not (models or has_safetensors):
        raise _adapter_as_model(repository.name)
    elif kind == "safetensors" and not has_safetensors:
        raise ModelError(f"{repository.name} has no safetensors weights to convert; a GGUF repository runs as it is")
    elif has_safetensors and (
        kind == "safetensors" or not models or (quant and not _matching(models, quant) and _convertible(quant))
    ):
        converted_type(quant, repository.name)
        return _download_safetensors(repository, sizes)
    chosen = _choose(models, quant, repository.name)
    snapshot = repository.download(shard_names(chosen), sizes)
    if not quant:
        repository.default_file = chosen
    return snapshot / chosen


def _in_snapshot(snapshot: Path, wanted_gguf: str, quant: str | None, kind: Kind) -> Path | None:
    if kind == "adapter" and not quant and all((snapshot / name).exists() for name in _PEFT_FILES):
        return snapshot
    if kind != "safetensors" and len(matches := _matching(_whole_models(snapshot, wanted_gguf), wanted_gguf)) == 1:
        return snapshot / matches[0]
    # Weights are downloaded last, so with them the folder is complete.
    has_tokenizer = any((snapshot / name).exists() for name in ("tokenizer.json", "tokenizer.model"))
    whole = has_tokenizer and all(path.exists() for path in [snapshot / "config.json", *weight_files(snapshot)])
    return snapshot if whole and kind != "adapter" and (not quant or _convertible(quant)) else None


def _download_safetensors(repository: Repository, sizes: dict[str, int]) -> Path:
    from minillm.hub.convert import check_config

    check_config(read_json(repository.download(["config.json"], sizes) / "config.json"), repository.name)
    snapshot = repository.download([name for name in _SETTINGS_FILES.split() if name in sizes], sizes)
    return repository.download([path.name for path in weight_files(snapshot)], sizes)


def _is_peft(files: Collection[str], ggufs: list[str], quant: str | None, source: str) -> bool:
    """PEFT's files come first, since the GGUF files beside them are often whole merged models."""
    if not ggufs and _PEFT_FILES[0] not in files:
        raise ModelError(f"{source} holds neither a GGUF adapter nor PEFT's {_PEFT_FILES[0]}")
    return _PEFT_FILES[0] in files and not (quant and ggufs)


def _download_peft(repository: Repository, sizes: dict[str, int]) -> Path:
    from minillm.hub.peft import check_adapter_config

    config, weights = _PEFT_FILES
    check_adapter_config(read_json(repository.download([config], sizes) / config), repository.name)
    return repository.download([weights], sizes)


def _adapter_as_model(source: str) -> ModelError:
    return ModelError(f"{source} is a LoRA adapter; run its base model, and give this with --lora")


def _convertible(quant: str) -> bool:
    return quant.upper() in CONVERTED_TYPES


def _gguf_models(files: Collection[str], wanted: str | None) -> list[str]:
    """The first file of each model. One that is wanted by its whole name is never taken for a draft."""
    firsts = sorted({shard_names(name)[0] for name in files if name.lower().endswith(".gguf")})
    models = [name for name in firsts if name == wanted or not _NOT_MODELS.search(name)]
    return [name for name in models if name == wanted or not _MAYBE_DRAFT.search(name)] or models


def _whole_models(snapshot: Path, wanted: str | None) -> list[str]:
    models = _gguf_models([path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")], wanted)
    return [model for model in models if all((snapshot / name).exists() for name in shard_names(model))]


def _matching(models: list[str], quant: str) -> list[str]:
    """Q4_0 is not Q4_0_4_4, nor F16 BF16. Where several names hold the quant, one that ends with it is meant."""
    word = rf"(?i)(?<![a-z0-9]){re.escape(quant)}"
    for pattern in (rf"(?i)^{re.escape(quant)}$", rf"{word}(-\d+-of-\d+)?\.gguf$", rf"{word}([-./]|$)"):
        if matches := [model for model in models if re.search(pattern, model)]:
            return matches
    return []


def _choose(models: list[str], quant: str | None, source: str) -> str:
    if not models:
        raise ModelError(f"{source} holds neither a GGUF model nor safetensors weights with a config.json")
    preferred = (found for wanted in ([quant] if quant else DEFAULT_QUANTS) if (found := _matching(models, wanted)))
    matches = next(preferred, [] if quant else models)
    if len(matches) == 1:
        return matches[0]
    problem = "several models that fit" if matches else f"no {quant} model"
    listed = matches or models
    choices = ", ".join(listed[:30]) + (", ..." if listed[30:] else "")
    raise ModelError(f"{source} has {problem}; add :QUANT or :FILE to choose among {choices}")
