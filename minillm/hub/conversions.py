"""Keeps converted models in the cache, so that each is converted once."""

import atexit
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from minillm.convert.checkpoint import TEMPLATES, module_files, read_json
from minillm.errors import ModelError
from minillm.files.metadata import Metadata
from minillm.hub.contents import PROCESSOR_FILES, PROJECTOR_PREFIX, TEMPLATE_FILES
from minillm.hub.repository import Repository
from minillm.storage import cache_folder, lock_path

CONVERTED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "F16", "Q4_K_M", "Q5_K_M", "Q6_K")  # the first is the default
_REVISION = 3  # raised when a change to conversion makes old results wrong, so that they are made again
_SOURCE_SUFFIXES = (".json", ".safetensors", ".model", ".jinja")
_NAME_KEY = re.compile(rb"general\.name\x08\0{3}(.)\0{7}", re.DOTALL)  # a string, and its length
_NAME_WITHIN_BYTES = 1 << 16  # of a file's start, since conversion writes general.name before the tokenizer
_FILE_NAME = re.compile(rf"(?!{PROJECTOR_PREFIX}).*-[0-9a-f]{{8}}-({'|'.join(CONVERTED_TYPES)})\.gguf")


class Conversion(NamedTuple):
    path: Path
    type_name: str
    repository: str | None  # None for a folder of the user's, and for a file that is damaged


def conversions() -> list[Conversion]:
    """The newest first."""
    paths = sorted((cache_folder() / "models").glob("*.gguf"), key=lambda path: -path.lstat().st_mtime_ns)
    matches = ((path, _FILE_NAME.fullmatch(path.name)) for path in paths)
    return [Conversion(path, named[1], _repository(path)) for path, named in matches if named]


def _repository(path: Path) -> str | None:
    """A conversion outlives its source, so its own header names it. Parsing all of every header would slow a start.

    One of any revision counts, since it may be the only copy of the model.
    """
    with suppress(OSError), path.open("rb") as stream:
        stamp = path.with_suffix(".stamp").read_text("latin-1")
        is_sound = f"({path.name!a}, {path.stat().st_size}," in stamp
        if is_sound and (key := _NAME_KEY.search(stream.read(_NAME_WITHIN_BYTES))):
            name = key.string[key.end() :][: key[1][0]].decode("latin-1")
            return name if re.fullmatch(r"[\w.-]+/[\w.-]+", name, re.ASCII) else None
    return None


def converted(folder: Path, type_name: str | None, name: str) -> Path:
    """A safetensors folder as a GGUF file. A vision model's projector is put beside it."""
    type_name = converted_type(type_name, name)

    def write(path: Path) -> None:
        from minillm.convert.model import convert

        convert(folder, path, type_name, name)
        older = path.with_name(PROJECTOR_PREFIX + path.name)  # it would stay in use if no new one is made
        for file in (older, older.with_suffix(".stamp")):
            file.unlink(missing_ok=True)

    path = _cached(folder, name, type_name, write)
    if any((folder / file).exists() for file in PROCESSOR_FILES):
        try:
            _convert_projector(folder, type_name, name, path.with_name(PROJECTOR_PREFIX + path.name))
        except ModelError as error:
            warnings.warn(f"the model sees no images: {error}", stacklevel=2)
    return path


def _convert_projector(folder: Path, type_name: str, name: str, path: Path) -> None:
    def write(path: Path) -> None:
        from minillm.convert.projector import convert_projector

        convert_projector(folder, path, type_name, name)

    if not path.exists():  # the import is slow, so a warm start is spared it
        from minillm.convert.projector import has_projector

        if not has_projector(read_json(folder / "config.json")):
            return
    if (written := _cached(folder, PROJECTOR_PREFIX + name.rpartition("/")[2], type_name, write)) != path:
        shutil.move(written, path)  # the cache cannot be written, and each went into a folder of its own


def converted_adapter(folder: Path, base: Metadata, name: str) -> Path:
    """A PEFT folder as a GGUF adapter, for the model that has this metadata."""

    def write(path: Path) -> None:
        from minillm.convert.peft import convert_adapter

        convert_adapter(folder, path, base, name)

    # The order of its rows depends on the base's heads.
    architecture = base.text("general.architecture")
    shape = sorted((key, str(value)) for key, value in base.items() if key.startswith(f"{architecture}."))
    return _cached(folder, name, f"lora-{zlib.crc32(ascii(shape).encode()):08x}", write)


def _cached(folder: Path, name: str, variant: str, write: Callable[[Path], None]) -> Path:
    place = zlib.crc32(os.fsencode(folder.resolve()))
    path = cache_folder() / "models" / f"{name.rpartition('/')[2]}-{place:08x}-{variant}.gguf"
    stamp_path = path.with_suffix(".stamp")
    with suppress(OSError):
        if stamp_path.read_bytes().startswith(b"[1,") and (folder / "chat_template.jinja").exists():
            Repository(name).complete(folder, TEMPLATE_FILES)  # a download for revision 1 left them out
    sources = sorted(source for source in folder.iterdir() if source.suffix in _SOURCE_SUFFIXES)
    if (folder / "modules.json").exists() or not (folder / "tokenizer.json").exists():
        sources += [folder / name for name in ("vocab.txt", *module_files(folder)) if (folder / name).exists()]
    source_stamp = _stamp([*sources, *sorted(folder.glob(f"{TEMPLATES}/*.jinja"))])

    def is_current() -> bool:
        with suppress(OSError):
            return stamp_path.read_bytes() == source_stamp + _stamp([path])
        return False

    if is_current():
        return path

    import tempfile

    from filelock import FileLock

    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # A second run waits for the first one's file, which Windows would not let it replace.
            held.enter_context(FileLock(lock_path(path)))
            if is_current():
                return path
            stamp_path.open("ab").close()  # it stays true of the old file, should the new one fail
        except OSError as error:
            warnings.warn(
                f"cannot keep the converted model in {path.parent} ({error.strerror}); set MINILLM_CACHE", stacklevel=2
            )
            path = Path(tempfile.mkdtemp(prefix="minillm-")) / path.name
            atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
        write(path)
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
