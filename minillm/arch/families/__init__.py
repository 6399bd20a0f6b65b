"""One file a family, named as GGUF names its architecture, with _ for -. Its `read` makes a ModelSpec of the keys."""

from importlib import import_module
from pkgutil import iter_modules

FAMILIES = {
    found.name.replace("_", "-"): import_module(f"{__name__}.{found.name}").read for found in iter_modules(__path__)
}
