"""Kernels that change how numbers are stored: packing weights, dequantising a row, quantising activations."""

from collections import defaultdict
from functools import reduce
from itertools import product
from operator import or_

from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.kernels.layout import EACH_BYTE, QUAD, SLICE, Block, layout_of
from minillm.backends.cpu.kernels.maths import ROUNDER
from minillm.backends.cpu.kernels.tiles import load_floats
from minillm.backends.cpu.vector import (
    F32,
    I8,
    I16,
    I32,
    U16,
    U32,
    Floats,
    Int,
    Pointer,
    Strip,
    Vector,
    constant,
    loop,
    maximum,
    select,
    strips,
)


def pack(isa: Isa, type_name: str, *, out: Pointer, rows: Pointer, blocks: Int) -> None:
    """Interleave `lanes` rows of a file's tensor into one panel."""
    layout = layout_of(isa, type_name)
    starts = [rows + blocks * (lane * layout.block_bytes) for lane in range(isa.lanes)]

    def transpose(target: Pointer, at: Int | int, size: int, count: int) -> None:
        target.store(_interleaved([(start + at).load(U32 if size == 4 else U16, count) for start in starts]))

    if layout.block_size == 1:
        for first, count in strips(blocks, 16 // layout.block_bytes):
            transpose(out + first * layout.panel_block_bytes, first * layout.block_bytes, layout.block_bytes, count)
        return
    in_fours = layout.slices * layout.slice_bytes // 16 * 16  # bytes of codes that can go four words at a time
    for block in loop(blocks):
        packed, source = out + block * layout.panel_block_bytes, block * layout.block_bytes
        for at in loop(in_fours, 16):
            transpose(packed + layout.packed_at(layout.codes_at) + at * isa.lanes, source + layout.codes_at + at, 4, 4)
        for offset, size in layout.units.items():
            if not 0 <= offset - layout.codes_at < in_fours:
                transpose(packed + layout.packed_at(offset), source + offset, size, 1)
        _rearrange_codes(Block(layout, packed, isa.lanes))


def _interleaved(runs: list[Vector]) -> Vector:
    return runs[0] if len(runs) == 1 else _interleaved(runs[::2]).interleave(_interleaved(runs[1::2]))


def _rearrange_codes(block: Block) -> None:
    layout = block.layout
    words: dict[tuple[int, int], list[Vector]] = defaultdict(list)
    for index, (quad, pieces) in product(range(layout.slices), enumerate(layout.quad_pieces)):
        codes = block.quad(layout.form.codes, index * SLICE // QUAD + quad).view(U32)
        for word, shift, width, to_bit in pieces:
            words[index, word].append((codes << shift - to_bit) & (2**width - 1) * EACH_BYTE << shift)
    for (index, word), parts in words.items():
        (block.slice_at(index) + word * block.lanes).store(reduce(or_, parts))


def dequantise(isa: Isa, type_name: str, *, out: Floats, row: Pointer, width: Int) -> None:
    """One row, as the file has it. The products are taken in the gguf package's order, so the bits are the same."""
    layout = layout_of(isa, type_name)
    if layout.block_size == 1:
        for at in strips(width, isa.lanes):
            out[at] = load_floats(isa, type_name, row + at.start * layout.block_bytes, at.lanes)
        return
    form = layout.form
    for index in loop(width / layout.block_size):
        block = Block(layout, row + index * layout.block_bytes, lanes=1)
        for group in range(layout.groups):
            scale, offset = block.half(form.d_at), block.half(form.dmin_at) if form.dmin_at else None
            if form.scales:
                scale *= block.values(form.scales, group // QUAD).pick([group % QUAD]).to(I32).to(F32)
            if form.mins and offset:
                offset *= block.values(form.mins, group // QUAD).pick([group % QUAD]).to(I32).to(F32)
            for first in range(group * form.group_size, (group + 1) * form.group_size, QUAD):
                codes = block.values(form.codes, first // QUAD)
                if form.table:
                    whole = codes.pick([*range(QUAD)] * isa.lanes)
                    codes = isa.look_up(constant(form.table, I8), whole).pick(range(QUAD))
                weights = codes.to(I32).to(F32) * scale
                at = Strip(index * layout.block_size + first, QUAD)
                out[at] = weights + offset * form.min_sign if offset else weights


def quantise(isa: Isa, type_name: str, *, out: Pointer, x: Floats, width: Int) -> None:
    """Round a row of activations to int8 blocks, laid out for one type's tiles."""
    layout = layout_of(isa, type_name)
    size = layout.form.group_size
    for index in loop(width / layout.block_size):
        block = out + index * layout.input_block_bytes
        groups = [Strip(index * layout.block_size + group * size, size) for group in range(layout.groups)]
        # Compared as integers, NaN is the largest, so it reaches the scale and the result.
        largest = reduce(maximum, (abs(x[at]).view(I32).fold(maximum, isa.lanes) for at in groups))
        largest = largest.fold(maximum).view(F32)
        scale, inverse = largest / 127, select(largest > 1e-36, 127 / largest, 0)
        (block + layout.input_scale_at).store(scale)
        for group in loop(layout.groups):
            rounded = x[groups[0].after(group * size)] * inverse + ROUNDER
            codes = rounded.view(I32) - constant(ROUNDER, F32).view(I32)
            (block + group * size).store(codes.to(I8))
            sums = block + layout.input_sums_at
            if layout.zero:
                (sums + group * 4).store(isa.start_sums(codes, layout.zero))
            elif layout.form.mins:
                (sums + group * I16.size).store(codes.fold().to(I16))
            elif layout.form.dmin_at:
                sums.store(codes.fold().to(F32) * scale)
