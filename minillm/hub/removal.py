"""Deletes a downloaded model's files, and no others."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from minillm.errors import ModelError
from minillm.hub.library import LocalModel, downloaded, use_marker
from minillm.hub.repository import hub_cache
from minillm.storage import cache_folder, explained_if_in_use, path_key


def files_of(models: Sequence[LocalModel], download_only: bool) -> list[Path]:
    """What to delete. A download stays while a conversion that is not among the models has it too."""
    for model in models:
        if model.origin == "ollama":
            raise ModelError(f"{model.name} is Ollama's, which minillm only reads; run `ollama rm {model.name}`")
    download = [path for model in models for path in model.download]
    if download_only:
        if not download:
            raise ModelError(f"{models[0].stem} has no download apart from the model itself")
        if not any(model.files for model in models if model.checkpoints):
            raise ModelError(f"{models[0].stem} is not converted yet; run `minillm pull {models[0].stem}` first")
        return _with_blobs(download)
    needed = {path for other in downloaded(models[0].stem) if other not in models for path in other.download}
    own = [path for model in models for path in model.files]
    stamps = [path.with_suffix(".stamp") for path in own if path.is_relative_to(cache_folder())]
    packed = [entry for path in own for entry in (cache_folder() / "packed").glob(f"{path_key(path)}-*")]
    notes = [path for path in (*stamps, *map(use_marker, own)) if path.exists()]
    return [*_with_blobs([*own, *(path for path in download if path not in needed)]), *packed, *notes]


def _with_blobs(paths: list[Path]) -> list[Path]:
    """A snapshot's file is a link to a blob, which other files of the repository may link to as well."""
    paths = list(dict.fromkeys(paths))
    for folder in _repositories(paths):
        shared = {link.resolve() for link in folder.glob("snapshots/**/*") if link not in paths}
        blobs = dict.fromkeys(path.resolve() for path in paths if path.is_symlink())
        paths += [blob for blob in blobs if blob not in shared and blob.parent == (folder / "blobs").resolve()]
    return paths


def _repositories(paths: Sequence[Path]) -> set[Path]:
    return {folder for path in paths for folder in path.parents if folder.parent == hub_cache()}


def delete(paths: Sequence[Path]) -> None:
    """And then the snapshots that this has emptied, with the references to them."""
    with explained_if_in_use():
        for path in paths:
            path.unlink(missing_ok=True)
    for folder in _repositories(paths):
        _remove_empty(folder / "snapshots")
        emptied = {
            path.relative_to(folder / "snapshots").parts[0] for path in paths if folder / "snapshots" in path.parents
        }
        for reference in filter(Path.is_file, folder.glob("refs/**/*")):
            revision = reference.read_text("latin-1").strip()
            if revision in emptied and not (folder / "snapshots" / revision).exists():
                reference.unlink()
        _remove_empty(folder)


def _remove_empty(top: Path) -> None:
    for folder in [*sorted(top.rglob("*"), reverse=True), top]:
        with suppress(OSError):
            folder.rmdir()
