"""The matmul variants, one for each register tile, and the picker's choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel
from minillm.backends.cpu.matrices import tiles
from minillm.picker.cost import Candidate
from minillm.quant.formats import FLOAT_TYPES
from minillm.rounding import ceil_div

MOST_TILE_TOKENS = 8  # buffers have this many spare rows, which a last tile may run into


@dataclass(frozen=True)
class Variant(Candidate):
    panels: int = 1

    @property
    def kernel(self) -> Kernel:
        return Kernel(tiles.tile, (self.type, self.panels, self.nr), direct=True)


def variants_of(isa: Isa, type_name: str) -> list[Variant]:
    shapes = isa.float_tiles if type_name in FLOAT_TYPES else isa.block_tiles
    # selftest reports three of the tiles under the size letters of llama.cpp's log.
    letters = {shapes[0]: ("S",), shapes[len(shapes) // 2]: ("M",), shapes[-1]: ("L",)}
    variants = []
    for panels, nr in shapes:
        mr, traits = panels * isa.lanes, letters.get((panels, nr), ())
        token_block = tiles.task_shape(mr, nr)[1]
        variants.append(Variant(type_name, f"{mr}x{nr}", mr, nr, token_block=token_block, traits=traits, panels=panels))
    return variants


def k_slices(m: int, k: int) -> int:
    """Split k where the rows cannot occupy the threads. Only the shape decides, since it changes the order of sums."""
    return 4 if m <= 64 and k >= 2048 else 1


class Choice(NamedTuple):
    """The picker's tile for each n, worked out once so that a step only looks it up."""

    tiles: list[Kernel]
    by_tokens: np.ndarray  # a Product's `choices`
    k_slices: int

    @classmethod
    def of(cls, variants: Sequence[Variant], picked: np.ndarray, m: int, k: int) -> "Choice":
        rows, tokens = np.array([tiles.task_shape(variant.mr, variant.nr) for variant in variants])[picked].T
        by_tokens = np.stack([picked, ceil_div(m, rows) * ceil_div(np.arange(len(picked)), tokens)], axis=1)
        return cls([v.kernel for v in variants], by_tokens, max(variants[0].split_k, k_slices(m, k)))


TileChooser = Callable[[str, int, int, int], Choice]  # of a type, m, k and the largest n
