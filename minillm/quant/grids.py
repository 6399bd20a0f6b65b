"""The rows that the IQ types' indices pick. The grids are read from the gguf package, and only when they are needed."""

import numpy as np
from numpy.typing import NDArray

from minillm.quant.fields import OCTET

Rows = NDArray[np.uint8]  # (indices, OCTET)


def points(type_name: str, first_column: int = 0) -> Rows:
    """Each value as its rank among those that the grid uses. A point of four fills half of a row."""
    import gguf

    quant = getattr(gguf.quants, type_name)
    quant.init_grid()
    ranks = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape)).astype(np.uint8)
    return np.pad(ranks, ((0, 0), (first_column, OCTET - first_column - ranks.shape[1])))


def shifted_points() -> Rows:
    """IQ1's. The index's top bit, which says which way the whole point is shifted, becomes each code's."""
    rows = points("IQ1_S")
    return np.vstack([rows, rows | 4])


def signs(stored: int, to_bit: int) -> Rows:
    """Where only seven are stored, the eighth makes the number of minus signs even."""
    rows = np.arange(2**stored)[:, None] >> np.arange(OCTET) & 1
    if stored < OCTET:
        rows[:, -1] = rows.sum(axis=1) % 2
    return (rows << to_bit).astype(np.uint8)
