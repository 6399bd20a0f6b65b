"""Deletes a downloaded model's files, and no others.

In the Hugging Face cache a snapshot's file is a link to a blob of its repository. That blob may itself be a link, into
a store that all repositories share: blobs/XX/HASH, beside which HASH.refs lists such links and HASH.lock guards them.
"""

import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from minillm.errors import ModelError
from minillm.hub.contents import heads_beside
from minillm.hub.library import LocalModel, downloaded, use_marker
from minillm.hub.repository import hub_cache
from minillm.storage import cache_folder, explained_if_in_use, path_key, remove_abandoned

_UNFINISHED = re.compile(r"(?P<blob>\w+)\.[0-9a-f]{8}\.incomplete")  # a name that no later download resumes
_IDLE_SECONDS = 24 * 3600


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
    others = [other for other in downloaded(models[0].stem) if other not in models]
    needed = {path for other in others for path in other.download}
    own = [path for model in models for path in model.files]
    own += sorted(_companions(models) - _companions(others) - {path for other in others for path in other.files})
    stamps = [path.with_suffix(".stamp") for path in own if path.is_relative_to(cache_folder())]
    packed = [entry for path in own for entry in (cache_folder() / "packed").glob(f"{path_key(path)}-*")]
    notes = [path for path in (*stamps, *map(use_marker, own)) if path.exists()]
    return [*_with_blobs([*own, *(path for path in download if path not in needed)]), *packed, *notes]


def _companions(models: Sequence[LocalModel]) -> set[Path]:
    """The prediction heads and the projectors that were downloaded or converted with them."""
    files = (path for model in models for path in model.files if path.is_relative_to(hub_cache()))
    heads = (head for path in files for head in heads_beside(path))
    return {*heads, *(path for model in models for path in model.projectors)}


def _with_blobs(paths: list[Path]) -> list[Path]:
    """And the blobs that nothing else links to."""
    paths = list(dict.fromkeys(paths))
    for folder in _repositories(paths):
        used = {_target(link) for link in folder.glob("snapshots/**/*") if link not in paths}
        blobs = dict.fromkeys(_target(path) for path in paths if path.is_symlink() and folder in path.parents)
        own = (blob for blob in blobs if blob not in used and blob.parent == (folder / "blobs").resolve())
        paths += [folder / "blobs" / blob.name for blob in own]
    for blob in dict.fromkeys(_target(path) for path in paths if path.is_symlink()):
        if _is_in_store(blob) and not _is_used(blob, paths):
            paths += [path for path in (blob, blob.with_suffix(".refs")) if path.exists()]
    return paths


def _target(path: Path) -> Path:
    """What a link names, which may be another link."""
    target = path.parent / path.readlink() if path.is_symlink() else path
    return target.parent.resolve() / target.name


def _is_in_store(path: Path) -> bool:
    store = (hub_cache() / "blobs").resolve()
    with suppress(OSError):
        if path.parent.parent == store and re.fullmatch("[0-9a-f]{64}", path.name):
            return (store / ".huggingface-shared-blobs").read_bytes().strip() == b"1"  # the layout's version
    return False


def _is_used(blob: Path, going: Collection[Path]) -> bool:
    """Its list of links may be out of date, and a search misses other users' closed folders, so both are asked."""
    links = {*hub_cache().glob("*--*/blobs/*")}
    try:
        with suppress(FileNotFoundError):
            links |= {hub_cache() / line for line in os.fsdecode(blob.with_suffix(".refs").read_bytes()).splitlines()}
        return any(link not in going and _target(link) == blob for link in links)
    except (OSError, ValueError):
        return True


def stays_shared(paths: Sequence[Path]) -> list[Path]:
    """The links among these whose contents are kept, since something else has them too."""
    going = {path.resolve() for path in paths if not path.is_symlink()}
    return [path for path in paths if path.resolve() not in going]


def _repositories(paths: Sequence[Path]) -> set[Path]:
    return {folder for path in paths for folder in path.parents if folder.parent == hub_cache()}


def delete(paths: Sequence[Path]) -> None:
    """And then the snapshots that this has emptied, with the references to them."""
    from filelock import FileLock

    with explained_if_in_use(), ExitStack() as locks:
        kept = set()
        for blob in sorted(filter(_is_in_store, paths)):
            locks.enter_context(FileLock(blob.with_suffix(".lock")))
            if _is_used(blob, paths):  # by a download made since the files were listed
                kept |= {blob, blob.with_suffix(".refs")}
        for path in paths:
            if path not in kept:
                path.unlink(missing_ok=True)
    remove_unfinished(_repositories(paths))
    for folder in _repositories(paths):
        _remove_empty(snapshots := folder / "snapshots")
        emptied = {path.relative_to(snapshots).parts[0] for path in paths if snapshots in path.parents}
        for reference in filter(Path.is_file, folder.glob("refs/**/*")):
            revision = reference.read_text("latin-1").strip()
            if revision in emptied and not (snapshots / revision).exists():
                reference.unlink()
        _remove_empty(folder)


def remove_unfinished(repositories: Collection[Path]) -> None:
    """Delete what killed downloads left: at once in these repositories' folders, and after a day in the others."""
    from filelock import FileLock

    remove_abandoned(cache_folder() / "models")
    for path in hub_cache().glob("models--*/blobs/*.incomplete"):
        folder, named = path.parent.parent, _UNFINISHED.fullmatch(path.name)
        with suppress(OSError):  # as is raised if a running download holds its lock
            if named and (folder in repositories or time.time() - path.stat().st_mtime > _IDLE_SECONDS):
                with FileLock(hub_cache() / ".locks" / folder.name / f"{named['blob']}.lock", timeout=0):
                    path.unlink()


def _remove_empty(top: Path) -> None:
    for folder in [*sorted(top.rglob("*"), reverse=True), top]:
        with suppress(OSError):
            folder.rmdir()
