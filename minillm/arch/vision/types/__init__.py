"""One file for each type of projector, which is a subclass of Projector."""

from importlib import import_module
from pkgutil import iter_modules

from minillm.arch.vision.projector import Projector

for _found in iter_modules(__path__):
    import_module(f"{__name__}.{_found.name}")
TYPES: dict[str, type[Projector]] = {kind.type: kind for kind in Projector.__subclasses__()}  # type: ignore[type-abstract]
