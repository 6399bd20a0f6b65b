"""The models on this machine: Hugging Face downloads, conversions and Ollama's. Nothing here uses the network."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from minillm.convert.checkpoint import module_files, read_json, weight_files
from minillm.errors import ModelError
from minillm.files.gguf import shard_names
from minillm.hub import ollama
from minillm.hub.contents import SETTINGS_FILES, choose, is_whole_checkpoint, matching, quant_in, whole_models
from minillm.hub.conversions import CONVERTED_TYPES, Conversion, conversions, converted
from minillm.hub.projectors import find_projector
from minillm.hub.repository import Repository, cached_repositories
from minillm.storage import cache_folder, path_key


@dataclass(frozen=True)
class LocalModel:
    name: str  # unique, and `minillm.load` takes it: user/repo:Q4_K_M, or Ollama's llama3.2:latest
    quant: str  # empty if unknown
    origin: Literal["huggingface", "ollama", "folder"]  # the last is a conversion of a folder of the user's
    source: str  # means the same model whatever else is downloaded, as a pickle needs
    files: tuple[Path, ...]  # GGUF files: the one to load, then its shards and older revisions. None until converted
    checkpoints: tuple[Path, ...] = ()  # the safetensors snapshots that it is converted from, the current one first
    is_default: bool = False  # among the quants or tags of its name

    @property
    def stem(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def download(self) -> list[Path]:
        """The files of its checkpoints that conversion reads."""
        files = [
            folder / name
            for folder in self.checkpoints
            for name in (*SETTINGS_FILES, *module_files(folder), *(path.name for path in weight_files(folder)))
        ]
        return [path for path in files if path.exists()]

    @property
    def projectors(self) -> list[Path]:
        """The one to load, and then those of older revisions."""
        firsts = (path for path in self.files if shard_names(path.name)[0] == path.name)
        return [*dict.fromkeys(filter(None, map(find_projector, firsts)))]

    @property
    def size(self) -> int:
        return total_size([*self.files, *self.projectors])

    @property
    def last_used(self) -> float:
        """Seconds since the epoch. Downloading it counts."""
        paths = [*self.files[:1], *map(use_marker, self.files)] or self.download
        return max((path.stat().st_mtime for path in paths if path.exists()), default=0)

    def path(self) -> Path:
        """A GGUF file to load, converted now if need be. This counts as a use."""
        return mark_used(converted(self.checkpoints[0], self.quant, self.stem) if self.checkpoints else self.files[0])


def total_size(paths: Iterable[Path]) -> int:
    """Revisions share the files that did not change."""
    return sum(path.stat().st_size for path in {path.resolve() for path in paths} if path.exists())


def use_marker(path: Path) -> Path:
    """The model's own times must stay as they are, since caches are keyed by them."""
    return cache_folder() / "used" / path_key(path)


def mark_used(path: Path) -> Path:
    marker = use_marker(path)
    with suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return path


def downloaded(part: str = "") -> list[LocalModel]:
    """By name. `part` spares reading the files of models whose names lack it, in any letter case."""
    part = part.lower()
    kept = conversions()
    names = {*cached_repositories(), *(each.repository for each in kept if each.repository)}
    models: list[LocalModel] = []
    for name in (name for name in names if part in name.lower()):
        models += _of_repository(Repository(name), [each for each in kept if each.repository == name])
    for each in kept:
        if not each.repository:
            name = f"{each.path.stem.rpartition('-')[0]}:{each.type_name}"
            models.append(LocalModel(name, each.type_name, "folder", os.path.abspath(each.path), (each.path,)))
    models += map(_of_ollama, ollama.manifests())
    unique = {model.name: model for model in reversed(models) if part in model.name.lower()}
    return sorted(unique.values(), key=lambda model: model.name.lower())


def _of_repository(repository: Repository, kept: list[Conversion]) -> Iterator[LocalModel]:
    name, snapshots = repository.name, repository.snapshots()
    ggufs: dict[str, list[Path]] = {}
    for snapshot in snapshots:
        for file in whole_models(snapshot, None):
            ggufs.setdefault(file, []).extend(snapshot / shard for shard in shard_names(file))
    default = repository.default_file
    with suppress(ModelError):
        default = default if default in ggufs else choose(list(ggufs), None, name)
    for file, paths in ggufs.items():
        quant = quant_in(file) or ""
        tag = quant if quant and matching(list(ggufs), quant) == [file] else file
        yield LocalModel(f"{name}:{tag}", quant, "huggingface", f"{name}:{file}", tuple(paths), (), file == default)

    checkpoints = tuple(snapshot for snapshot in snapshots if _converts(snapshot, is_known=bool(kept)))
    for quant in {each.type_name for each in kept} or CONVERTED_TYPES[: bool(checkpoints)]:
        files, source = tuple(each.path for each in kept if each.type_name == quant), f"{name}:{quant}"
        is_default = quant == CONVERTED_TYPES[0] and not ggufs
        yield LocalModel(source, quant, "huggingface", source, files, checkpoints, is_default)


def _converts(snapshot: Path, is_known: bool) -> bool:
    """The cache is shared, so it also holds other programs' models of kinds that minillm cannot run."""
    with suppress(ModelError, OSError):
        if is_whole_checkpoint(snapshot):
            if not is_known:
                from minillm.convert.model import check_config

                check_config(read_json(snapshot / "config.json"), "", pools=(snapshot / "modules.json").exists())
            return True
    return False


def _of_ollama(manifest: ollama.Manifest) -> LocalModel:
    source = ollama.SCHEME + manifest.name
    name = source if "/" in manifest.name else manifest.name  # user/model alone would be a Hugging Face name
    return LocalModel(name, manifest.quant, "ollama", source, (manifest.weights,), (), name.endswith(":latest"))


def named(text: str, models: Iterable[LocalModel] | None = None) -> list[LocalModel]:
    """The quants or tags of the one model that `text` names, wholly or in part, in any letter case.

    With `:TAG` it is that one alone. Nothing is returned if no name fits, and several that fit are an error.
    """
    wanted = text.removeprefix(ollama.SCHEME).lower()
    part, _, tag = wanted.rpartition(":") if ":" in wanted else (wanted, "", "")
    whole, partial = [], []
    for model in downloaded(part) if models is None else models:
        stem = model.stem.removeprefix(ollama.SCHEME).lower()
        if text.startswith(ollama.SCHEME):
            whole += [model] * (model.origin == "ollama" and part == stem)
        elif part in (stem, stem.rpartition("/")[2]):
            whole.append(model)
        elif part and part in stem and "/" not in part and model.origin != "folder":  # the folder may have changed
            partial.append(model)
    fits = [model for model in whole if _has_tag(model, tag)]
    if not (fits or (whole and tag == "latest")):
        fits = [model for model in partial if _has_tag(model, tag)]
    if len({model.stem for model in fits}) > 1:
        raise _ambiguous(text, fits)
    return fits


def _has_tag(model: LocalModel, tag: str) -> bool:
    tags = [name.rpartition(":")[2].lower() for name in (model.name, model.source)]
    return not tag or tag in tags or (tag == "latest" and model.origin != "ollama")


def find(text: str, models: Iterable[LocalModel] | None = None) -> LocalModel | None:
    """The model that a name, or a unique part of one, stands for. Of several quants it is the default one."""
    fits = named(text, models)
    chosen = [model for model in fits if model.is_default][:1] or fits
    if len(chosen) > 1:
        raise _ambiguous(text, fits)
    return chosen[0] if chosen else None


def _ambiguous(text: str, fits: list[LocalModel]) -> ModelError:
    names = "".join(f"\n  {model.name}" for model in fits)
    return ModelError(f"{text} fits several downloaded models; type more of the name:{names}")
