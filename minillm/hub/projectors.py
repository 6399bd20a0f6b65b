"""Finds the projector that lets a model see images: a second GGUF file, with `mmproj` in its name."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.hub.contents import PROJECTOR_PREFIX, gguf_models, quant_in, repository_top
from minillm.hub.ollama import WeightsPath
from minillm.storage import cache_folder

_QUANTS = ("Q8_0", "F16", "BF16", "F32")  # in order of preference: the first is the fastest, and as good
_NO_PART_OF_A_NAME = re.compile(r"mmproj|model|-\d+-of-\d+|\.gguf$", re.IGNORECASE)


def find_projector(model: Path) -> Path | None:
    if isinstance(model, WeightsPath) and model.manifest:
        return next(iter(model.manifest.layers.get("projector", ())), None)
    if (own := model.with_name(PROJECTOR_PREFIX + model.name)).exists():
        return own
    if model.parent == cache_folder() / "models":  # a conversion has its own, or none
        return None
    top = repository_top(model)
    files = {path.relative_to(top).as_posix() for folder in {top, model.parent} for path in folder.glob("*.gguf")}
    if found := projector_files(files, model.relative_to(top).as_posix(), top.parent.name == "snapshots"):
        return top / found[0]
    # Among other models, under a name that does not say whose it is.
    unclear = sorted(top / name for name in files if _is_projector(name))
    return next((path for path in unclear if (title := _title(path)) and title == _title(model)), None)


def projector_files(files: Collection[str], model: str, in_repository: bool) -> list[str]:
    """Those that are the model's by their names, in its folder or above, with the best first.

    Another model's projector could fit by its sizes and give nonsense, so the name must match where one folder
    has several models. A repository has quants of one.
    """
    own = PurePosixPath(model)
    found = [name for name in sorted(files) if _is_projector(name) and PurePosixPath(name).parent in own.parents]
    words = _words(model) if found else set()
    named = [name for name in found if _words(name) and _words(name) <= words]
    alone = in_repository or (found and all(_words(other) == words for other in gguf_models(files, None)))
    return sorted(named or (found if alone else []), key=lambda name: (-len(_words(name) & words), _rank(name)))


def _is_projector(name: str) -> bool:
    return bool(re.fullmatch(r"(?!\.).*mmproj.*\.gguf", PurePosixPath(name).name, re.IGNORECASE))


def _words(file: str) -> set[str]:
    """Of its name, without the quant."""
    name = PurePosixPath(file).name.upper()
    name = _NO_PART_OF_A_NAME.sub(" ", name.replace(quant_in(name) or " ", " "))
    return set(re.findall(r"[A-Z0-9]+(?:\.\d\w*)?", name))


def _rank(name: str) -> int:
    quant = quant_in(name)
    return _QUANTS.index(quant) if quant in _QUANTS else len(_QUANTS)


def _title(path: Path) -> str:
    """What its converter called it."""
    with suppress(ModelError, OSError):
        return re.sub(r"\W|_", "", read_gguf(path).metadata.text("general.name", "")).lower()
    return ""
