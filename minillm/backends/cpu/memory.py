"""Memory that native code works in."""

import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from minillm.errors import BackendError
from minillm.rounding import round_up

LINE = 64  # bytes in a cache line
_HUGE_PAGE = 2 << 20


def allocate(size: int, *, dense: bool = False) -> NDArray[np.uint8]:
    """Zeroed, page-aligned bytes, which cost nothing until they are touched.

    Memory that will all be used (`dense`) asks for huge pages, which fault in faster and miss the TLB less.
    """
    dense = dense and size >= _HUGE_PAGE
    slack = 2 * _HUGE_PAGE if dense else 0
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, size + slack + 1)
        else:
            region = mmap.mmap(-1, size + slack + 1, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise BackendError(f"cannot allocate {size >> 20} MiB; use a smaller model or context") from None
    data = np.frombuffer(region, np.uint8)
    start = -address(data) % _HUGE_PAGE if dense else 0
    if sys.platform == "linux" and dense:
        with suppress(OSError):  # the kernel may be built without them
            region.madvise(mmap.MADV_HUGEPAGE, start, round_up(size, _HUGE_PAGE))
    return data[start : start + size]


def address(array: np.ndarray) -> int:
    return array.ctypes.data
