"""Packed weights kept in the cache folder, so that a start maps them and processes share them.

An entry is the packed bytes and then their checksum, under a name that stands for everything they were made from.
Whatever goes wrong here costs only packing in memory.
"""

import mmap
import os
import shutil
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from minillm.quant.weights import Weights
from minillm.storage import atomic, cache_folder, gib_variable, path_key, remove_abandoned

DEFAULT_GIB = 16
LEAST_BYTES = 32 << 20  # less than this is packed faster than it is worth keeping
SETTLED_SECONDS = 2.0  # a file this fresh could change again within one tick of its file system's clock
_SPARE_BYTES = 2 << 30  # of the disk, left for others
_CHUNK, _CHECKSUM_BYTES = 16 << 20, 16


def bound() -> int:
    return gib_variable("MINILLM_PACKED_GIB", DEFAULT_GIB, "packed weights")


class Entry:
    def __init__(self, matrices: Sequence[Weights], size: int, packer: str, threads: int) -> None:
        """`packer` changes with the packing code and the instruction set. Every matrix lies in a file."""
        self._size, self._threads = size, threads
        self._files = list({id(file): file for weights in matrices if (file := weights.mapping)}.values())
        statuses = (file.status for file in self._files)
        states = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses]
        source = xxhash.xxh3_128(repr([packer, states]).encode())
        for weights in matrices:
            assert weights.mapping
            source.update(repr([weights.mapping.offset_of(weights.data), weights.type, weights.data.shape]).encode())
            # This is for systems on which a copy can keep all the times.
            source.update(weights.data[weights.rows // 2, :256].data)
        self._model = path_key(self._files[0].path)
        self.path = cache_folder() / "packed" / f"{self._model}-{source.hexdigest()}"

    def load(self) -> np.ndarray | None:
        data = self._mapped_if_sound()
        with suppress(OSError):
            if data is None:
                self.path.unlink()  # only now, since Windows keeps a file that is mapped
            else:
                os.utime(self.path)  # marks it as used
        return data

    def _mapped_if_sound(self) -> np.ndarray | None:
        with suppress(OSError, ValueError):
            with self.path.open("rb") as stream:
                mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            if sys.platform == "linux":
                with suppress(OSError):  # few file systems have them
                    mapping.madvise(mmap.MADV_HUGEPAGE)
            data = np.frombuffer(mapping, np.uint8)[: self._size]
            if len(mapping) == self._size + _CHECKSUM_BYTES and mapping[self._size :] == self._checksum(data):
                return data
        return None

    def save(self, data: np.ndarray) -> bool:
        """Whether the entry now exists."""
        times = [stamp for file in self._files for stamp in (file.status.st_mtime, file.status.st_ctime)]
        if any(abs(time.time() - stamp) < SETTLED_SECONDS for stamp in times):
            return False
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._make_room()
            if not self.path.exists() and shutil.disk_usage(self.path.parent).free > self._size + _SPARE_BYTES:
                with atomic(self.path) as temporary, temporary.open("wb") as stream:
                    stream.writelines([data.data, self._checksum(data)])
                    if self.path.exists():  # another process was first, and both should map the same pages
                        raise FileExistsError
        return os.path.exists(self.path)

    def _make_room(self) -> None:
        """Remove this model's older entries, what killed writers left, and the least recently used beyond the bound."""
        remove_abandoned(self.path.parent)
        room = bound() - self._size - _CHECKSUM_BYTES
        found = {Path(item): item.stat() for item in os.scandir(self.path.parent) if item.name != self.path.name}
        for path, status in sorted(found.items(), key=lambda pair: -pair[1].st_mtime):
            if path.name.startswith(self._model) or (room := room - status.st_size) < 0:
                with suppress(OSError):  # Windows keeps one that is mapped
                    path.unlink()

    def _checksum(self, data: np.ndarray) -> bytes:
        with ThreadPoolExecutor(self._threads) as pool:
            parts = pool.map(xxhash.xxh3_128_digest, np.split(data, range(_CHUNK, len(data), _CHUNK)))
            return xxhash.xxh3_128_digest(self.path.name.encode() + b"".join(parts))
