"""The dispatches of a product with a stack of experts. The host never learns the route, so grids allow for any."""

from collections.abc import Callable

from minillm import program as ops
from minillm.backends.vulkan.device import Region
from minillm.backends.vulkan.dispatch import Dispatch, Stage
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.matrix import Matrix
from minillm.backends.vulkan.products import ACTIVATIONS, THREADS, Operands, Rows, halve
from minillm.backends.vulkan.spirv import Kernel
from minillm.backends.vulkan.variants import MatVec, Variant
from minillm.picker.cost import Shape
from minillm.rounding import ceil_div

ROUTE, SORT = Kernel("route", (THREADS,)), Kernel("sort", (THREADS,))
_TILE_HEADER = 2  # words, as in assignments.glsl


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
    stack, x, y, tokens, gain, epsilon, activation, _ = operands
    used, slots = op.route.used, op.x.width // stack.columns
    prepare, entries, tiles = [], route, tokens * used
    if variant.tokens > 1:
        chosen = min(stack.experts, tiles)  # a tile can be opened for one entry, but only once for each expert
        tiles = chosen + (tiles - chosen) // variant.tokens
        entries = scratch(4 * tiles * (_TILE_HEADER + variant.tokens))
        prepare.append(
            Dispatch(SORT, (1, 1, 1), (route, entries), (tokens, used, stack.experts, tiles, variant.tokens))
        )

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
