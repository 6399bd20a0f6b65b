"""Finds out that a disk is too full before minutes are spent filling it."""

import shutil
from pathlib import Path

from minillm.errors import ModelError


def require_space(folder: Path, needed: int) -> None:
    """`folder` need not exist yet."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if free < needed:
        sizes = f"{needed / 2**20:,.1f} MiB are needed, and {free / 2**20:,.1f} MiB are free"
        raise ModelError(f"the disk that holds {folder} is too full: {sizes}")
