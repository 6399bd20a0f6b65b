"""One file a family, named as GGUF names its architecture, with _ for -. A name that has _ is its `NAME`.

Its `read` makes a ModelSpec of a file's keys, with a forward pass of its own unless the plain transformer is right.
Its `RECIPE` says how its safetensors checkpoints convert. A `read_head` makes the ModelSpec of its prediction head.
"""

from collections.abc import Iterator, Mapping
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

_FILES = [found.name for found in iter_modules(__path__)]


def _family(file: str) -> tuple[str, ModuleType]:
    module = import_module(f"{__name__}.{file}")
    return getattr(module, "NAME", file.replace("_", "-")), module


class _ByArchitecture(Mapping[str, Any]):
    """One attribute of the families that have it. A start imports only its own model's file."""

    def __init__(self, attribute: str) -> None:
        self._attribute = attribute

    def __getitem__(self, architecture: str) -> Any:
        if (file := architecture.replace("-", "_")) in _FILES:
            name, module = _family(file)
            if name == architecture and hasattr(module, self._attribute):
                return getattr(module, self._attribute)
        raise KeyError(architecture)

    def __iter__(self) -> Iterator[str]:
        return (name for name, module in map(_family, _FILES) if hasattr(module, self._attribute))

    def __len__(self) -> int:
        return sum(1 for _ in self)


FAMILIES, RECIPES, HEADS = map(_ByArchitecture, ("read", "RECIPE", "read_head"))
