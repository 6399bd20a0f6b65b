#version 460
// Work on runs of columns, such as heads: a bias, a norm, RoPE, then a residual or a store to the KV cache.
// Every part is optional. A workgroup takes one run of one token, and a thread two neighbouring columns at a time.
#include "common.glsl"
#include "cache.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const uint Q8_SIZE = 0;  // the head size, where the cache is q8_0
layout(constant_id = 2) const bool MIXED = false;
shared float unmixed[Q8_SIZE + 8];
shared vec4 to_round[(Q8_SIZE + 7) / 8 * 2 + 1];

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, bias, gain;
    ConstFloats angles;  // (tokens, cosine or sine, pairs)
    ConstFloats residual;
    Tokens tokens;
    Addresses caches;
    Floats y;
    uint size, runs, pairs, neox, centred, gain_runs;
    uint x_stride, residual_stride, y_stride, cache_step, position_mask;
    float scale, epsilon;
} p;

float mean = 0;

float biased(uint column) {
    float x = p.x.at[GROUP.y * p.x_stride + GROUP.x * p.size + column] * p.scale;
    if (PRESENT(p.bias)) x += p.bias.at[GROUP.x * p.size + column];
    return x - mean;
}

float gained(uint column) {
    float x = biased(column);
    if (PRESENT(p.gain)) x *= p.gain.at[GROUP.x % p.gain_runs * p.size + column];
    return x;
}

float turned(uint column) {
    if (column >= p.size) return 0;
    if (column >= 2 * p.pairs) return gained(column);
    bool second = p.neox != 0 ? column >= p.pairs : column % 2 == 1;
    uint apart = p.neox != 0 ? p.pairs : 1, first = second ? column - apart : column;
    uint at = GROUP.y * 2 * p.pairs + (p.neox != 0 ? first : first / 2);
    float cosine = p.angles.at[at], sine = p.angles.at[at + p.pairs], left = gained(first), right = gained(first + apart);
    return second ? left * sine + right * cosine : left * cosine - right * sine;
}

// Compared as integers, NaN is the largest, so it reaches the scale.
float block_peak(uint block) {
    uvec4 peaks = uvec4(0);
    for (uint word = 8 * block; word < min(8 * block + 8, code_words(Q8_SIZE)); word++)
        peaks = max(peaks, floatBitsToUint(to_round[word]) & 0x7fffffffu);
    return uintBitsToFloat(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)));
}

void store_q8(Words cache, uint start) {
    barrier();
    for (uint word = THREAD; word < code_words(Q8_SIZE); word += THREADS) {
        vec4 four = vec4(0);
        if (MIXED && word / 8 < Q8_SIZE / 32) {
            for (uint row = 0; row < 32; row++) four += hadamard_signs(4 * word, row) * unmixed[word / 8 * 32 + row] / 4;
        } else UNROLLED(i, 4) four[i] = unmixed[4 * word + i];
        to_round[word] = four;
    }
    barrier();
    for (uint word = THREAD; word < code_words(Q8_SIZE); word += THREADS) {
        float peak = block_peak(word / 8);
        uvec4 codes = (uvec4(ivec4(roundEven(to_round[word] * (peak > 0 ? 127 / peak : 0)))) & 255) << uvec4(0, 8, 16, 24);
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
    if (p.centred != 0) {
        float sum = 0;
        for (uint column = THREAD; column < p.size; column += THREADS) sum += biased(column);
        mean = sum_and_max(vec2(sum)).x / float(p.size);
        barrier();
    }
    if (PRESENT(p.gain)) {
        float squares = 0;
        for (uint column = THREAD; column < p.size; column += THREADS) squares += biased(column) * biased(column);
        norm = inversesqrt(sum_and_max(vec2(squares)).x / float(p.size) + p.epsilon);
    }
    for (uint column = 2 * THREAD; column < padded; column += 2 * THREADS) {
        vec2 y = norm * vec2(turned(column), turned(column + 1));
        if (Q8_SIZE > 0) {
            UNROLLED(i, 2) unmixed[column + i] = unpackHalf2x16(to_halves(y))[i];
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
