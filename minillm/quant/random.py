"""Random weights, made directly in a fast type, for stand-in models, checks and timings."""

import numpy as np

from minillm.quant.fields import Field, Grid
from minillm.quant.formats import BLOCK_FORMATS, BlockFormat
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
    products = np.outer(_values(form.scales), _code_values(form)) * form.unit
    d = (rng.random(len(blocks), np.float32) + 0.5) / (products.std() * np.sqrt(columns))
    d *= rng.integers(0, 2, len(blocks), np.int8) * 2 - 1
    form.d.write(blocks, _d_bits(form, d, rng))
    if form.dmin_at is not None:
        dmin = -form.min_sign * d * products.mean() / _values(form.mins).mean()
        blocks.view(np.float16)[:, form.dmin_at // 2] = dmin
    return Weights("", kind, columns, blocks.reshape(rows, -1))


def _values(field: Field | None) -> np.ndarray:
    return np.ones(1) if field is None else np.array(field.values)


def _code_values(form: BlockFormat) -> np.ndarray:
    """As often as random bytes give them."""
    if not isinstance(form.codes, Grid):
        return np.array(form.table or form.codes.values)
    values = np.array(form.table)[sum(lookup.rows() for lookup in form.codes.points)]
    return np.stack([values, -values])


def _d_bits(form: BlockFormat, d: np.ndarray, rng: "np.random.Generator") -> np.ndarray:
    """(blocks, d's). The bytes have no sign, and are only near."""
    if form.d_type == "E8M0":
        return np.frexp(d[:, None] * np.sqrt(2))[1] + 126
    if form.d_type == "UE4M3":  # its bits are an f16's, of a number 256 times smaller
        spread = np.abs(d[:, None]) * (rng.random((len(d), form.d_count), np.float32) + 0.5)
        return (spread / 256).astype(np.float16).view(np.uint16) + 64 >> 7
    return d[:, None].astype(np.float16).view(np.uint16)
