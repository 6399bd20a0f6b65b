"""The matmul variants, one for each register tile, and the picker's choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from minillm.backends.cpu.codegen import Isa, Kernel
from minillm.backends.cpu.codegen.isa.portable import Tiles
from minillm.backends.cpu.matrices import blocking, chunking
from minillm.picker.cost import Candidate
from minillm.quant.formats import FLOAT_TYPES
from minillm.rounding import ceil_div


@dataclass(frozen=True)
class Variant(Candidate):
    panels: int = 1
    task_rows: int = 1

    @cached_property  # since a schedule looks each object up once
    def kernel(self) -> Kernel:
        if self.overlaps:
            return Kernel(chunking.chunked, (self.type,), direct=True)
        function = blocking.staged if "staged" in self.traits else blocking.direct
        level = (2,) if "l2" in self.traits else ()
        return Kernel(function, (self.type, self.panels, self.nr, *level), direct=True)


def variants_of(isa: Isa, type_name: str) -> list[Variant]:
    shapes, staged_shapes = isa.float_tiles, Tiles()
    if type_name not in FLOAT_TYPES:
        shapes, staged_shapes = isa.block_tiles, isa.staged_tiles
    # selftest reports three of the tiles under the size letters of llama.cpp's log.
    letters = {shapes[0]: ("S",), shapes[len(shapes) // 2]: ("M",), shapes[-1]: ("L",)}
    variants = []
    for staged, (panels, nr) in [*product([False], shapes), *product([True], staged_shapes)]:
        mr, traits = panels * isa.lanes, ("staged",) if staged else letters.get((panels, nr), ())
        name, tokens = f"{mr}x{nr}{'-staged' * staged}", blocking.task_tokens(nr, staged)
        rows = isa.row_multiple
        variants += [Variant(type_name, name, mr, nr, token_block=tokens, traits=traits, panels=panels, task_rows=rows)]
    if isa.chunked_tiles and type_name not in FLOAT_TYPES:
        nr, rows = isa.chunked_tiles[-1][1], isa.row_multiple
        sizes = {"token_block": chunking.TASK_TURNS * nr, "task_rows": rows}
        variants.insert(len(shapes), Variant(type_name, f"{rows}x{nr}-chunked", rows, nr, traits=("chunked",), **sizes))
    if isa.bytes_in_flight_to_l2:
        variants.insert(1, replace(variants[0], name=f"{variants[0].name}-l2", traits=("l2",)))
    return variants


def k_slices(m: int, k: int) -> int:
    """Split k where the rows cannot occupy the threads. Only the shape decides, since it changes the order of sums."""
    return 4 if m <= 64 and k >= 2048 else 1


class Choice(NamedTuple):
    """The picker's tiles for each n, worked out once so that a step only looks them up."""

    variants: list[Variant]
    by_tokens: np.ndarray  # a Product's `tilings`
    k_slices: int
    seconds: np.ndarray  # predicted, for each n

    @property
    def tiles(self) -> list[Kernel]:
        return [variant.kernel for variant in self.variants]

    @classmethod
    def cheapest(cls, variants: Sequence[Variant], seconds: np.ndarray, m: int, k: int) -> "Choice":
        """`seconds` has each variant's for every n from 0. A tail finds the weights in the cache."""
        n, widths = np.arange(seconds.shape[1]), np.array([variant.nr for variant in variants])[:, None]
        seconds, pads = _never_too_wide(variants, seconds), np.array([[not each.overlaps] for each in variants])
        each, tails = np.arange(len(variants))[:, None], n % widths * (n > widths) * pads
        # What some more tokens cost a tile that has already made one pass.
        with np.errstate(invalid="ignore"):
            first_pass = np.minimum(widths, n[-1])
            warm = seconds[each, np.minimum(first_pass + n[: widths.max()], n[-1])] - seconds[each, first_pass]
        warm[np.isnan(warm) | ~pads | [["staged" in variant.traits] for variant in variants]] = np.inf
        apart = np.where(tails > 0, seconds[each, n - tails] + warm.min(axis=0)[tails], np.inf)
        tails *= apart < seconds
        tile = np.minimum(apart, seconds).argmin(axis=0)
        tail = tails[tile, n]
        used, indices = np.unique([tile, np.where(tail, warm.argmin(axis=0)[tail], tile)], return_inverse=True)
        rows, tokens = np.array([(variant.task_rows, variant.token_block) for variant in variants])[tile].T
        tile, tail_tile = indices.reshape(2, -1)
        by_tokens = np.stack([ceil_div(m, rows) * ceil_div(n, tokens), tokens, tile, tail, tail_tile], axis=1)
        slices = max(variants[0].split_k, k_slices(m, k))
        return cls([variants[index] for index in used], by_tokens, slices, np.minimum(apart, seconds).min(axis=0))


def _never_too_wide(variants: Sequence[Variant], seconds: np.ndarray) -> np.ndarray:
    """A direct tile that covers the tokens beats a wider one of the same rows, even where the fit says otherwise."""
    seconds = seconds.copy()
    for (narrow, own), (wide, other) in product(zip(variants, seconds, strict=True), repeat=2):
        if narrow.kernel.function is blocking.direct and narrow.mr == wide.mr and narrow.nr < wide.nr:
            covered = slice(narrow.nr + 1)
            other[covered][np.isfinite(own[covered])] = np.inf
    return seconds


TileChooser = Callable[[str, int, int, int], Choice]  # of a type, m, k and the largest n
