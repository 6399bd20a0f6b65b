"""One file a family, named as GGUF names its architecture. Its `read` turns the metadata into a ModelSpec."""

from importlib import import_module
from pkgutil import iter_modules

FAMILIES = {found.name: import_module(f"{__name__}.{found.name}").read for found in iter_modules(__path__)}
