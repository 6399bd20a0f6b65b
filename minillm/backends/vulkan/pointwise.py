"""The dispatch of work that treats each column alone."""

import math
from typing import NamedTuple, get_args

from minillm.backends.vulkan.device import Region
from minillm.backends.vulkan.dispatch import Dispatch
from minillm.backends.vulkan.products import ACTIVATIONS, THREADS, Rows
from minillm.backends.vulkan.spirv import Kernel
from minillm.program import Activation, Pooling
from minillm.rounding import ceil_div


class Pointwise(NamedTuple):
    """The arguments of pointwise.comp. Those left at their defaults change nothing."""

    x: Rows
    y: Rows
    rows: int
    width: int
    tokens: Region | None = None  # to take only the output rows of x
    pooling: Pooling = "last"
    route: Region | None = None  # to combine x's slots, of which there are `used`
    used: int = 0
    scale: float = 1.0
    gate: Rows | None = None
    activation: Activation = "identity"
    bias: Region | None = None
    residual: Rows | None = None
    low: float = -math.inf
    high: float = math.inf
    cap: float = 0.0

    def dispatch(self) -> Dispatch:
        (gates, gate_stride), (added, added_stride) = (rows or (None, 0) for rows in (self.gate, self.residual))
        return Dispatch(
            Kernel("pointwise", (THREADS,)),
            (ceil_div(self.width, THREADS), self.rows, 1),
            (self.x.region, gates, self.bias, added, self.route, self.tokens, self.y.region),
            (
                *(self.width, self.x.stride, gate_stride, added_stride, self.y.stride),
                *(ACTIVATIONS.index(self.activation), self.used, get_args(Pooling).index(self.pooling)),
                *map(float, (self.scale, self.cap, self.low, self.high)),
            ),
        )
