"""Where minillm keeps its own files, and how any file is written."""

import hashlib
import math
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import xxhash

from minillm.errors import InputError, ModelError

_CHECKSUM_BYTES = 32
_PARTIAL = re.compile(r"\.(?:(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-)?[0-9a-f]{32}\.partial")
_ABANDONED_SECONDS = 24 * 3600  # without a write, where it cannot be seen whether the writer lives
_IN_USE = (5, 32, 1224)  # ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION, ERROR_USER_MAPPED_FILE


def cache_folder() -> Path:
    """Holds what can be made again: kernels, driver verdicts, converted models, saved prompts."""
    return Path(os.environ.get("MINILLM_CACHE") or platformdirs.user_cache_dir("minillm"))


def data_folder() -> Path:
    """Holds what the user made: tuning profiles, chat history, conversations."""
    return Path(os.environ.get("MINILLM_DATA") or platformdirs.user_data_dir("minillm"))


def gib_variable(name: str, default: float, what: str) -> int:
    """The bytes that an environment variable allows a part of the cache."""
    text = os.environ.get(name) or str(default)
    with suppress(ValueError, OverflowError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**30)
    raise InputError(f"{name} must be a number of GiB, or 0 to keep no {what}, not {text!r}")


def path_key(path: Path) -> str:
    """Begins the names of what the cache keeps about a file, such as its packed weights."""
    return xxhash.xxh3_64_hexdigest(os.fsencode(path.resolve()))


def lock_path(path: Path) -> Path:
    """What a process locks while it writes `path`. It is in the cache, so that users' folders stay clean."""
    return cache_folder() / "locks" / path_key(path)


@contextmanager
def explained_if_in_use() -> Iterator[None]:
    """Windows cannot replace or delete a file that is open or mapped, and may say only that access is denied."""
    try:
        yield
    except OSError as error:
        if getattr(error, "winerror", None) in _IN_USE:
            cause = "it is in use or read-only; close any program that has it open or loaded, and try again"
            raise PermissionError(error.errno, cause, error.filename) from None
        raise


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    A process that is killed cannot remove it, so its name says whose it is, and a note in the cache says where.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent)
    temporary = path.with_name(f".{_machine()}-{os.getpid()}-{uuid.uuid4().hex}.partial")
    note = _notes_folder() / temporary.name
    try:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(path.parent.absolute()))
        yield temporary
        with explained_if_in_use():
            temporary.replace(path)
    except OSError as error:
        if error.strerror and error.filename in (None, temporary, str(temporary)):
            error.filename = str(path)  # a failed write names no file, and nobody knows the temporary one
        raise
    finally:
        temporary.unlink(missing_ok=True)
        with suppress(OSError):
            note.unlink()


def remove_abandoned(folder: Path) -> None:
    """Delete the partial files that killed processes left in this folder, and in any other that they noted."""
    for path in _partial_files(folder):
        with suppress(OSError):
            if _is_abandoned(path):
                path.unlink()
    for note in _partial_files(_notes_folder()):
        with suppress(OSError, ValueError):
            path = Path(os.fsdecode(note.read_bytes()), note.name)
            if _is_abandoned(path if path.exists() else note):
                path.unlink(missing_ok=True)
                note.unlink()


def _notes_folder() -> Path:
    return cache_folder() / "writing"


def _partial_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [folder / name for name in os.listdir(folder) if _PARTIAL.fullmatch(name)]
    return []


def _is_abandoned(path: Path) -> bool:
    writer = _PARTIAL.fullmatch(path.name)
    if writer and writer["machine"] == _machine() and int(writer["pid"]) != os.getpid():
        import psutil

        if not psutil.pid_exists(int(writer["pid"])):
            return True
    return time.time() - path.stat().st_mtime > _ABANDONED_SECONDS


def _machine() -> str:
    """Stands for where a process id means one process. Hosts and containers may share a folder."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return xxhash.xxh32_hexdigest(os.fsencode(platform.node() + namespace))


def require_space(folder: Path, needed: int) -> None:
    """Find out that a disk is too full before minutes are spent filling it. `folder` need not exist yet."""
    remove_abandoned(folder)
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if free < needed:
        sizes = f"{needed / 2**20:,.1f} MiB are needed, and {free / 2**20:,.1f} MiB are free"
        raise ModelError(f"the disk that holds {folder} is too full: {sizes}")


def save_code(path: Path, code: bytes) -> None:
    """Cache compiled code behind a checksum, since damaged code can crash. A failed write costs only a recompile."""
    with suppress(OSError), atomic(path) as temporary:
        temporary.write_bytes(_checksum(path, code) + code)


def load_code(path: Path) -> bytes:
    """What `save_code` kept, or nothing if it is absent or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == _checksum(path, code := stored[_CHECKSUM_BYTES:]):
            return code
    return b""


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
