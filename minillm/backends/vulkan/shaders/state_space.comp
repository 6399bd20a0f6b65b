#version 460
// Mamba-2's selective scan.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats queries, keys, values, decay, decay_rate, skip;
    Tokens tokens;
    Addresses memories;  // each (heads, key size, value size)
    Floats y;
    uint token_count, spans, key_heads, key_run, value_size;
    uint query_stride, key_stride, value_stride, decay_stride, y_stride;
} p;

const bool CORRECTS = false;

float strength(uint token, uint head, float step) { return step; }

float skip(uint head) { return p.skip.at[head]; }

#include "recurrence.glsl"
