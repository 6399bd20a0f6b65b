#version 460
// Chooses each token's experts. A workgroup takes a token, and each expert counts those that beat it. They compare as
// integers, which are in order whatever the logits hold, so exactly `used` are chosen. A logit that is not finite makes
// every share NaN.
#include "common.glsl"
#include "reduce.glsl"
#include "assignments.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats logits, bias;
    Floats route;
    uint experts, used, logit_stride, softmax, normalised, groups, groups_used;
} p;

const float LEAST_SHARES = 1.0 / 16384;  // as in reference.py
const uint BATCH = 8;                    // loads in flight
shared uint keys[MOST_EXPERTS + BATCH], chosen[MOST_EXPERTS / 32], group_keys[MOST_GROUPS];
shared float shares[MOST_USED];
float top, total;

#define MY_EXPERTS for (uint expert = THREAD; expert < p.experts; expert += THREADS)

float logit(uint expert) { return p.logits.at[GROUP.y * p.logit_stride + expert]; }

float share(uint expert) { return p.softmax != 0 ? exp(logit(expert) - top) / total : sigmoid(logit(expert)); }

bool is_finite(float x) { return floatBitsToUint(x) << 1 < 0xff000000u; }

// Never 0.
uint in_order(float x) {
    uint bits = floatBitsToUint(x);
    return bits >> 31 == 0 ? bits + 0x80000000u : -bits;
}

// Leaves a key only to the experts of the best groups. A thread takes a group.
void drop_groups() {
    uint size = p.experts / p.groups, first = THREAD * size, end = min(first + size, p.experts), rank = 0;
    float best = -1e38, second = -1e38;
    for (uint expert = first; expert < end; expert++) {
        float score = share(expert);
        if (PRESENT(p.bias)) score += p.bias.at[expert];
        second = max(second, min(best, score));
        best = max(best, score);
    }
    uint key = in_order(p.softmax != 0 ? best : best + second);
    if (THREAD < p.groups) group_keys[THREAD] = key;
    barrier();
    for (uint other = 0; other < p.groups; other++) rank += uint(group_keys[other] > key - uint(other < THREAD));
    for (uint expert = first; expert < end && rank >= p.groups_used; expert++) keys[expert] = 0;
}

void main() {
    vec2 mine = vec2(0, -INFINITY);
    MY_EXPERTS mine = vec2(mine.x + float(!is_finite(logit(expert))), max(mine.y, logit(expert)));
    vec2 found = sum_and_max(mine);
    bool finite = found.x == 0;
    top = found.y, total = 0;
    if (THREAD < MOST_EXPERTS / 32) chosen[THREAD] = 0;
    barrier();
    MY_EXPERTS total += exp(logit(expert) - top);
    total = sum_and_max(vec2(total)).x;

    // Without a bias the logits have the shares' order, and keep it where f32 shares would round to a tie.
    MY_EXPERTS {
        float score = logit(expert);
        if (PRESENT(p.bias)) score = share(expert) + p.bias.at[expert];
        keys[expert] = in_order(score);
    }
    if (THREAD < BATCH) keys[p.experts + THREAD] = 0;  // below every expert's
    if (p.groups > p.groups_used) drop_groups();
    barrier();
    MY_EXPERTS {
        uint key = keys[expert], rank = 0;
        for (uint first = 0; first < p.experts; first += BATCH) {
            UNROLLED(i, BATCH) rank += uint(keys[first + i] > key - uint(first + i < expert));  // ties go to the lower
        }
        if (rank < p.used && key != 0) atomicOr(chosen[expert / 32], 1u << expert % 32);
    }
    barrier();

    uint start = GROUP.y * route_stride(p.used);
    MY_EXPERTS if ((chosen[expert / 32] >> expert % 32 & 1) != 0) {
        uint slot = bitCount(chosen[expert / 32] & (1u << expert % 32) - 1);
        for (uint word = 0; word < expert / 32; word++) slot += bitCount(chosen[word]);
        p.route.at[start + slot] = float(expert);
        shares[slot] = share(expert);
    }
    barrier();
    if (THREAD >= p.used) return;
    float sum = 0;
    for (uint slot = 0; slot < p.used; slot++) sum += shares[slot];
    float result = p.normalised != 0 ? shares[THREAD] / max(sum, LEAST_SHARES) : shares[THREAD];
    Words(p.route).at[start + p.used + THREAD] = finite ? floatBitsToUint(result) : 0x7fc00000u;
}
