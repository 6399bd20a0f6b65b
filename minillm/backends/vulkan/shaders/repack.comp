#version 460
// Gathers one field of a tensor, as the file stores it, into the packed layout. A thread makes one word of one row.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    Words blocks;
    Words steps;  // for each integer of a block: pairs of a Piece's four bytes, and where a table starts or 0
    Words packed;
    uint rows, row_bytes, block_bytes;
    uint bits, per_block, per_row, flip, step_count;  // of the field's integers
    uint words, field_at, quad_words;
    uint first_row;  // where the rows go
} p;

uint byte_at(uint at) { return p.blocks.at[at / 4] >> at % 4 * 8 & 255; }

uint piece_of(uint block, uint piece) {
    uint at = block + (piece & 255), shift = piece >> 8 & 255, width = piece >> 16 & 255;
    uint bits = byte_at(at) | (shift + width > 8 ? byte_at(at + 1) << 8 : 0);
    return bitfieldExtract(bits, int(shift), int(width)) << (piece >> 24);
}

// The OR of its pieces. Where a step names a table, the pieces so far are an index into that.
uint integer_of(uint block, uint index) {
    uint looked_up = 0, pieces = 0;
    for (uint step = index * p.step_count; step < (index + 1) * p.step_count; step++) {
        pieces |= piece_of(block, p.steps.at[2 * step]);
        uint table = p.steps.at[2 * step + 1];
        if (table == 0) continue;
        looked_up |= p.steps.at[table + pieces];
        pieces = 0;
    }
    return looked_up | pieces;
}

void main() {
    uint item = GROUP.x * THREADS + THREAD, row = item / p.words, word = item % p.words;
    if (row >= p.rows) return;
    uint result = 0, per_word = 32 / p.bits;
    for (uint i = 0; i < per_word && word * per_word + i < p.per_row; i++) {
        uint index = word * per_word + i;  // per_block is a power of two
        uint block = row * p.row_bytes + (index >> findLSB(p.per_block)) * p.block_bytes;
        result |= (integer_of(block, index & p.per_block - 1) ^ p.flip) << i * p.bits;
    }
    uint to_row = p.first_row + row;
    p.packed.at[(to_row / 4 * p.quad_words + p.field_at + word) * 4 + to_row % 4] = result;
}
