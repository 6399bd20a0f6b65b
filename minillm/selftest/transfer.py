"""Copies to a GPU's memory and back change nothing."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from minillm.backends.base import KernelBackend
from minillm.selftest.check import Check, Result, compare

_KILOBYTES = 32000


def checks(backend: KernelBackend) -> Iterator[Check]:
    if hasattr(backend, "round_trip"):
        for pinned in (False, True):
            yield Check(f"TRANSFER {_KILOBYTES} KB", partial(_transfer, backend, pinned))


def _transfer(backend: Any, pinned: bool, rng: np.random.Generator) -> Result:
    # Each pass has its own values, so that what the first left in memory cannot pass the second.
    data = rng.random((_KILOBYTES, 256), np.float32) + pinned
    copy, *seconds = backend.round_trip(data, pinned)
    result = compare(copy.reshape(data.shape), data, 0)
    result.timing = " ".join(
        f"{way} {1e3 * taken:.3f}ms ({_KILOBYTES / 1024 / taken:.6g} MB/s)"
        for way, taken in zip(("to_gpu", "from_gpu"), seconds, strict=True)
    )
    result.extras["pinned"] = str(int(pinned))
    return result
