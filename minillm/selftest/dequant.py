"""Dequantising equals `Weights.to_floats` on the same bytes, which is the gguf package wherever that has the type.

No tolerance is needed: in every format an f16 times its integers fits float32's 24 bits, so the only rounding is the
one subtraction of the minimum.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

from minillm.backends.base import KernelBackend
from minillm.backends.cpu.quantise import quantiser
from minillm.backends.harness import milliseconds, run, run_program
from minillm.program import Embed, Program
from minillm.quant.formats import BLOCK_FORMATS, FAST_TYPES
from minillm.quant.random import random_weights
from minillm.quant.weights import Weights
from minillm.selftest.check import Check, Result, compare

LOG_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
_EXTREME_HALVES = np.array([0, 2**-24, -(2**-15), 2**-14, 1, -1, 65504, -65504], np.float16)
_EXTREME_D = np.array([0, 2, 7, 8, 0x7E, 0x7F, 0x80, 0xFA], np.uint8)  # of the formats where it is a byte
_EXTREME_BYTES = np.array([0x00, 0xFF, 0x80, 0x7F], np.uint8)


def label(type_name: str) -> str:
    """As ggml spells it: q4_0, q4_K."""
    return type_name.lower().replace("_k", "_K")


def log_checks(backend: KernelBackend) -> Iterator[Check]:
    return (Check(f"DEQUANT {label(name)}", partial(_ordinary, backend, name)) for name in LOG_TYPES)


def extreme_checks(backend: KernelBackend) -> Iterator[Check]:
    return (Check(f"EXTREME_DEQUANT {label(name)}", partial(_extreme, backend, name)) for name in FAST_TYPES)


def _ordinary(backend: KernelBackend, type_name: str, rng: np.random.Generator) -> Result:
    values = rng.random((250, 2560), np.float32)
    table = quantiser(type_name)(values) if type_name.endswith("_K") else Weights.from_floats(values, type_name)
    with closing(backend.bind_trial(Program(Embed(table)), table.rows)) as engine:
        actual = run(engine, [table.rows])
        result = compare(actual, table.to_floats(), 0)
        result.timing = f"time={milliseconds(engine, table.rows, 'embed'):.3f}ms"
    # As in llama.cpp's log, this figure is the format's loss. The verdict does not rest on it.
    result.avg_err = float(np.abs(actual - values).mean())
    return result


def _extreme(backend: KernelBackend, type_name: str, rng: np.random.Generator) -> Result:
    table = extreme_weights(type_name, rng)
    return compare(run_program(backend, Program(Embed(table)), [table.rows - 1, 1]), table.to_floats(), 0)


def extreme_weights(type_name: str, rng: np.random.Generator) -> Weights:
    """Random blocks, then blocks of one repeated byte, under every pair of extreme scales."""
    table = random_weights(type_name, 203, 768, rng)
    if type_name == "F16":
        table.data.view(np.float16)[:, ::2] = rng.choice(_EXTREME_HALVES, (table.rows, table.columns // 2))
    if form := BLOCK_FORMATS.get(type_name):
        blocks = table.data.reshape(-1, table.type.block_bytes)
        fill, d, dmin = np.indices((2 * len(_EXTREME_BYTES), *2 * _EXTREME_HALVES.shape)).reshape(3, -1)
        filled = np.flatnonzero(fill < len(_EXTREME_BYTES))
        blocks[filled] = _EXTREME_BYTES[fill[filled], None]
        halves = _EXTREME_HALVES.view(np.uint16)
        bits = halves[d] if form.d.bits == 16 else _EXTREME_D[d]
        form.d.write(blocks[: len(d)], bits[:, None].repeat(form.d_count, 1))
        if form.dmin_at is not None:
            blocks.view(np.uint16)[: len(dmin), form.dmin_at // 2] = halves[dmin]
    return table
