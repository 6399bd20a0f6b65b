#version 460
// Work on runs of columns, such as heads: a bias, an RMS norm, RoPE, then a residual or a store to the KV cache.
// Every part is optional. A workgroup takes one run of one token, and a thread two neighbouring columns at a time.
#include "common.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, bias, gain;
    ConstFloats turns;  // (positions, cosine or sine, pairs)
    ConstFloats residual;
    Tokens tokens;
    Addresses caches;  // each (positions, runs, size padded to whole octets) of f16
    Floats y;
    uint size, runs, pairs, neox;
    uint x_stride, residual_stride, y_stride, cache_step;
    float scale, epsilon;
} p;

float biased(uint column) {
    float x = p.x.at[GROUP.y * p.x_stride + GROUP.x * p.size + column] * p.scale;
    if (PRESENT(p.bias)) x += p.bias.at[GROUP.x * p.size + column];
    return x;
}

float gained(uint column) {
    float x = biased(column);
    if (PRESENT(p.gain)) x *= p.gain.at[column];
    return x;
}

float turned(uint column, uint position) {
    if (column >= p.size) return 0;
    if (column >= 2 * p.pairs) return gained(column);
    bool second = p.neox != 0 ? column >= p.pairs : column % 2 == 1;
    uint apart = p.neox != 0 ? p.pairs : 1, first = second ? column - apart : column;
    uint at = position * 2 * p.pairs + (p.neox != 0 ? first : first / 2);
    float cosine = p.turns.at[at], sine = p.turns.at[at + p.pairs], left = gained(first), right = gained(first + apart);
    return second ? left * sine + right * cosine : left * cosine - right * sine;
}

void main() {
    uint token = GROUP.y, position = p.tokens.at[token].position, padded = 8 * ceil_div(p.size, 8);
    uvec2 cache = uvec2(0);
    if (PRESENT(p.caches)) cache = p.caches.at[token * p.cache_step];
    float norm = 1;
    if (PRESENT(p.gain)) {
        float squares = 0;
        for (uint column = THREAD; column < p.size; column += THREADS) squares += biased(column) * biased(column);
        norm = inversesqrt(sum_and_max(vec2(squares)).x / float(p.size) + p.epsilon);
    }
    for (uint column = 2 * THREAD; column < padded; column += 2 * THREADS) {
        vec2 y = norm * vec2(turned(column, position), turned(column + 1, position));
        if (PRESENT(p.caches)) {
            Words(cache).at[((position * p.runs + GROUP.x) * padded + column) / 2] = to_halves(y);
        } else UNROLLED(i, 2) if (column + i < p.size) {
            uint at = GROUP.x * p.size + column + i;
            if (PRESENT(p.residual)) y[i] += p.residual.at[token * p.residual_stride + at];
            p.y.at[token * p.y_stride + at] = y[i];
        }
    }
}
