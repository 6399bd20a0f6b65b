"""Where minillm keeps its own files, and how any file is written."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
import xxhash

from minillm.errors import ModelError

_CHECKSUM_BYTES = 32
_IN_USE = (5, 32, 1224)  # ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION, ERROR_USER_MAPPED_FILE


def cache_folder() -> Path:
    """Holds what can be made again: kernels, driver verdicts, converted models."""
    return Path(os.environ.get("MINILLM_CACHE") or platformdirs.user_cache_dir("minillm"))


def data_folder() -> Path:
    """Holds what the user made: tuning profiles, chat history."""
    return Path(os.environ.get("MINILLM_DATA") or platformdirs.user_data_dir("minillm"))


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
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        with explained_if_in_use():
            temporary.replace(path)
    except OSError as error:
        if error.strerror and error.filename in (None, temporary, str(temporary)):
            error.filename = str(path)  # a failed write names no file, and nobody knows the temporary one
        raise
    finally:
        temporary.unlink(missing_ok=True)


def require_space(folder: Path, needed: int) -> None:
    """Find out that a disk is too full before minutes are spent filling it. `folder` need not exist yet."""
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
