#version 460
// Gathers one field of a tensor, as the file stores it, into the packed layout. A thread makes one word of one row.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    Words blocks;
    Uvec2s pieces;  // two for each integer of a block, as the bytes of a Piece: byte, shift, width, to_bit
    Words packed;
    uint rows, row_bytes, block_bytes;
    uint bits, per_block, per_row, flip;  // of the field's integers
    uint words, field_at, quad_words;
    uint first_row, row_step;  // where the rows go
} p;

uint piece_of(uint block, uint piece) {
    uint at = block + (piece & 255);
    uint byte = p.blocks.at[at / 4] >> at % 4 * 8;
    return bitfieldExtract(byte, int(piece >> 8 & 255), int(piece >> 16 & 255)) << (piece >> 24);
}

void main() {
    uint item = GROUP.x * THREADS + THREAD, row = item / p.words, word = item % p.words;
    if (row >= p.rows) return;
    uint result = 0, per_word = 32 / p.bits;
    for (uint i = 0; i < per_word && word * per_word + i < p.per_row; i++) {
        uint index = word * per_word + i;  // per_block is a power of two
        uint block = row * p.row_bytes + (index >> findLSB(p.per_block)) * p.block_bytes;
        uvec2 pieces = p.pieces.at[index & p.per_block - 1];
        uint value = piece_of(block, pieces.x);
        if (pieces.y != 0) value |= piece_of(block, pieces.y);
        result |= (value ^ p.flip) << i * p.bits;
    }
    uint to_row = p.first_row + row * p.row_step;
    p.packed.at[(to_row / 4 * p.quad_words + p.field_at + word) * 4 + to_row % 4] = result;
}
