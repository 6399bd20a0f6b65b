#version 460
// Makes matmul's f16 input, with an optional norm. Real activations overflow f16, so each token is scaled by a power
// of two, which matmul undoes. A workgroup takes a token, or one slot of it.
#include "common.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstVec4s x, gain;
    Uvec2s halves;  // rows are padded with zeros to whole octets
    Floats scale;
    uint width, slots, x_stride;  // a slot's width; the stride is in floats
    float epsilon;
} p;

vec4 load(uint i, inout float squares) {
    if (4 * i >= p.width) return vec4(0);
    bvec4 inside = lessThan(4 * i + uvec4(0, 1, 2, 3), uvec4(p.width));
    uint start = GROUP.y * p.x_stride + GROUP.x * p.width;
    vec4 x;
    if (start % 4 == 0) x = p.x.at[start / 4 + i];
    else UNROLLED(j, 4) x[j] = ConstFloats(p.x).at[start + min(4 * i + j, p.width - 1)];
    x = mix(vec4(0), x, inside);
    squares += dot(x, x);
    if (PRESENT(p.gain)) x = mix(vec4(0), x * p.gain.at[i], inside);
    return x;
}

void main() {
    uint count = 2 * ceil_div(p.width, 8), row = GROUP.y * p.slots + GROUP.x;
    float squares = 0;
    vec4 largest = vec4(0);
    for (uint i = THREAD; i < count; i += THREADS) largest = max(largest, abs(load(i, squares)));
    vec2 total = sum_and_max(vec2(squares, max(max(largest.x, largest.y), max(largest.z, largest.w))));

    // The largest value lands in [2^14, 2^15).
    uint exponent = max(floatBitsToUint(total.y) >> 23, 15) - 14;
    float down = uintBitsToFloat(exponent << 23), up = uintBitsToFloat(254 - exponent << 23);
    for (uint i = THREAD; i < count; i += THREADS) {
        vec4 x = load(i, squares) * up;
        p.halves.at[row * count + i] = uvec2(to_halves(x.xy), to_halves(x.zw));
    }
    if (PRESENT(p.gain)) down *= inversesqrt(total.x / float(p.width) + p.epsilon);
    if (THREAD == 0) p.scale.at[row] = isinf(total.y) ? total.y : down;
}
