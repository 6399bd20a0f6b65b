#version 460
// A product with many tokens. A workgroup takes a tile of ROWS x TOKENS, and walks k in steps of OCTETS octets. Both
// operands pass through shared memory as f16, and are summed in f32. Compiled with and without COOPMAT,
// and with and without ROUTED.
#ifdef COOPMAT
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#include "common.glsl"
#ifdef ROUTED
#include "routed.glsl"
#else
#include "product.glsl"
#endif
#include "weights.glsl"

layout(constant_id = 17) const uint ROWS = 64;
layout(constant_id = 18) const uint TOKENS = 64;
layout(constant_id = 19) const uint OCTETS = 4;
layout(constant_id = 20) const uint PATCH_ROWS = 4;  // a patch is the share of one thread, or with COOPMAT one subgroup
layout(constant_id = 21) const uint PATCH_TOKENS = 4;
layout(constant_id = 22) const bool ALIGNED = false;  // k is a whole number of steps
layout(constant_id = 23) const uint STAGES = 1;
layout(constant_id = 24) const uint WEIGHT_LOADERS = 0;  // threads that only load; with none, those that compute do it
layout(constant_id = 25) const uint X_LOADERS = 0;
layout(constant_id = 26) const uint SHARED_SIZE = 640;

const uint COMPUTERS = THREADS - WEIGHT_LOADERS - X_LOADERS;
const uint PATCHES_ACROSS = TOKENS / PATCH_TOKENS;
const uint STRIDE = OCTETS + 1;  // odd, so that neighbouring rows fall in different banks
const uint STAGE_SIZE = (ROWS + TOKENS) * STRIDE;
shared uvec4 staged[SHARED_SIZE];  // a stage is the rows' octets, then the tokens'

// Tiles that read the same weights are neighbours in the grid.
#define FIRST_TOKEN (GROUP.x * TOKENS)
#define FIRST_QUAD (GROUP.y * (ROWS / 4))
#define SLICE gl_WorkGroupID.z

void finish(uint quad, uint token, vec4 sums) {
    if (!is_result(quad, token)) return;
    sums *= x_scale(token);
#ifndef ROUTED
    if (SLICES > 1) p.partials.at[(SLICE * p.tokens + token) * p.quads + quad] = sums;
#endif
    if (SLICES == 1) store_result(quad, token, sums + load_residual(quad, token));
}

#ifdef COOPMAT
#include "patch_coopmat.glsl"
#else
#include "patch_scalar.glsl"
#endif

// Each operand is loaded by a team of threads: a step ahead into registers, and from there into shared memory.
const uint CELLS = ROWS / 4 * OCTETS, WEIGHT_TEAM = WEIGHT_LOADERS > 0 ? WEIGHT_LOADERS : COMPUTERS;
const uint X_OCTETS = TOKENS * OCTETS, X_TEAM = X_LOADERS > 0 ? X_LOADERS : COMPUTERS;
const uint CELLS_EACH = (CELLS + WEIGHT_TEAM - 1) / WEIGHT_TEAM, X_EACH = (X_OCTETS + X_TEAM - 1) / X_TEAM;
Cell cells[CELLS_EACH];
uvec4 xs[X_EACH];
uint x_starts[X_EACH];

#define MY_SHARE(each, team, total) \
    UNROLLED(i, each) if (member < team && (total % team == 0 || member + i * team < total))

uint clamped(uint octet) { return ALIGNED ? octet : min(octet, p.octets - 1); }

void load_weights(uint member, uint step) {
    MY_SHARE(CELLS_EACH, WEIGHT_TEAM, CELLS) {
        uint item = member + i * WEIGHT_TEAM;
        load_cell(cells[i], weight_quad(FIRST_QUAD + item / OCTETS), clamped(step * OCTETS + item % OCTETS));
    }
}

void load_x(uint member, uint step) {
    MY_SHARE(X_EACH, X_TEAM, X_OCTETS) {
        uint item = member + i * X_TEAM;
        xs[i] = p.x.at[x_starts[i] + clamped(step * OCTETS + item % OCTETS)];
    }
}

void stage_weights(uint member, uint step, uint stage) {
    MY_SHARE(CELLS_EACH, WEIGHT_TEAM, CELLS) {
        uint item = member + i * WEIGHT_TEAM;
        vec4 weights[8];
        cell_weights(cells[i], clamped(step * OCTETS + item % OCTETS), weights);
        UNROLLED(row, 4) {
            uvec4 halves;
            UNROLLED(pair, 4) halves[pair] = packHalf2x16(vec2(weights[2 * pair][row], weights[2 * pair + 1][row]));
            staged[stage + (item / OCTETS * 4 + row) * STRIDE + item % OCTETS] = halves;
        }
    }
}

void stage_x(uint member, uint step, uint stage) {
    MY_SHARE(X_EACH, X_TEAM, X_OCTETS) {
        uint item = member + i * X_TEAM;
        bool inside = ALIGNED || step * OCTETS + item % OCTETS < p.octets;
        staged[stage + (ROWS + item / OCTETS) * STRIDE + item % OCTETS] = inside ? xs[i] : uvec4(0);
    }
}

void main() {
    if (!find_work(GROUP.x, TOKENS, FIRST_QUAD, ROWS / 4)) return;
    load_code_values();
    // Outside its team a thread's number is too large, if need be by wrapping around.
    uint weight_member = WORKER - (WEIGHT_LOADERS > 0 ? COMPUTERS : 0);
    uint x_member = WORKER - (X_LOADERS > 0 ? COMPUTERS + WEIGHT_LOADERS : 0);
    if (COMPUTERS == THREADS) weight_member = x_member = WORKER % THREADS;  // lets the compiler drop the team tests
    bool computes = COMPUTERS == THREADS || PATCH < ROWS / PATCH_ROWS * PATCHES_ACROSS;
    uint first_row = PATCH / PATCHES_ACROSS * PATCH_ROWS, across = PATCH % PATCHES_ACROSS;

    uint steps = ceil_div(p.octets, OCTETS), slice_steps = ceil_div(steps, SLICES);
    uint first = SLICE * slice_steps, last = min(first + slice_steps, steps);
    clear_patch();
    UNROLLED(i, X_EACH) x_starts[i] = x_start(FIRST_TOKEN + (x_member + i * X_TEAM) / OCTETS % TOKENS);
    load_weights(weight_member, min(first, steps - 1));
    load_x(x_member, min(first, steps - 1));
    for (uint step = first; step < last; step++) {
        uint stage = step % STAGES * STAGE_SIZE;
        stage_weights(weight_member, step, stage);
        stage_x(x_member, step, stage);
        barrier();
        load_weights(weight_member, min(step + 1, last - 1));
        load_x(x_member, min(step + 1, last - 1));
        if (computes) multiply_patch(stage, first_row, across);
        if (STAGES == 1) barrier();  // with two stages, the next is filled while this one is read
    }
    if (STAGES > 1) barrier();
    finish_patch(computes, first_row, across);
}
