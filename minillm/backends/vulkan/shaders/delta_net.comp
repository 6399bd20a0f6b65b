#version 460
// The gated delta rule.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats queries, keys, values, decay, strength, decay_rate;
    Tokens tokens;
    Addresses memories;  // each (heads, key size, value size)
    Floats y;
    uint token_count, spans, key_heads, key_run, value_size;
    uint query_stride, key_stride, value_stride, decay_stride, strength_stride, y_stride;
} p;

const bool CORRECTS = true;

float strength(uint token, uint head, float step) { return sigmoid(p.strength.at[token * p.strength_stride + head]); }

float skip(uint head) { return 0; }

#include "recurrence.glsl"
