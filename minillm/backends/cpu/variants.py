"""The registry of matmul variants: each register tile of an instruction set, in each cache blocking."""

from dataclasses import dataclass, replace

import numpy as np

from minillm.backends.cpu import records
from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels import Kernel, tiles
from minillm.backends.cpu.library import Library
from minillm.picker.cost import Candidate
from minillm.quant.formats import FLOAT_TYPES
from minillm.quant.types import TYPES
from minillm.rounding import round_up

MOST_TILE_TOKENS = 8  # buffers have this many spare rows, which a last tile may run into
_TASK_ROWS = 32
_BYTES_IN_FLIGHT = 1792  # a mat-vec's prefetches, over all its panels. With more, they queue and it slows by a tenth.
_WHOLE_K = 2**30
# (tokens, k): few tokens with all of k, or many tokens with a slice of k short enough that its weights stay in L1.
_BLOCKINGS = ((32, _WHOLE_K), (128, 2048))


@dataclass(frozen=True)
class Variant(Candidate):
    panels: int = 1
    k_block: int = _WHOLE_K

    @property
    def kernel(self) -> Kernel:
        return Kernel(tiles.tile, (self.type, self.panels, self.nr), direct=True)

    def record(self, library: Library) -> np.ndarray:
        fields = {
            "kernel": library.address(self.kernel),
            "panels": self.panels,
            "rows": self.mr,
            "tokens": self.nr,
            "task_rows": max(self.mr, _TASK_ROWS),
            "token_block": self.token_block,
            "lookahead": _BYTES_IN_FLIGHT * min(self.nr, 3) // self.panels,
            "k_blocks": self.k_block // TYPES[self.type].block_size,
        }
        return records.make(records.TILE, fields)


def variants_of(isa: Isa, type_name: str) -> list[Variant]:
    shapes = isa.float_tiles if type_name in FLOAT_TYPES else isa.block_tiles
    # selftest reports three of the tiles under the size letters of llama.cpp's log.
    letters = {shapes[0]: ("S",), shapes[len(shapes) // 2]: ("M",), shapes[-1]: ("L",)}
    variants = []
    for panels, nr in shapes:
        mr = panels * isa.lanes
        for index, (tokens, k_block) in enumerate(_BLOCKINGS if nr > 2 else _BLOCKINGS[:1]):
            name = f"{mr}x{nr}" + (f"-k{k_block}" if index else "")
            traits = () if index else letters.get((panels, nr), ())
            variant = Variant(type_name, name, mr, nr, traits=traits, panels=panels)
            variants.append(replace(variant, token_block=round_up(tokens, nr), k_block=k_block))
    return variants


def k_slices(m: int, k: int) -> int:
    """Split k where the rows cannot occupy the threads. Only the shape decides, since it changes the order of sums."""
    return 4 if m <= 64 and k >= 2048 else 1
