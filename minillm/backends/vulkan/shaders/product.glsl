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

#define SLICES p.slices
#define COLUMNS (8 * p.octets)

// Where a workgroup's operands lie. Those past the edge repeat the last, so that loads need no tests.
bool find_work(uint tile, uint size, uint first_quad, uint quads) { return true; }
uint weight_quad(uint quad) { return min(quad, p.quads - 1); }
uint x_start(uint token) { return min(token, p.tokens - 1) * p.x_stride; }
float x_scale(uint token) { return p.x_scale.at[token]; }
bool is_result(uint quad, uint token) { return quad < p.quads && token < p.tokens; }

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
