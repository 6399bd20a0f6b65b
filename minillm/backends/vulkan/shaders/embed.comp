#version 460
// Dequantises each token's row of a table. A thread takes an octet.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstUvec4s weights;
    ConstWords rows;  // of the table, for each token
    Vec4s y;
    uint quad_words, high_at, scales_at, d_at;
    uint first_quad, quads;  // of this part of the table
    uint octets;
} p;

#include "weights.glsl"

void main() {
    load_code_values();
    uint octet = GROUP.x * THREADS + THREAD, id = p.rows.at[GROUP.y];
    uint quad = id / 4 - p.first_quad;
    if (octet >= p.octets || quad >= p.quads) return;
    Cell cell;
    vec4 weights[8];
    load_cell(cell, quad, octet);
    cell_weights(cell, octet, weights);
    UNROLLED(side, 2) {
        vec4 row;
        UNROLLED(i, 4) row[i] = weights[4 * side + i][id % 4];
        p.y.at[2 * (GROUP.y * p.octets + octet) + side] = row;
    }
}
