#version 460
// Work on runs of columns, such as heads: a bias, an RMS norm, RoPE, then a residual or a store to the KV cache.
// Every part is optional. A workgroup takes one run of one token, and a thread two neighbouring columns at a time.
#include "common.glsl"
#include "cache.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const uint Q8_SIZE = 0;  // the head size, where the cache is q8_0
shared vec2 to_round[(Q8_SIZE + 63) / 64 * 32 + 1];

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, bias, gain;
    ConstFloats turns;  // (positions, cosine or sine, pairs)
    ConstFloats residual;
    Tokens tokens;
    Addresses caches;
    Floats y;
    uint size, runs, pairs, neox;
    uint x_stride, residual_stride, y_stride, cache_step, position_mask;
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

float block_peak(uint block) {
    vec2 peaks = vec2(0);
    for (uint i = 16 * block; i < min(16 * block + 16, 2 * code_words(Q8_SIZE)); i++) {
        peaks = mix(max(peaks, abs(to_round[i])), to_round[i], isnan(to_round[i]));
        if (any(isnan(peaks))) return peaks.x + peaks.y;
    }
    return max(peaks.x, peaks.y);
}

void store_q8(Words cache, uint start) {
    barrier();
    for (uint word = THREAD; word < code_words(Q8_SIZE); word += THREADS) {
        float peak = block_peak(word / 8);
        vec4 four = vec4(to_round[2 * word], to_round[2 * word + 1]);
        uvec4 codes = (uvec4(ivec4(roundEven(four * (peak > 0 ? 127 / peak : 0)))) & 255) << uvec4(0, 8, 16, 24);
        cache.at[start + word] = codes.x | codes.y | codes.z | codes.w;
        if (word % 16 == 0)
            cache.at[start + code_words(Q8_SIZE) + word / 16] = to_halves(vec2(peak, block_peak(word / 8 + 1)) / 127);
    }
}

void main() {
    uint token = GROUP.y, position = p.tokens.at[token].position, padded = 8 * ceil_div(p.size, 8);
    uvec2 cache = uvec2(0);
    if (PRESENT(p.caches)) cache = p.caches.at[token * p.cache_step];
    uint row = (position & p.position_mask) * p.runs + GROUP.x;
    float norm = 1;
    if (PRESENT(p.gain)) {
        float squares = 0;
        for (uint column = THREAD; column < p.size; column += THREADS) squares += biased(column) * biased(column);
        norm = inversesqrt(sum_and_max(vec2(squares)).x / float(p.size) + p.epsilon);
    }
    for (uint column = 2 * THREAD; column < padded; column += 2 * THREADS) {
        vec2 y = norm * vec2(turned(column, position), turned(column + 1, position));
        if (Q8_SIZE > 0) {
            to_round[column / 2] = unpackHalf2x16(to_halves(y));
        } else if (PRESENT(p.caches)) {
            Words(cache).at[(row * padded + column) / 2] = to_halves(y);
        } else UNROLLED(i, 2) if (column + i < p.size) {
            uint at = GROUP.x * p.size + column + i;
            if (PRESENT(p.residual)) y[i] += p.residual.at[token * p.residual_stride + at];
            p.y.at[token * p.y_stride + at] = y[i];
        }
    }
    if (Q8_SIZE > 0) store_q8(Words(cache), row * q8_row_words(Q8_SIZE));
}
