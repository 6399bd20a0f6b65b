"""Measurements of a device, for `tune`, `bench` and `selftest`."""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from minillm.backends.vulkan.device import Arena, Buffer, Device, Region
from minillm.backends.vulkan.dispatch import Copy, Recording, Stage, download, run_once, upload
from minillm.backends.vulkan.layout import Matrix
from minillm.backends.vulkan.lowering import padded
from minillm.backends.vulkan.products import Operands, Rows, product_stages
from minillm.backends.vulkan.variants import Variant
from minillm.picker.cost import Shape
from minillm.quant.random import random_weights

_TIMED_REPEATS = 4


def _large_copy(device: Device) -> Copy:
    """It moves more than the device's caches hold."""
    size = min((16 if device.info.software else 128) << 20, device.info.buffer_bytes)
    return Copy(Buffer(device, size).whole(), Buffer(device, size).whole())


def copy_rate(device: Device) -> float:
    copy = _large_copy(device)
    recording = Recording(device, [Stage("copy", [copy])] * 8, timed=True)
    recording.run()
    return 2 * copy.source.size / float(recording.seconds().min())


def time_products(device: Device, shape: Shape, choices: Sequence[tuple[Variant, int]], rounds: int) -> list[float]:
    """Times products as a model meets them: the kernel and its input warm, and the weights cold."""
    rng, (type_name, m, n, k) = np.random.default_rng(0), shape
    arena = Arena(device, 16 << 20)
    weights = random_weights(type_name, m, k, rng)
    untimed, repeats = (0, 1) if device.info.software else (1, _TIMED_REPEATS)
    matrices = [Matrix(device, arena, [weights]) for _ in range(untimed + repeats)]
    values = rng.standard_normal((n, padded(k)), np.float32)
    x = Rows(upload(device, values, arena.take(values.nbytes)), padded(k))
    y = Rows(arena.take(4 * n * padded(m)), padded(m))
    evict = Stage("evict", [_large_copy(device)])

    recordings, spare = [], list[Region]()
    for variant, slices in choices:
        stages = [evict]
        for matrix in matrices:
            free = list(spare)  # products run in turn, so they share their scratch

            def scratch(size: int, free: list[Region] = free) -> Region:
                for index, region in enumerate(free):
                    if region.size == size:
                        return free.pop(index)
                spare.append(arena.take(size))
                return spare[-1]

            stages += product_stages(Operands(matrix, x, y, n), variant, slices, scratch)
        recordings.append(Recording(device, stages, timed=True))

    seconds = np.empty((rounds, len(choices)))
    for turn, index in np.ndindex(seconds.shape):
        recordings[index].run()
        seconds[turn, index] = recordings[index].seconds()[1:].reshape(len(matrices), -1)[untimed:].sum() / repeats
    return seconds.min(axis=0).tolist()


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
