#version 460
// Attention with a running softmax. A workgroup takes HEADS heads of TOKENS neighbouring tokens, which all read
// one cache head, and walks the past THREADS positions at a time.
#include "common.glsl"
#include "attention.glsl"
#include "cache.glsl"

layout(constant_id = 2) const uint HEADS = 1;
layout(constant_id = 3) const uint TOKENS = 1;
layout(constant_id = 4) const uint BATCH = 1;  // loads in flight; it divides OCTETS and KEY_OCTETS
layout(constant_id = 5) const bool Q8 = false;
layout(constant_id = 6) const uint KEY_SIZE = 64;
layout(constant_id = 7) const uint LATENT = 0;  // 1 if the values add to the scores, through the latent queries

const uint QUERIES = HEADS * TOKENS, OCTETS = (HEAD_SIZE + 7) / 8, KEY_OCTETS = (KEY_SIZE + 7) / 8;
const uint QUERY_OCTETS = KEY_OCTETS + LATENT * OCTETS;
const uint LANES = THREADS / OCTETS;  // threads that share the positions for one octet of the values
shared vec4 queries[QUERIES * QUERY_OCTETS * 2];
shared float weights[THREADS * QUERIES];
shared float by_subgroup[MOST_SUBGROUPS * QUERIES];
shared vec4 by_lane[THREADS * 2];

float tops[QUERIES], totals[QUERIES], scores[QUERIES];
vec4 sums[QUERIES * 2];

#define HEAD(q) (GROUP.x * HEADS + (q) % HEADS)
#define TOKEN(q) (GROUP.y * TOKENS + (q) / HEADS)

// Rows of `size`, into each query's octets from `place` on.
void load_queries(ConstFloats rows, uint stride, uint size, uint place, bool mixed) {
    uint quads = (size + 7) / 8 * 2;
    for (uint i = THREAD; i < QUERIES * quads; i += THREADS) {
        uint q = i / quads, column = i % quads * 4;
        uint start = min(TOKEN(q), p.token_count - 1) * stride + HEAD(q) * size;
        vec4 four = vec4(0);
        if (mixed && column / 32 < size / 32) {
            start += column / 32 * 32;
            for (uint row = 0; row < 32; row++) four += hadamard_signs(column, row) * rows.at[start + row] / 8;
        } else UNROLLED(j, 4) if (size % 8 == 0 || column + j < size) {
            four[j] = rows.at[start + column + j];
        }
        queries[(q * QUERY_OCTETS + place) * 2 + i % quads] = four * p.scale;
    }
}

// Eight halves; or eight codes and their scale.
uvec4 load_octet(uvec2 cache, uint size, uint position, uint octet) {
    uint row = (position & p.position_mask) * p.cache_heads + HEAD(0) / (p.heads / p.cache_heads);
    if (!Q8) return ConstUvec4s(cache).at[row * ((size + 7) / 8) + octet];
    uint start = row * q8_row_words(size), scales = Words(cache).at[start + code_words(size) + octet / 8];
    start += 2 * octet;
    return uvec4(Words(cache).at[start], Words(cache).at[start + 1], scales >> (octet / 4 % 2 * 16), 0);
}

vec4 four_of(uvec4 octet, uint side) {
    if (!Q8) return from_halves(side == 0 ? octet.xy : octet.zw);
    return vec4(ivec4(uvec4(octet[side]) << uvec4(24, 16, 8, 0)) >> 24) * unpackHalf2x16(octet.z).x;
}

void add_scores(uvec2 keys, uint size, uint place, uint position) {
    for (uint first = 0; first < (size + 7) / 8; first += BATCH) {
        uvec4 key[BATCH];
        UNROLLED(i, BATCH) key[i] = load_octet(keys, size, position, first + i);
        UNROLLED(i, BATCH) UNROLLED(side, 2) {
            vec4 four = four_of(key[i], side);
            UNROLLED(q, QUERIES) {
                vec4 query = queries[(q * QUERY_OCTETS + place + first + i) * 2 + side];
                UNROLLED(j, 4) scores[q] = fma(four[j], query[j], scores[q]);
            }
        }
    }
}

// Turns scores into weights under a new top score, and rescales what was summed under the old one.
void weigh() {
    UNROLLED(q, QUERIES) {
        float top = subgroupMax(scores[q]);
        if (subgroupElect()) by_subgroup[gl_SubgroupID * QUERIES + q] = top;
    }
    barrier();
    UNROLLED(q, QUERIES) {
        float top = tops[q];
        for (uint s = 0; s < gl_NumSubgroups; s++) top = max(top, by_subgroup[s * QUERIES + q]);
        float fade = exp(tops[q] - top), weight = scores[q] == NO_SCORE ? 0 : exp(scores[q] - top);
        weights[THREAD * QUERIES + q] = weight;
        tops[q] = top;
        totals[q] = totals[q] * fade + weight;
        sums[2 * q] *= fade;
        sums[2 * q + 1] *= fade;
    }
    barrier();
}

void add_values(uvec2 values, uint start, uint count) {
    for (uint first = THREAD / OCTETS; first < count && THREAD < LANES * OCTETS; first += BATCH * LANES) {
        uvec4 value[BATCH];
        UNROLLED(i, BATCH)
            value[i] = load_octet(values, HEAD_SIZE, start + min(first + i * LANES, count - 1), THREAD % OCTETS);
        UNROLLED(i, BATCH) UNROLLED(q, QUERIES) {
            uint position = first + i * LANES;
            float weight = position < count ? weights[min(position, THREADS - 1) * QUERIES + q] : 0;
            sums[2 * q] += weight * four_of(value[i], 0);
            sums[2 * q + 1] += weight * four_of(value[i], 1);
        }
    }
}

void finish(uint q) {
    float total = subgroupAdd(totals[q]);
    if (q > 0) barrier();
    if (subgroupElect()) by_subgroup[gl_SubgroupID] = total;
    UNROLLED(side, 2) by_lane[2 * THREAD + side] = sums[2 * q + side];
    barrier();
    for (uint column = THREAD; column < HEAD_SIZE && TOKEN(q) < p.token_count; column += THREADS) {
        float sum = total = 0;
        for (uint s = 0; s < gl_NumSubgroups; s++) total += by_subgroup[s];
        for (uint lane = 0; lane < LANES; lane++) sum += by_lane[lane * OCTETS * 2 + column / 4][column % 4];
        if (p.parts == 1) {
            p.y.at[TOKEN(q) * p.y_stride + HEAD(q) * HEAD_SIZE + column] = sum / total;
        } else {
            uint record = ((TOKEN(q) * p.heads + HEAD(q)) * p.parts + gl_WorkGroupID.z) * RECORD;
            p.partials.at[record + column] = sum;
            if (column == 0) p.partials.at[record + HEAD_SIZE] = tops[q];
            if (column == 0) p.partials.at[record + HEAD_SIZE + 1] = total;
        }
    }
}

void main() {
    uint position = p.tokens.at[TOKEN(0)].position;
    uvec2 keys = p.keys.at[TOKEN(0) * p.cache_step], values = p.values.at[TOKEN(0) * p.cache_step];
    load_queries(p.queries, p.query_stride, KEY_SIZE, 0, Q8);
    if (LATENT != 0) load_queries(p.latent_queries, p.latent_stride, HEAD_SIZE, KEY_OCTETS, false);
    barrier();
    uint oldest = position - min(p.behind, position);
    uint ahead = p.causal + p.tokens.at[TOKEN(0)].causal > 1 ? 0 : p.behind;
    uint end = min(position + TOKENS + ahead, p.tokens.at[TOKEN(0)].span_end);
    uint part_size = ceil_div(end - oldest, p.parts * THREADS) * THREADS;
    oldest += gl_WorkGroupID.z * part_size;
    end = min(end, oldest + part_size);

    UNROLLED(q, QUERIES) {
        tops[q] = NO_SCORE;
        totals[q] = 0;
        sums[2 * q] = sums[2 * q + 1] = vec4(0);
        if (PRESENT(p.sinks) && gl_WorkGroupID.z == 0) {  // as if one thread had already met a score with no value
            tops[q] = p.sinks.at[HEAD(q)];
            totals[q] = float(THREAD == 0);
        }
    }
    for (uint first = oldest; first < end; first += THREADS) {
        uint mine = first + THREAD;
        UNROLLED(q, QUERIES) scores[q] = 0;
        if (mine < end) add_scores(keys, KEY_SIZE, 0, mine);
        if (mine < end && LATENT != 0) add_scores(values, HEAD_SIZE, KEY_OCTETS, mine);
        UNROLLED(q, QUERIES) {
            if (p.cap > 0) scores[q] = softcap(scores[q], p.cap);
            int age = int(position + q / HEADS - mine);
            if (mine >= end || age > int(p.behind) || -age > int(ahead)) scores[q] = NO_SCORE;
        }
        weigh();
        add_values(values, first, min(THREADS, end - first));
    }
    UNROLLED(q, QUERIES) finish(q);
}
