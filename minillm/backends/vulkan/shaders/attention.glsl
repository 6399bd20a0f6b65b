// What the attention kernels share. Where few workgroups would each face a long past, it is cut into parts.
layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats queries, sinks, latent_queries;
    Tokens tokens;
    Addresses keys, values;
    Floats partials;  // (tokens, heads, parts) records: a head's weighted values, its top score and its total weight
    Floats y;
    uint token_count, heads, cache_heads, parts;
    uint behind;  // how many positions a token sees before it, and unless causal after it within its span
    uint causal;  // 2 for always, and 1 in a span that is
    uint query_stride, latent_stride, y_stride, cache_step, position_mask;
    float scale, cap;
} p;

layout(constant_id = 1) const uint HEAD_SIZE = 64;  // of a value
const uint RECORD = HEAD_SIZE + 2;
const float NO_SCORE = -1e30;
