"""The dispatches of one product, with a matrix or with a stack of experts."""

from collections.abc import Callable
from typing import NamedTuple, get_args

from minillm import program as ops
from minillm.backends.vulkan.device import Region
from minillm.backends.vulkan.dispatch import Dispatch, Stage
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.matrix import Matrix
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.variants import MatVec, Variant
from minillm.picker.cost import Shape
from minillm.program import Activation
from minillm.rounding import ceil_div

ACTIVATIONS = (*get_args(Activation), None)  # numbered as in common.glsl
THREADS = 128  # every device allows this many
ADD_SLICES = Kernel("add_slices", (THREADS,))
ROUTE, SORT = Kernel("route", (THREADS,)), Kernel("sort", (THREADS,))
_TILE_HEADER = 2  # words, as in assignments.glsl


class Rows(NamedTuple):
    """Floats on the device, a row a token. Rows start on 16 bytes, and can be read up to a whole octet."""

    region: Region
    stride: int  # floats

    def skip(self, rows: int = 0, columns: int = 0) -> "Rows":
        return Rows(self.region.part(4 * (rows * self.stride + columns)), self.stride)


class Operands(NamedTuple):
    matrix: Matrix
    x: Rows
    y: Rows
    tokens: int
    gain: Region | None = None  # of a norm before the product
    epsilon: float = 0.0
    activation: Activation | None = None  # of a gate after it
    residual: Rows | None = None


def halve(operands: Operands, scratch: Callable[[int], Region], slots: int = 1) -> tuple[Dispatch, Rows, Region]:
    """Makes a tile's input: a row of halves for each slot of each token, and a scale for each row."""
    matrix, x, rows = operands.matrix, operands.x, operands.tokens * slots
    halves, scales = Rows(scratch(rows * matrix.octets * 16), matrix.octets * 4), scratch(4 * rows)
    regions = (x.region, operands.gain, halves.region, scales)
    sizes = (matrix.columns, slots, x.stride, operands.epsilon)
    return Dispatch(Kernel("halve", (THREADS,)), (slots, operands.tokens, 1), regions, sizes), halves, scales


def product_stages(operands: Operands, variant: Variant, slices: int, scratch: Callable[[int], Region]) -> list[Stage]:
    matrix, x, y, tokens, gain, epsilon, activation, residual = operands
    x_scale, prepare, multiply, add = None, [], [], []
    if isinstance(variant, MatVec):
        kernel = variant.kernel(matrix.type, normed=gain is not None)
    else:
        kernel = variant.kernel(matrix.type)
        halving, x, x_scale = halve(operands, scratch)
        prepare.append(halving)

    for first_quad, quads, weights in matrix.parts:
        partials = scratch(slices * tokens * quads * 16) if slices > 1 else None
        added = residual.skip(columns=4 * first_quad).region if residual else None
        result = y.skip(columns=(2 if activation else 4) * first_quad).region
        addresses = (weights, x.region, gain, x_scale, partials, added, result)
        numbers = (
            *(*matrix.arguments, quads, tokens, matrix.octets, slices),
            *(x.stride // 4, residual.stride // 4 if residual else 0, y.stride // 4),
            *(ACTIVATIONS.index(activation), epsilon),
        )
        down, across = ceil_div(4 * quads, variant.rows), ceil_div(tokens, variant.tokens)
        grid = (down, across, 1) if isinstance(variant, MatVec) else (across, down, slices)
        work = variant.rows * variant.tokens * matrix.columns // slices
        multiply.append(Dispatch(kernel, grid, addresses, numbers, work))
        if partials:
            add.append(Dispatch(ADD_SLICES, (ceil_div(quads, THREADS), tokens, 1), addresses, numbers))
    return [Stage("matmul", commands) for commands in (prepare, multiply, add) if commands]


def typical_shape(stack: Matrix, tokens: int, used: int) -> Shape:
    """The plain product that has the same work, if tokens choose their experts at random."""
    chosen = round(stack.experts * (1 - (1 - used / stack.experts) ** tokens))
    return Shape(stack.type, chosen * stack.rows, round(tokens * used / chosen), padded(stack.columns))


def expert_stages(
    op: ops.ExpertMatmul,
    operands: Operands,
    route: Region,
    affine: Region | None,
    limit: float,
    variant: Variant,
    scratch: Callable[[int], Region],
) -> list[Stage]:
    """The host never learns the route, so grids allow for any."""
    stack, x, y, tokens, gain, epsilon, activation, _ = operands
    used, slots = op.route.used, op.x.width // stack.columns
    prepare, entries, tiles = [], route, tokens * used
    if variant.tokens > 1:
        chosen = min(stack.experts, tiles)  # a tile can be opened for one entry, but only once for each expert
        tiles = chosen + (tiles - chosen) // variant.tokens
        entries = scratch(4 * tiles * (_TILE_HEADER + variant.tokens))
        sizes = (tokens, used, stack.experts, tiles, variant.tokens)
        prepare.append(Dispatch(SORT, (1, 1, 1), (route, entries), sizes))

    down = ceil_div(stack.rows, variant.rows)
    if isinstance(variant, MatVec):
        ragged = stack.columns % 8 > 0
        kernel, grid = variant.kernel(stack.type, normed=gain is not None, routed=True, ragged=ragged), (down, tiles, 1)
        unit, slot_stride = 1 if ragged else 4, stack.columns
    else:
        kernel, grid = variant.kernel(stack.type, routed=True), (tiles, down, 1)
        halving, halves, gain = halve(operands, scratch, slots)
        prepare.append(halving)
        x, unit, slot_stride = Rows(halves.region, slots * halves.stride), 4, halves.stride

    numbers = (
        *(ceil_div(stack.rows, 4), stack.octets, stack.columns, used, op.width // used),
        *(x.stride // unit, slot_stride // unit * (slots > 1), y.stride),
        *(ACTIVATIONS.index(activation), epsilon, limit),
    )
    addresses = (x.region, gain, entries, affine, y.region)
    work = variant.rows * variant.tokens * stack.columns
    multiply = [
        Dispatch(kernel, grid, (weights, *addresses), (*stack.arguments, first_quad, quads, *numbers), work)
        for first_quad, quads, weights in stack.parts
    ]
    return [Stage("expert matmul", commands) for commands in (prepare, multiply) if commands]
