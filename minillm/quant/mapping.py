"""A model's file, mapped. Reading the mapping of a file that was since overwritten can end the process."""

import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from io import FileIO
from pathlib import Path

import numpy as np

from minillm.errors import ModelError

_seeking = threading.Lock()


class MappedFile(mmap.mmap):
    path: Path
    status: os.stat_result  # when it was opened
    _stream: FileIO

    @classmethod
    def open(cls, path: Path) -> "MappedFile":
        stream = FileIO(path)
        status, file = os.fstat(stream.fileno()), cls(stream.fileno(), 0, access=mmap.ACCESS_READ)
        file.path, file.status, file._stream = path, status, stream
        weakref.finalize(file, stream.close)
        return file

    def offset_of(self, data: np.ndarray) -> int:
        return data.ctypes.data - np.frombuffer(self, np.uint8).ctypes.data

    def check(self) -> None:
        """A file that was only renamed, deleted or replaced by a rename keeps its contents, and passes."""
        now = os.fstat(self._stream.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise ModelError(f"{self.path} changed while the model was loaded; load it again")

    def read_rows(self, start: int, rows: Iterable[int], out: np.ndarray) -> None:
        """Copy rows of the table at `start` without touching the mapping, so that it is safe at any time."""
        with _seeking:
            for row, target in zip(rows, out, strict=False):
                self._stream.seek(start + row * len(target))
                self._stream.readinto(target)
        self.check()
