"""Measurements of a device, for `tune`, `bench` and `selftest`."""

import time
from collections.abc import Sequence
from functools import cache
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

from minillm.backends.vulkan.device import Arena, Buffer, Device
from minillm.backends.vulkan.dispatch import Copy, Recording, Stage, download, run_once, upload
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.matrix import Matrix
from minillm.backends.vulkan.products import Operands, Rows, product_stages
from minillm.backends.vulkan.variants import Variant
from minillm.picker.cost import Shape
from minillm.quant.random import random_weights
from minillm.rounding import ceil_div

_TIMED_REPEATS = 4
_DISTINCT_ROWS = 64  # random weights are slow to make, and speed does not depend on them


def _large_copy(arena: Arena, device: Device) -> Copy:
    """It moves more than the device's caches hold."""
    size = min((16 if device.info.software else 96) << 20, device.info.buffer_bytes)
    return Copy(arena.take(size), arena.take(size))


def copy_rate(device: Device) -> float:
    copy = _large_copy(Arena(device, 0), device)
    recording = Recording(device, [Stage("copy", [copy])] * 8, stamps=range(9))
    recording.run()
    return 2 * copy.source.size / float(recording.seconds().min())


def time_products(device: Device, shape: Shape, choices: Sequence[tuple[Variant, int]], rounds: int) -> list[float]:
    """Times products as a model meets them: the kernel and its input warm, and the weights cold."""
    rng, (type_name, m, n, k) = np.random.default_rng(0), shape
    arena = Arena(device, 64 << 20)
    untimed, repeats = (0, 1) if device.info.software else (1, _TIMED_REPEATS)
    weights = random_weights(type_name, min(m, _DISTINCT_ROWS), k, rng)
    first = Matrix(device, arena, [weights.take(np.arange(m) % weights.rows)])
    matrices = [first.copied(device, arena) for _ in range(untimed + repeats)]
    values = rng.random((n, padded(k)), np.float32)
    x = Rows(upload(device, values, arena.take(values.nbytes)), padded(k))
    y = Rows(arena.take(4 * n * padded(m)), padded(m))
    evict = Stage("evict", [_large_copy(arena, device)])
    scratch = cache(lambda size, turn: arena.take(size))  # products run one after another, so they share

    def timed_tokens(variant: Variant) -> int:
        """A software driver is very slow, and takes as long again for each block of tokens, so one is timed, once."""
        return min(n, variant.tokens) if device.info.software else n

    def stages(matrix: Matrix, variant: Variant, slices: int) -> list[Stage]:
        operands, turns = Operands(matrix, x, y, timed_tokens(variant)), count()
        return product_stages(operands, variant, slices, lambda size: scratch(size, next(turns)))

    # A timestamp has its own cost, so only the ends of the timed run get one.
    recordings = []
    for choice in choices:
        runs = [stages(matrix, *choice) for matrix in matrices]
        start = 1 + untimed * len(runs[0])
        every = [evict, *chain(*runs)]
        recordings.append(Recording(device, every, stamps=(start, len(every))))
    seconds = np.empty((1 if device.info.software else rounds, len(choices)))
    for turn, index in np.ndindex(seconds.shape):
        recordings[index].run()
        seconds[turn, index] = recordings[index].seconds()[0] / repeats
    return (seconds.min(axis=0) * [ceil_div(n, timed_tokens(variant)) for variant, _ in choices]).tolist()


def round_trip(device: Device, data: NDArray, pinned: bool) -> tuple[NDArray, float, float]:
    """Pinned data starts and ends in memory that the device can reach. Other data passes through such a buffer."""
    there = Buffer(device, data.nbytes).whole()
    source, target = (Buffer(device, data.nbytes, host=True).whole() for _ in range(2))
    source.mapped[:] = data.reshape(-1).view(np.uint8)
    upload(device, np.zeros_like(data), there)  # so that no allocation or first touch is timed
    start = time.perf_counter()
    if pinned:
        run_once(device, [Copy(source, there)])
        middle = time.perf_counter()
        run_once(device, [Copy(there, target)])
        back = target.mapped
    else:
        upload(device, data, there)
        middle = time.perf_counter()
        back = download(device, there)
    end = time.perf_counter()
    return back.view(data.dtype).reshape(data.shape).copy(), middle - start, end - middle
