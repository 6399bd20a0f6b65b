"""How pictures are resized and cut into tiles, and how a position table is fitted to a tile."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from minillm.quant.weights import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = Callable[[], "Image"]  # so that nothing is resized for a tile that need not be encoded
Size = tuple[int, int]  # width and height, as Pillow has them
FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}  # by Pillow's numbers


@dataclass(frozen=True, eq=False)
class Tile:
    """What the encoder takes in one step: a whole picture, or a part of one. It becomes a grid of tokens."""

    pixels: Pixels
    rows: int
    columns: int
    causal: bool = True  # or else its tokens see each other in the decoder
    planar: bool = False  # in the decoder, a token's position is its row and column

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def grid(self) -> tuple[int, int] | None:
        return (self.rows, self.columns) if self.planar else None


Layout = list[str | Tile]  # the strings are markers for the prompt


def resized(source: Pixels, size: Size, kind: str) -> Pixels:
    return cache(lambda: source().resize(size, FILTERS[kind]))


def squares(source: Pixels, rows: int, columns: int, side: int) -> Iterator[tuple[int, int, Pixels]]:
    """Each one's row and column, counted from 1, and its pixels."""

    def crop(x: int, y: int) -> "Image":
        return source().crop((x, y, x + side, y + side))

    for row, column in product(range(rows), range(columns)):
        yield row + 1, column + 1, partial(crop, column * side, row * side)


def nearest_grid(size: Size, unit: int, least: int, most: int, least_side: int = 0) -> tuple[int, int]:
    """The rows and columns of squares of `unit` pixels that best keep a size, with `least` to `most` in all."""
    width, height = size
    rows, columns = (max(least_side, round(side / unit)) for side in (height, width))
    if rows * columns > most:
        shrink = math.sqrt(height * width / (most * unit**2))
        rows, columns = (math.floor(side / shrink / unit) for side in (height, width))
    elif rows * columns < least:
        growth = math.sqrt(least * unit**2 / (height * width))
        rows, columns = (math.ceil(side * growth / unit) for side in (height, width))
    return within(rows, columns, most)


def within(rows: int, columns: int, most: int) -> tuple[int, int]:
    """A very thin picture keeps a row or a column, and is squeezed along its length."""
    rows = min(max(rows, 1), most)
    return rows, min(max(columns, 1), most // rows)


def in_merging_order(grid: NDArray, merge: int) -> NDArray:
    """A grid of patches as a list, in which each square that becomes one token lies together."""
    rows, columns, *rest = grid.shape
    return grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2).reshape(-1, *rest)


def blended(table: Floats, centres: NDArray[np.floating], reach: float = 1.0) -> Floats:
    """The table at these places on its first axis, by a triangular filter. BLAS would not give the same bits."""
    near = np.floor(centres - reach).astype(int) + np.arange(1, math.ceil(2 * reach) + 1)[:, None]
    weights = np.maximum(0, 1 - abs(near - centres) / reach) * ((near >= 0) & (near < len(table)))
    shares = (weights / sum(weights)).astype(np.float32)[..., None, None]
    first, *rest = (table[at] * share for at, share in zip(near.clip(0, len(table) - 1), shares, strict=True))
    return sum(rest, first)
