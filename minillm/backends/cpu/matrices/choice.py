"""The matmul variants, one for each register tile, and the picker's choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minillm.backends.cpu.codegen import Isa, Kernel
from minillm.backends.cpu.codegen.isa.portable import Tiles
from minillm.backends.cpu.matrices import blocking
from minillm.picker.cost import Candidate
from minillm.quant.formats import FLOAT_TYPES
from minillm.rounding import ceil_div


@dataclass(frozen=True)
class Variant(Candidate):
    panels: int = 1
    task_rows: int = 1

    @property
    def kernel(self) -> Kernel:
        function = blocking.staged if "staged" in self.traits else blocking.direct
        return Kernel(function, (self.type, self.panels, self.nr), direct=True)


def variants_of(isa: Isa, type_name: str) -> list[Variant]:
    shapes, staged_shapes = isa.float_tiles, Tiles()
    if type_name not in FLOAT_TYPES:
        shapes, staged_shapes = isa.block_tiles, isa.staged_tiles
    # selftest reports three of the tiles under the size letters of llama.cpp's log.
    letters = {shapes[0]: ("S",), shapes[len(shapes) // 2]: ("M",), shapes[-1]: ("L",)}
    variants = []
    for staged, (panels, nr) in [*product([False], shapes), *product([True], staged_shapes)]:
        mr, traits = panels * isa.lanes, ("staged",) if staged else letters.get((panels, nr), ())
        name, (rows, tokens) = f"{mr}x{nr}{'-staged' * staged}", blocking.task_shape(isa, nr, staged)
        variants += [Variant(type_name, name, mr, nr, token_block=tokens, traits=traits, panels=panels, task_rows=rows)]
    return variants


def k_slices(m: int, k: int) -> int:
    """Split k where the rows cannot occupy the threads. Only the shape decides, since it changes the order of sums."""
    return 4 if m <= 64 and k >= 2048 else 1


class Choice(NamedTuple):
    """The picker's tile for each n, worked out once so that a step only looks it up."""

    tiles: list[Kernel]
    by_tokens: np.ndarray  # a Product's `choices`
    k_slices: int
    seconds: np.ndarray  # predicted, for each n

    @classmethod
    def of(cls, variants: Sequence[Variant], picked: np.ndarray, m: int, k: int, seconds: ArrayLike = ()) -> "Choice":
        rows, tokens = np.array([(variant.task_rows, variant.token_block) for variant in variants])[picked].T
        by_tokens = np.stack([picked, ceil_div(m, rows) * ceil_div(np.arange(len(picked)), tokens)], axis=1)
        return cls(
            [v.kernel for v in variants], by_tokens, max(variants[0].split_k, k_slices(m, k)), np.asarray(seconds)
        )


TileChooser = Callable[[str, int, int, int], Choice]  # of a type, m, k and the largest n
