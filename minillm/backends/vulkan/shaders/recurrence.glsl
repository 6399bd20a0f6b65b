// A thread keeps one column of one head's memory in registers, and walks the span's tokens.
// The shader that includes this gives CORRECTS, strength() and skip().
#include "span.glsl"

layout(constant_id = 1) const uint KEY_SIZE = 128;
layout(constant_id = 2) const uint BATCH = 8;  // tokens whose inputs are fetched together, to share the wait

const uint FOURS = (KEY_SIZE + 3) / 4;
shared vec4 queries[BATCH * FOURS], keys[BATCH * FOURS];
shared float values[BATCH * THREADS], fades[BATCH], strengths[BATCH];

float softplus(float x) {
    float small = exp(-abs(x));  // log(1 + small) would lose it
    return max(x, 0) + (small < 0.02 ? small * (1 - small * (0.5 - small * (1.0 / 3 - small / 4))) : log(1 + small));
}

void fetch(uint first, uint count, uint head, uint column) {
    for (uint i = THREAD; i < count * FOURS; i += THREADS) {
        uint token = first + i / FOURS, row = i % FOURS * 4, at = head / p.key_run % p.key_heads * KEY_SIZE + row;
        vec4 query = vec4(0), key = vec4(0);
        UNROLLED(j, 4) if (KEY_SIZE % 4 == 0 || row + j < KEY_SIZE) {
            query[j] = p.queries.at[token * p.query_stride + at + j];
            key[j] = p.keys.at[token * p.key_stride + at + j];
        }
        queries[i] = query;
        keys[i] = key;
    }
    UNROLLED(t, BATCH) {
        uint token = first + min(t, count - 1);
        values[t * THREADS + THREAD] = p.values.at[token * p.value_stride + head * p.value_size + column];
    }
    if (THREAD < count) {
        float step = softplus(p.decay.at[(first + THREAD) * p.decay_stride + head]);
        fades[THREAD] = exp(p.decay_rate.at[head] * step);
        strengths[THREAD] = strength(first + THREAD, head, step);
    }
}

void main() {
    Span span = my_span();
    uint groups = ceil_div(p.value_size, THREADS), head = GROUP.x / groups, column = GROUP.x % groups * THREADS + THREAD;
    bool inside = column < p.value_size;
    column = min(column, p.value_size - 1);
    uint start = head * KEY_SIZE * p.value_size + column;

    vec4 memory[FOURS];
    UNROLLED(i, FOURS) memory[i] = vec4(0);
    if (!span.fresh) UNROLLED(i, FOURS) UNROLLED(j, 4) {
        if (4 * i + j < KEY_SIZE) memory[i][j] = span.memory.at[start + (4 * i + j) * p.value_size];
    }
    for (uint first = span.first; first < span.end; first += BATCH) {
        uint count = min(BATCH, span.end - first);
        fetch(first, count, head, column);
        barrier();
        for (uint t = 0; t < count; t++) {
            vec4 recalled = vec4(0), answer = vec4(0);
            UNROLLED(i, FOURS) {
                memory[i] *= fades[t];
                if (CORRECTS) recalled += memory[i] * keys[t * FOURS + i];
            }
            float value = values[t * THREADS + THREAD], written = strengths[t] * (value - dot(recalled, vec4(1)));
            UNROLLED(i, FOURS) {
                memory[i] += written * keys[t * FOURS + i];
                answer += memory[i] * queries[t * FOURS + i];
            }
            if (!CORRECTS) answer.x += skip(head) * value;
            if (inside) p.y.at[(first + t) * p.y_stride + head * p.value_size + column] = dot(answer, vec4(1));
        }
        barrier();
    }
    if (inside) UNROLLED(i, FOURS) UNROLLED(j, 4) {
        if (4 * i + j < KEY_SIZE) span.memory.at[start + (4 * i + j) * p.value_size] = memory[i][j];
    }
}
