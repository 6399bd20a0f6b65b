"""A key for what a backend keeps in the cache, which changes whenever the code that made it does."""

from importlib.util import find_spec
from pathlib import Path

import xxhash

_PACKAGE = Path(__file__).parents[1]
# Whatever a backend may import, since any constant there could end up in a kernel.
_SHARED = ["errors.py", "progress.py", "rounding.py", "storage.py", "backends/*.py"]
_SHARED += ["picker/**/*.py", "program/**/*.py", "quant/**/*.py"]


def source_files(backend: str) -> list[Path]:
    return sorted(path for pattern in (f"backends/{backend}/**/*.py", *_SHARED) for path in _PACKAGE.glob(pattern))


def source_key(backend: str, *others: Path) -> str:
    grids = installed_file("gguf", "quants.py")
    digests = (xxhash.xxh3_128_digest(path.read_bytes()) for path in (*source_files(backend), grids, *others))
    return xxhash.xxh3_64_hexdigest(b"".join(digests))


def installed_file(package: str, name: str) -> Path:
    """It is found without importing the package, which a warm start cannot afford."""
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).with_name(name)
