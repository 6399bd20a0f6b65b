#version 460
// Puts every slot of every token in a tile of its expert, by a counting sort in one workgroup. The order within an
// expert varies between runs, but no entry's result depends on its neighbours.
#include "common.glsl"
#include "assignments.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats route;
    Words entries;
    uint tokens, used, experts;
    uint tiles, size;  // enough for any route, and the entries in each
} p;

shared uint counts[MOST_EXPERTS], next_entries[MOST_EXPERTS];
shared uint tiles_taken;

uint expert_of(uint i) { return min(uint(p.route.at[i / p.used * route_stride(p.used) + i % p.used]), p.experts - 1); }

void write_header(uint tile, uint expert, uint taken) {
    p.entries.at[tile * (TILE_HEADER + p.size)] = expert;
    p.entries.at[tile * (TILE_HEADER + p.size) + 1] = taken;
}

void main() {
    for (uint expert = THREAD; expert < p.experts; expert += THREADS) counts[expert] = 0;
    barrier();
    for (uint i = THREAD; i < p.tokens * p.used; i += THREADS) atomicAdd(counts[expert_of(i)], 1);
    barrier();
    uint shift = findLSB(p.size);  // sizes are powers of two
    for (uint expert = THREAD; expert < p.experts; expert += THREADS) {
        uint tile = 0;
        for (uint earlier = 0; earlier < expert; earlier++) tile += counts[earlier] + p.size - 1 >> shift;
        next_entries[expert] = tile * p.size;
        for (uint first = 0; first < counts[expert]; first += p.size) {
            write_header(tile++, expert, min(p.size, counts[expert] - first));
        }
        if (expert == p.experts - 1) tiles_taken = tile;
    }
    barrier();
    for (uint tile = tiles_taken + THREAD; tile < p.tiles; tile += THREADS) write_header(tile, 0, 0);
    for (uint i = THREAD; i < p.tokens * p.used; i += THREADS) {
        uint entry = atomicAdd(next_entries[expert_of(i)], 1);
        p.entries.at[entry + ((entry >> shift) + 1) * TILE_HEADER] = i / p.used * MOST_USED + i % p.used;
    }
}
