"""Where minillm keeps its own files, and how any file is written."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Holds what can be made again: kernels, driver verdicts, converted models."""
    return Path(os.environ.get("MINILLM_CACHE") or platformdirs.user_cache_dir("minillm"))


def data_folder() -> Path:
    """Holds what the user made: tuning profiles, chat history."""
    return Path(os.environ.get("MINILLM_DATA") or platformdirs.user_data_dir("minillm"))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.strerror and error.filename in (None, temporary, str(temporary)):
            error.filename = str(path)  # a failed write names no file, and nobody knows the temporary one
        raise
    finally:
        temporary.unlink(missing_ok=True)
