"""Keeps converted models in the cache, so that each is converted once."""

import atexit
import os
import shutil
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

from minillm.errors import ModelError
from minillm.storage import cache_folder

CONVERTED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "F16")  # the first is the default
_REVISION = 1  # raised when a change to conversion makes old results wrong
_SOURCE_SUFFIXES = (".json", ".safetensors", ".model", ".jinja")


def converted(folder: Path, type_name: str | None, name: str) -> Path:
    """A safetensors folder as a GGUF file."""
    type_name = converted_type(type_name, name)
    place = zlib.crc32(os.fsencode(folder.resolve()))
    path = cache_folder() / "models" / f"{name.rpartition('/')[2]}-{place:08x}-{type_name}.gguf"
    sources = sorted(source for source in folder.iterdir() if source.suffix in _SOURCE_SUFFIXES)
    source_stamp, stamp_path = _stamp(sources), path.with_suffix(".stamp")
    with suppress(OSError):
        if stamp_path.read_bytes() == source_stamp + _stamp([path]):
            return path

    import tempfile

    from minillm.hub.convert import convert

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stamp_path.write_bytes(b"")
    except OSError as error:
        warnings.warn(
            f"cannot keep the converted model in {path.parent} ({error.strerror}); set MINILLM_CACHE", stacklevel=2
        )
        path = Path(tempfile.mkdtemp(prefix="minillm-")) / path.name
        atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    convert(folder, path, type_name, name)
    path.with_suffix(".stamp").write_bytes(source_stamp + _stamp([path]))
    return path


def converted_type(type_name: str | None, name: str) -> str:
    chosen = (type_name or CONVERTED_TYPES[0]).upper()
    if chosen not in CONVERTED_TYPES:
        raise ModelError(
            f"{name} is a safetensors model, which converts to {', '.join(CONVERTED_TYPES)}, not {type_name}"
        )
    return chosen


def _stamp(paths: list[Path]) -> bytes:
    """Changes when any of the files does, and costs no reading."""
    return ascii([_REVISION, *((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)]).encode()
