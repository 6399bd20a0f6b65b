"""The kernel that makes a packed panel of a file's rows."""

from collections import defaultdict
from functools import reduce
from operator import or_

from minillm.backends.cpu.codegen import Isa
from minillm.backends.cpu.codegen.flow import Pointer, loop, strips
from minillm.backends.cpu.codegen.vector import U16, U32, Int, Vector
from minillm.backends.cpu.matrices.blocks import EACH_BYTE, QUAD, UNIT_KINDS, Block
from minillm.backends.cpu.matrices.layout import EACH_HALF, SLICE, PackedBlock, layout_of
from minillm.quant.fields import Grid, Piece


def pack(isa: Isa, type_name: str, *, out: Pointer, rows: Pointer, blocks: Int) -> None:
    """Interleave `lanes` rows of a file's tensor into one panel."""
    layout = layout_of(isa, type_name)
    starts = [rows + blocks * (lane * layout.block_bytes) for lane in range(isa.lanes)]

    def transpose(target: Pointer, at: Int | int, size: int, count: int) -> None:
        target.store(_interleaved([(start + at).load(UNIT_KINDS[size], count) for start in starts]))

    if layout.block_size == 1:
        for first, count in strips(blocks, 16 // layout.block_bytes):
            transpose(out + first * layout.panel_block_bytes, first * layout.block_bytes, layout.block_bytes, count)
        return
    recoded, (words_at, words_stop) = layout.filed is not layout.packed, layout.filed.longest_run()
    in_fours = (words_stop - words_at) // 16 * 16  # bytes that can go four words at a time
    room = Pointer.to_stack(layout.block_bytes * isa.lanes)
    for block in loop(blocks):
        target, start = PackedBlock(layout, out + block * layout.panel_block_bytes), block * layout.block_bytes
        source = Block(layout.filed, room if recoded else target.address, isa.lanes)
        for at in loop(in_fours, 16):
            transpose(source.at(words_at) + at * isa.lanes, start + words_at + at, 4, 4)
        for offset, size in layout.filed.units.items():
            if not 0 <= offset - words_at < in_fours:
                transpose(source.at(offset), start + offset, size, 1)
        if recoded:
            _move_factors_and_indices(source, target)
        if layout.code_bits:
            _rearrange_codes(source, target)


def _interleaved(runs: list[Vector]) -> Vector:
    return runs[0] if len(runs) == 1 else _interleaved(runs[::2]).interleave(_interleaved(runs[1::2]))


def _move_factors_and_indices(source: Block, target: PackedBlock) -> None:
    layout, form = target.layout, source.form
    target.at(target.form.d_at).store(source.integer(form.d, 0).to(U16))
    if form.scales and target.form.scales:
        quads = [source.quad(form.scales, quad).view(U32) for quad in range(len(form.scales) // QUAD)]
        _scatter(target.address, quads, [[piece] for piece in target.form.scales.planes[0][::QUAD]], EACH_BYTE)
    if layout.index_bits and isinstance(form.codes, Grid):
        field = form.codes.points[0].indices
        pairs = [source.integer(field, i) | source.integer(field, i + 1) << 16 for i in range(0, len(field), 2)]
        _scatter(target.at(layout.indices_at), pairs, layout.pair_pieces, EACH_HALF)


def _rearrange_codes(source: Block, target: PackedBlock) -> None:
    layout, size = target.layout, QUAD * target.lanes
    codes = Pointer.to_stack(layout.block_size * target.lanes)
    source.write_codes(codes)
    for index in loop(layout.slices) if layout.slices > 1 else [0]:
        first = codes + index * SLICE * target.lanes
        quads = [(first + quad * size).load(U32, target.lanes) for quad in range(SLICE // QUAD)]
        _scatter(target.slice_at(index), quads, layout.quad_pieces, EACH_BYTE)


def _scatter(start: Pointer, vectors: list[Vector], places: list[list[Piece]], each: int) -> None:
    """Store the words that the vectors' pieces make up. `each` has a 1 where each integer of a lane starts."""
    words: dict[int, list[Vector]] = defaultdict(list)
    for vector, pieces in zip(vectors, places, strict=True):
        for word, shift, width, to_bit in pieces:
            words[word].append((vector << shift - to_bit) & (2**width - 1) * each << shift)
    for word, parts in words.items():
        (start + word * vectors[0].lanes).store(reduce(or_, parts))
