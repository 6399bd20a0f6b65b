"""Imports the vulkan package, which opens the system's Vulkan loader as it is imported."""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from minillm.errors import BackendError

_PREFIXES = ("/usr/local", "/opt/homebrew", "/home/linuxbrew/.linuxbrew")  # the SDK's, and Homebrew's usual ones


def import_vulkan() -> None:
    try:
        import_module("vulkan")
    except ImportError:
        raise BackendError("the Vulkan backend needs the vulkan package; run: pip install vulkan") from None
    except OSError:
        if not any(map(_import_with, _installed_loaders())):
            raise BackendError(
                "the Vulkan loader was not found; install your GPU's driver (on Debian and Ubuntu also libvulkan1, "
                "and on macOS the Vulkan SDK, or Homebrew's vulkan-loader and molten-vk)"
            ) from None


def _installed_loaders() -> list[Path]:
    """In the folders that the system does not search for a library's bare name."""
    name = "libvulkan.1.dylib" if sys.platform == "darwin" else "libvulkan.so.1"
    prefixes = filter(None, [*map(os.environ.get, ("VULKAN_SDK", "HOMEBREW_PREFIX")), *_PREFIXES])
    return [path for prefix in prefixes if os.path.isfile(path := Path(prefix, "lib", name))]


def _import_with(loader: Path) -> bool:
    """The package takes no path, so while it is imported its FFI is one that opens this file for any name."""
    if not (declarations := sys.modules.get("vulkan._vulkancache")):  # which outlives the import that failed
        return False
    ffi = declarations.ffi

    class Redirected:
        def __getattr__(self, name: str) -> Any:
            return (lambda _: ffi.dlopen(str(loader))) if name == "dlopen" else getattr(ffi, name)

    vars(declarations)["ffi"] = Redirected()
    try:
        import_module("vulkan")
    except OSError:
        return False
    finally:
        for name in sys.modules.keys() & {"vulkan", "vulkan._vulkan", "vulkan._vulkancache"}:
            vars(sys.modules[name])["ffi"] = ffi
    return True
