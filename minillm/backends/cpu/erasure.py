"""Past a sequence's end, its last page still holds whatever text was there before. A saved page must not."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minillm.backends.cpu.codegen.vector import F32, I16
from minillm.backends.cpu.ops.kv_cache import BLOCK, CODE_BYTES, sides
from minillm.backends.cpu.plan import Plan
from minillm.backends.cpu.state import PAGE
from minillm.program import KVCache


def erased_after(used: int, page: np.ndarray, pool: int, plan: Plan) -> np.ndarray:
    """A copy of a page, in which all but the first `used` positions are zero."""
    copy, masks = np.zeros_like(page), {}
    for op in plan.program.windows:
        for cache in (each for each in plan.shared[op] if each.pool == pool):
            if (kind := (cache.head_size, op.type, op.latent)) not in masks:
                masks[kind] = (np.concatenate([*_positions(op, cache, plan)]) < used) * np.uint8(0xFF)
            own = slice(cache.offset, cache.offset + op.heads * len(masks[kind]))
            np.bitwise_and(page[own].reshape(op.heads, -1), masks[kind], out=copy[own].reshape(op.heads, -1))
    return copy


def _positions(op: KVCache, cache: Any, plan: Plan) -> Iterator[np.ndarray]:
    """The position that each byte of a head belongs to, a `Half` at a time."""
    positions = np.arange(PAGE)
    for side in sides(op):
        codes = np.empty(PAGE * cache.padded_size, int)
        codes[cache.place(plan.isa, side, positions, np.arange(cache.padded_size)[:, None])] = positions
        yield positions.repeat(F32.size)
        yield np.tile(positions.repeat(I16.size), cache.padded_size // BLOCK * (op.type == "q8_0"))
        yield codes.repeat(CODE_BYTES[op.type])
