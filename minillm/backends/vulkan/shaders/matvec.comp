#version 460
// A product with a few tokens, bound by memory and latency. A workgroup takes QUADS quads, and its threads share k.
#include "common.glsl"
#ifdef ROUTED
#include "routed.glsl"
#else
#include "product.glsl"
#endif
#include "weights.glsl"

layout(constant_id = 17) const uint QUADS = 2;
layout(constant_id = 18) const uint TOKENS = 1;
layout(constant_id = 19) const uint DEPTH = 2;  // octets that a thread loads before it uses the first
layout(constant_id = 20) const bool NORMED = false;
layout(constant_id = 21) const bool RAGGED = false;  // k is not whole octets, so a slot of x may start anywhere

const uint RESULTS = QUADS * TOKENS;
shared vec4 subgroup_sums[RESULTS * MOST_SUBGROUPS];
shared float subgroup_squares[TOKENS * MOST_SUBGROUPS];

vec4 sums[RESULTS];
float squares[TOKENS];
Cell cells[DEPTH * QUADS];
uint x_starts[TOKENS];

// Four columns of a row, with zeros past its end.
vec4 load_four(ConstVec4s row, uint start, uint four) {
    if (!RAGGED) return row.at[start + four];
    vec4 values;
    UNROLLED(i, 4) values[i] = ConstFloats(row).at[start + min(4 * four + i, COLUMNS - 1)];
    return mix(vec4(0), values, lessThan(4 * four + uvec4(0, 1, 2, 3), uvec4(COLUMNS)));
}

void accumulate(uint depth, uint octet, bool inside) {
    vec4 left[TOKENS], right[TOKENS];
    UNROLLED(t, TOKENS) {
        left[t] = mix(vec4(0), load_four(ConstVec4s(p.x), x_starts[t], 2 * octet), bvec4(inside));
        right[t] = mix(vec4(0), load_four(ConstVec4s(p.x), x_starts[t], 2 * octet + 1), bvec4(inside));
        if (NORMED) {  // the division by the root mean square can wait for the sums
            squares[t] += dot(left[t], left[t]) + dot(right[t], right[t]);
            left[t] *= load_four(p.gain, 0, 2 * octet);
            right[t] *= load_four(p.gain, 0, 2 * octet + 1);
        }
    }
    UNROLLED(q, QUADS) {
        vec4 scale, offset, values[8];
        cell_scales(cells[depth * QUADS + q], octet, scale, offset);
        UNROLLED(i, 8) values[i] = code_value(cells[depth * QUADS + q], octet, i);
        UNROLLED(t, TOKENS) {
            vec4 sum = vec4(0);
            UNROLLED(i, 8) sum = fma(values[i], vec4(i < 4 ? left[t][i % 4] : right[t][i % 4]), sum);
            sums[t * QUADS + q] += scale * sum;
            if (MIN_SIGN != 0) sums[t * QUADS + q] += offset * dot(left[t] + right[t], vec4(1));
        }
    }
}

void main() {
    if (!find_work(GROUP.y, TOKENS, GROUP.x * QUADS, QUADS)) return;
    load_code_values();
    UNROLLED(t, TOKENS) x_starts[t] = x_start(GROUP.y * TOKENS + t);
    // The first threads each finish one result.
    uint quad = GROUP.x * QUADS + THREAD % QUADS, token = GROUP.y * TOKENS + THREAD / QUADS;
    bool finishes = THREAD < RESULTS && is_result(quad, token);
    vec4 residual = vec4(0);
    if (finishes) residual = load_residual(quad, token);

    UNROLLED(i, RESULTS) sums[i] = vec4(0);
    UNROLLED(t, TOKENS) squares[t] = 0;
    for (uint first = THREAD; first < p.octets; first += DEPTH * THREADS) {
        UNROLLED(d, DEPTH) UNROLLED(q, QUADS) {
            uint octet = min(first + d * THREADS, p.octets - 1);
            load_cell(cells[d * QUADS + q], weight_quad(GROUP.x * QUADS + q), octet);
        }
        UNROLLED(d, DEPTH) accumulate(d, min(first + d * THREADS, p.octets - 1), first + d * THREADS < p.octets);
    }

    UNROLLED(i, RESULTS) sums[i] = subgroupAdd(sums[i]);
    if (NORMED) UNROLLED(t, TOKENS) squares[t] = subgroupAdd(squares[t]);
    if (subgroupElect()) {
        UNROLLED(i, RESULTS) subgroup_sums[gl_SubgroupID * RESULTS + i] = sums[i];
        if (NORMED) UNROLLED(t, TOKENS) subgroup_squares[gl_SubgroupID * TOKENS + t] = squares[t];
    }
    barrier();
    if (!finishes) return;
    vec4 sum = vec4(0);
    float square = 0;
    for (uint s = 0; s < gl_NumSubgroups; s++) {
        sum += subgroup_sums[s * RESULTS + THREAD];
        if (NORMED) square += subgroup_squares[s * TOKENS + THREAD / QUADS];
    }
    if (NORMED) sum *= inversesqrt(square / float(COLUMNS) + p.epsilon);
    store_result(quad, token, sum + residual);
}
