// Stands in for product.glsl where the matrix is a stack of experts. A workgroup serves one expert, and its "tokens"
// are entries: each holds one slot of one token. A tile of one entry reads the route itself, and others read it sorted.
#include "assignments.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstUvec4s weights;
    ConstUvec4s x;      // floats for matvec, and halves for matmul
    ConstVec4s gain;    // matvec: of the norm that is fused before it; matmul: undoes the scaling of each row of x
    ConstWords entries;
    ConstVec4s affine;  // (experts, quads, scale or bias)
    Floats y;
    uint quad_words, high_at, scales_at, d_at;
    uint part_start, part_quads;  // the quads of the stack that `weights` holds
    uint quads, octets, columns;  // of one expert
    uint used, width;             // slots of y, and the floats in each
    uint x_stride, slot_stride;   // in 16 bytes, or in floats if RAGGED; no slot stride where the slots share a row
    uint y_stride;                // in floats
    uint activation;              // if there is one, rows alternate between a gate and what it gates
    float epsilon, limit;
} p;

#define SLICES 1
#define COLUMNS p.columns

uint expert, first_entry, entries_taken;
uint record, only_entry;  // the first where tiles are sorted, or else the second

uint in_part(uint quad) { return expert * p.quads + quad - p.part_start; }  // wraps around for an earlier part's

// Whether the workgroup has anything to do.
bool find_work(uint tile, uint size, uint first_quad, uint quads) {
    first_entry = tile * size;
    if (size == 1) {
        uint token = tile / p.used, slot = tile % p.used;
        expert = uint(ConstFloats(p.entries).at[token * route_stride(p.used) + slot]);
        record = 0, entries_taken = 1, only_entry = token * MOST_USED + slot;
    } else {
        record = tile * (TILE_HEADER + size) + TILE_HEADER;
        expert = p.entries.at[record - 2], entries_taken = p.entries.at[record - 1];
    }
    return entries_taken > 0 && in_part(first_quad) + quads - 1 < p.part_quads + quads - 1;
}

// The token, and its slot.
uvec2 occupant(uint entry) {
    uint both = record == 0 ? only_entry : p.entries.at[record + min(entry - first_entry, entries_taken - 1)];
    return uvec2(both / MOST_USED, both % MOST_USED);
}

uint weight_quad(uint quad) { return min(in_part(quad), p.part_quads - 1); }

uint x_start(uint entry) { return occupant(entry).x * p.x_stride + occupant(entry).y * p.slot_stride; }

float x_scale(uint entry) {
    uvec2 place = occupant(entry);
    return ConstFloats(p.gain).at[p.slot_stride > 0 ? place.x * p.used + place.y : place.x];
}

bool is_result(uint quad, uint entry) {
    return quad < p.quads && in_part(quad) < p.part_quads && entry - first_entry < entries_taken;
}

vec4 load_residual(uint quad, uint entry) { return vec4(0); }

void store_result(uint quad, uint entry, vec4 sums) {
    uint at = 2 * (expert * p.quads + quad), count = 4;
    if (PRESENT(p.affine)) sums = sums * p.affine.at[at] + p.affine.at[at + 1];
    if (p.activation != NO_ACTIVATION) {
        if (p.limit > 0) UNROLLED(i, 2) {
            sums[2 * i] = bounded(sums[2 * i], -INFINITY, p.limit);
            sums[2 * i + 1] = bounded(sums[2 * i + 1], -p.limit, p.limit) + 1;
        }
        sums.xy = vec2(activate(sums.x, p.activation), activate(sums.z, p.activation)) * sums.yw;
        count = 2;
    }
    uvec2 place = occupant(entry);
    at = place.x * p.y_stride + place.y * p.width + count * quad;
    if (count == 4 && p.width % 4 == 0) Vec4s(p.y).at[at / 4] = sums;
    else UNROLLED(i, 4) if (i < count && count * quad + i < p.width) p.y.at[at + i] = sums[i];
}
