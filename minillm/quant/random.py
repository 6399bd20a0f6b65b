"""Random weights, made directly in a fast type, for stand-in models, checks and timings."""

import numpy as np

from minillm.quant.formats import BLOCK_FORMATS, Field
from minillm.quant.types import TYPES
from minillm.quant.weights import Weights
from minillm.rounding import ceil_div


def random_weights(type_name: str, rows: int, columns: int, rng: "np.random.Generator") -> Weights:
    """Every code and scale occurs. The mean is near 0 and the variance near 1 / columns, so outputs stay near 1."""
    kind = TYPES[type_name]
    if type_name not in BLOCK_FORMATS:
        values = (rng.random((rows, columns), np.float32) - 0.5) * np.float32(np.sqrt(12 / columns))
        if type_name == "F16":
            return Weights("", kind, columns, values.astype(np.float16).view(np.uint8))
        if type_name == "BF16":
            return Weights("", kind, columns, (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8))
        return Weights.from_floats(values)

    form = BLOCK_FORMATS[type_name]
    size = rows * kind.row_bytes(columns)
    blocks = rng.bit_generator.random_raw(ceil_div(size, 8)).view(np.uint8)[:size].reshape(-1, kind.block_bytes)
    products = np.outer(_values(form.scales), form.table or _values(form.codes))
    d = (rng.random(len(blocks), np.float32) + 0.5) / (products.std() * np.sqrt(columns))
    d *= rng.integers(0, 2, len(blocks), np.int8) * 2 - 1
    halves = blocks.view(np.float16)
    halves[:, form.d_at // 2] = d
    if form.dmin_at is not None:
        halves[:, form.dmin_at // 2] = -form.min_sign * d * products.mean() / _values(form.mins).mean()
    return Weights("", kind, columns, blocks.reshape(rows, -1))


def _values(field: Field | None) -> np.ndarray:
    return np.ones(1) if field is None else np.array(field.values)
