"""Turns what a user calls a model (a file, a folder, a Hugging Face name or part of one) into a local GGUF file."""

import os
import re
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

from minillm.convert.checkpoint import module_files, read_json, weight_files
from minillm.errors import MinillmError, ModelError
from minillm.files.gguf import read_gguf, shard_names
from minillm.hub.contents import (
    DEFAULT_QUANTS,
    SETTINGS_FILES,
    choose,
    gguf_models,
    head_files,
    is_whole_checkpoint,
    matching,
    whole_models,
)
from minillm.hub.conversions import CONVERTED_TYPES, conversions, converted, converted_type
from minillm.hub.library import find, mark_used, named
from minillm.hub.ollama import SCHEME, WeightsPath
from minillm.hub.projectors import projector_files
from minillm.hub.removal import remove_unfinished
from minillm.hub.repository import NotOnHubError, Repository, UnreachableError

_HUB_NAME = re.compile(
    r"(?P<host>(https?://)?(hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)/?(:(?P<quant>.+))?", re.ASCII
)
_FILE_LINK = re.compile(  # as a browser shows it, or the page's download button gives it
    r"(https://(?:hf|huggingface)\.co/[^/]+/[^/]+)/(?:blob|resolve)/main/([^?]+\.gguf)(?:\?download=true)?"
)
_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")

Kind = Literal["model", "safetensors", "adapter"]


def resolve(source: str | os.PathLike[str], *, update: bool = False) -> Path:
    """Download and convert as needed. What is already cached is used without the network, unless to `update` it."""
    if isinstance(source, WeightsPath):  # the server resolves a name long before it loads the model
        return source
    path, name, quant = locate(source, "model", update)
    path = converted(path, quant, name) if path.is_dir() else path
    return path if os.path.isfile(source) else mark_used(path)


def full_name(source: str | os.PathLike[str]) -> str:
    """What means the same model in any folder, and whatever else is downloaded later."""
    text = os.fspath(source)
    if os.path.exists(text) or os.path.isdir(text.rpartition(":")[0]):
        return os.path.abspath(text)
    model = find(text) if _may_be_part(source) else None
    return model.source if model else text


def locate_adapter(source: str | os.PathLike[str]) -> Path:
    """A GGUF file or a PEFT folder, named as a model would be."""
    return locate(source, "adapter")[0]


def locate(source: str | os.PathLike[str], kind: Kind, update: bool = False) -> tuple[Path, str, str | None]:
    """A GGUF file or a folder to convert, the model's name, and the quant asked for. `kind` is what to prefer."""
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
    if _may_be_part(source):
        return _by_part(text, kind, update)
    link = _FILE_LINK.fullmatch(text)
    on_hub = _HUB_NAME.fullmatch(link.expand(r"\1:\2") if link else text) if isinstance(source, str) else None
    if not on_hub or (on_hub["repository"].lower().endswith(".gguf") and not on_hub["host"]):
        raise _unknown(text, kind)
    quant = _quant(on_hub["quant"])
    try:
        return _on_hub(Repository(on_hub["repository"]), quant, kind, update), on_hub["repository"], quant
    except (NotOnHubError, UnreachableError):
        if kind == "model" and not update and (model := find(SCHEME + text)):  # Ollama too has names such as user/model
            return model.path(), model.stem, None
        raise


def _may_be_part(source: str | os.PathLike[str]) -> bool:
    """A mistyped path must not run some other model."""
    pattern = rf"{SCHEME}.+|(?![\w.-]*\.gguf$)[\w-][\w.-]*(:(?!/)[^\\]+)?"
    return isinstance(source, str) and bool(re.fullmatch(pattern, source, re.IGNORECASE))


def _by_part(text: str, kind: Kind, update: bool) -> tuple[Path, str, str | None]:
    part, _, tag = text.partition(":")
    model = None if kind == "safetensors" else find(text)
    if model and not (update and model.origin == "huggingface"):
        return model.path(), model.stem, None
    if model:
        return locate(model.source, kind, update)
    others = [] if text.startswith(SCHEME) else named(part)
    if others and others[0].origin == "huggingface":  # a quant that is yet to be fetched or converted
        return locate(f"{others[0].stem}:{tag or 'latest'}", kind, update)
    if others and kind != "safetensors":
        raise ModelError(f"{text} is not on this machine, which has {', '.join(other.name for other in others)}")
    raise _unknown(text, kind)


def _unknown(text: str, kind: Kind) -> ModelError:
    if kind == "adapter":
        return ModelError(
            f"{text} does not exist; give a GGUF file, a PEFT folder, or a Hugging Face user/repo[:QUANT]"
        )
    if text.startswith(SCHEME):
        return ModelError(f"Ollama has no such model on this machine; run `ollama pull {text.removeprefix(SCHEME)}`")
    return ModelError(
        f"{text} does not exist{', and no downloaded model has that in its name' * _may_be_part(text)}; give a GGUF "
        "file, a model folder, a name from `minillm list`, or a Hugging Face user/repo[:QUANT] to download"
    )


def _quant(tag: str | None) -> str | None:
    """Ollama and Docker call the default `latest`."""
    return None if not tag or tag.lower() == "latest" else tag


def _in_folder(folder: Path, quant: str | None, kind: Kind) -> tuple[Path, str, str | None]:
    name = folder.resolve().name
    files = [path.name for path in folder.iterdir()]
    models = gguf_models(files, quant)
    has_safetensors = "config.json" in files and any(file.endswith(".safetensors") for file in files)
    if kind == "adapter":
        if _is_peft(files, models, quant, str(folder)):
            return folder, name, quant
    elif has_safetensors and (kind == "safetensors" or not quant or not matching(models, quant)):
        return folder, name, quant
    elif _PEFT_FILES[0] in files and not models:
        raise _adapter_as_model(str(folder))
    return folder / choose(models, quant, str(folder)), name, quant


def _on_hub(repository: Repository, quant: str | None, kind: Kind, update: bool) -> Path:
    if not update and (cached := _cached(repository, quant, kind)):
        return cached
    try:
        sizes = repository.list_files()
    except UnreachableError as error:
        if not (cached := _cached(repository, quant, kind) or _offline_copy(repository, quant, kind)):
            raise
        if update:
            warnings.warn(f"{error}. The copy on this machine stays", stacklevel=2)
        return cached
    remove_unfinished([repository.folder])
    models = gguf_models(sizes, quant)
    has_safetensors = "model.safetensors" in sizes or "model.safetensors.index.json" in sizes
    only_by_conversion = quant and not matching(models, quant) and quant.upper() in CONVERTED_TYPES
    if kind == "adapter":
        if _is_peft(sizes, models, quant, repository.name):
            return _download_peft(repository, sizes)
    elif _PEFT_FILES[0] in sizes and not (models or has_safetensors):
        raise _adapter_as_model(repository.name)
    elif kind == "safetensors" and not has_safetensors:
        raise ModelError(f"{repository.name} has no safetensors weights to convert; a GGUF repository runs as it is")
    elif has_safetensors and (kind == "safetensors" or not models or only_by_conversion):
        converted_type(quant, repository.name)
        return _download_safetensors(repository, sizes)
    chosen = choose(models, quant, repository.name)
    snapshot = repository.download(shard_names(chosen), sizes)
    if not quant:
        repository.default_file = chosen
    if heads := head_files(sizes.keys() - {name for model in models for name in shard_names(model)}, chosen):
        _download_head(repository, heads[0], sizes, snapshot / chosen)
    if kind == "model" and (projectors := projector_files(sizes, chosen, in_repository=True)):
        try:
            repository.download(projectors[:1], sizes)
        except MinillmError as error:
            warnings.warn(f"the model sees no images until `minillm pull` fetches its projector: {error}", stacklevel=2)
    return snapshot / chosen


def _download_head(repository: Repository, name: str, sizes: dict[str, int], model: Path) -> None:
    """If the model could use it. It only adds speed, so a failure stops nothing."""
    from minillm.arch import HEADS, read_spec

    with suppress(ModelError):
        if (spec := read_spec(read_gguf(model))).architecture in HEADS and not spec.draft_layers:
            try:
                repository.download(shard_names(name), sizes)
            except MinillmError as error:
                warnings.warn(f"the model runs without its prediction head: {error}", stacklevel=2)


def _cached(repository: Repository, quant: str | None, kind: Kind) -> Path | None:
    for snapshot in repository.current_snapshots():
        if cached := _in_snapshot(repository, snapshot, quant, kind):
            return cached
    if kind == "model" and not any(map(is_whole_checkpoint, repository.snapshots())):
        return _conversion(repository, (quant or CONVERTED_TYPES[0]).upper())
    return None


def _offline_copy(repository: Repository, quant: str | None, kind: Kind) -> Path | None:
    """Another quant than the default, or an older revision, will do only when the hub cannot be asked."""
    for snapshot in repository.snapshots():
        cached = _in_snapshot(repository, snapshot, quant, kind)
        if not (cached or quant or kind == "safetensors"):
            with suppress(ModelError):
                cached = snapshot / choose(whole_models(snapshot, None), None, repository.name)
        if cached:
            repository.refuse_if_stale(snapshot, cached)
            return cached
    return _conversion(repository, None) if kind == "model" and not quant else None


def _conversion(repository: Repository, type_name: str | None) -> Path | None:
    """One whose download was deleted."""
    kept = (each for each in conversions() if each.repository == repository.name)
    return next((each.path for each in kept if type_name in (None, each.type_name)), None)


def _in_snapshot(repository: Repository, snapshot: Path, quant: str | None, kind: Kind) -> Path | None:
    wanted_gguf = quant or repository.default_file or DEFAULT_QUANTS[0]
    if kind == "adapter" and not quant and all((snapshot / name).exists() for name in _PEFT_FILES):
        return snapshot
    if kind != "safetensors" and len(matches := matching(whole_models(snapshot, wanted_gguf), wanted_gguf)) == 1:
        return snapshot / matches[0]
    converts = kind != "adapter" and (not quant or quant.upper() in CONVERTED_TYPES)
    return snapshot if converts and is_whole_checkpoint(snapshot) else None


def _download_safetensors(repository: Repository, sizes: dict[str, int]) -> Path:
    from minillm.convert.model import check_config

    config = read_json(repository.download(["config.json"], sizes) / "config.json")
    check_config(config, repository.name, pools="modules.json" in sizes)
    snapshot = repository.download([name for name in SETTINGS_FILES if name in sizes], sizes)
    return repository.download([*module_files(snapshot), *(path.name for path in weight_files(snapshot))], sizes)


def _is_peft(files: Collection[str], ggufs: list[str], quant: str | None, source: str) -> bool:
    """PEFT's files come first, since the GGUF files beside them are often whole merged models."""
    if not ggufs and _PEFT_FILES[0] not in files:
        raise ModelError(f"{source} holds neither a GGUF adapter nor PEFT's {_PEFT_FILES[0]}")
    return _PEFT_FILES[0] in files and not (quant and ggufs)


def _download_peft(repository: Repository, sizes: dict[str, int]) -> Path:
    from minillm.convert.peft import check_adapter_config

    config, weights = _PEFT_FILES
    check_adapter_config(read_json(repository.download([config], sizes) / config), repository.name)
    return repository.download([weights], sizes)


def _adapter_as_model(source: str) -> ModelError:
    return ModelError(f"{source} is a LoRA adapter; run its base model, and give this with --lora")
