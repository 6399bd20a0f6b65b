// What the kernels of a matrix product share: their arguments, and the work that is fused after the sums.
layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstUvec4s weights;
    ConstUvec4s x;        // floats for matvec, and halves for matmul
    ConstVec4s gain;      // matvec: of the norm that is fused before it
    ConstFloats x_scale;  // matmul: undoes each token's scaling
    Vec4s partials;       // (slices, tokens, quads), where k is split
    ConstVec4s residual;
    Vec4s y;
    uint quad_words, high_at, scales_at, d_at;
    uint quads, tokens, octets, slices;
    uint x_stride, residual_stride, y_stride;  // in 16 bytes
    uint activation;  // if there is one, rows alternate between a gate and what it gates
    float epsilon;
} p;

vec4 load_residual(uint quad, uint token) {
    if (PRESENT(p.residual)) return p.residual.at[token * p.residual_stride + quad];
    return vec4(0);
}

void store_result(uint quad, uint token, vec4 sums) {
    if (p.activation == NO_ACTIVATION) {
        p.y.at[token * p.y_stride + quad] = sums;
    } else {
        vec2 gates = vec2(activate(sums.x, p.activation), activate(sums.z, p.activation));
        Vec2s(p.y).at[token * p.y_stride * 2 + quad] = gates * sums.yw;
    }
}
