"""One file a family, named as GGUF names its architecture, with _ for -. A name that has _ is its `NAME`.

Its `read` makes a ModelSpec of a file's keys, with a forward pass of its own unless the plain transformer is right.
Its `RECIPE` says how its safetensors checkpoints convert. A `read_head` makes the ModelSpec of its prediction head.
"""

from importlib import import_module
from pkgutil import iter_modules

_FILES = {found.name: import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)}
_MODULES = {getattr(module, "NAME", name.replace("_", "-")): module for name, module in _FILES.items()}
FAMILIES = {name: module.read for name, module in _MODULES.items()}
RECIPES = {name: module.RECIPE for name, module in _MODULES.items()}
HEADS = {name: module.read_head for name, module in _MODULES.items() if hasattr(module, "read_head")}
