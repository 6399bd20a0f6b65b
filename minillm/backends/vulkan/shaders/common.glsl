// Shaders get buffers as device addresses in their push constants, so there are no descriptor sets.
// Every block of push constants starts with `first_group`, then addresses, then numbers, as dispatch.py packs them.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_shader_subgroup_arithmetic : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 128;  // Metal sizes no array by gl_WorkGroupSize
const uint MOST_SUBGROUPS = THREADS / 4;  // a driver may choose any subgroup size from 4 up

#define THREAD gl_LocalInvocationID.x
#define GROUP (gl_WorkGroupID.xy + p.first_group)  // a grid above the device's limit is run in parts
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); i++)
#define INFINITY uintBitsToFloat(0x7f800000u)
#define PRESENT(address) (uvec2(address) != uvec2(0))
#define ARRAY(type, bytes, Name) layout(buffer_reference, buffer_reference_align = bytes) buffer Name { type at[]; }

ARRAY(float, 4, Floats);
ARRAY(vec2, 8, Vec2s);
ARRAY(vec4, 16, Vec4s);
ARRAY(uint, 4, Words);
ARRAY(uvec2, 8, Uvec2s);
readonly ARRAY(float, 4, ConstFloats);
readonly ARRAY(uint, 4, ConstWords);
readonly ARRAY(vec4, 16, ConstVec4s);
readonly ARRAY(uvec4, 16, ConstUvec4s);
readonly ARRAY(uvec2, 8, Addresses);

// What changes between replays of one recording. There is an entry for each token of the step.
struct Token {
    uint position;    // in its sequence's cache
    uint span_end;    // the position after its span's last
    uint causal;      // whether its span is
    uint output_row;  // entry i names the last token of those that give row i of the output
    uint pooled;      // entry i counts the tokens that are pooled into row i
    uint span_start;  // entry i names the first token of span i
};
readonly ARRAY(Token, 8, Tokens);

const uint IDENTITY = 0, SILU = 1, GELU = 2, SIGMOID = 3, QUICK_GELU = 4, EXACT_GELU = 5, TANH = 6, RELU2 = 7;
const uint NO_ACTIVATION = 8;

uint ceil_div(uint a, uint b) { return (a + b - 1) / b; }

float sigmoid(float x) { return 1.0 / (1.0 + exp(-x)); }

// Some drivers' own tanh gives NaN for large arguments.
float softcap(float x, float cap) { return cap * (2.0 * sigmoid(2.0 * x / cap) - 1.0); }

// The normal distribution's share below x, within 1e-7: Abramowitz and Stegun's formula 26.2.17.
float normal_share(float x) {
    float t = 1.0 / (1.0 + 0.2316419 * abs(x));
    float series = t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
    float tail = 0.39894228 * exp(-0.5 * x * x) * series;
    return x < 0 ? tail : 1.0 - tail;
}

float activate(float x, uint activation) {
    if (activation == IDENTITY) return x;
    if (activation == EXACT_GELU) return x * normal_share(x);
    if (activation == TANH) return softcap(x, 1.0);
    if (activation == RELU2) return x * max(x, 0.0);
    float steeper = activation == QUICK_GELU ? 1.702 * x : x;
    float share = sigmoid(activation == GELU ? 1.5957691216 * (x + 0.044715 * x * x * x) : steeper);
    return activation == SIGMOID ? share : x * share;
}

// A driver's own clamp may lose NaN.
float bounded(float x, float low, float high) { return floatBitsToUint(x) << 1 > 0xff000000u ? x : clamp(x, low, high); }

// packHalf2x16 may truncate, so round to nearest even first. Saturates, and keeps NaN.
uint to_halves(vec2 x) {
    const float LARGEST = 65504.0;
    uvec2 bits = floatBitsToUint(clamp(x, -LARGEST, LARGEST));
    vec2 rounded = uintBitsToFloat((bits + 0xfffu + (bits >> 13 & 1u)) & ~0x1fffu);
    return packHalf2x16(mix(rounded, x, greaterThan(floatBitsToUint(x) << 1, uvec2(0xff000000u))));
}

vec4 from_halves(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }
