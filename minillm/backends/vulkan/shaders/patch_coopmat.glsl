// A matmul patch in one subgroup's cooperative matrices, each of MATRIX_TOKENS x MATRIX_ROWS.
layout(constant_id = 27) const uint MATRIX_TOKENS = 16;
layout(constant_id = 28) const uint MATRIX_ROWS = 16;
layout(constant_id = 29) const uint MATRIX_DEPTH = 16;

#define WORKER (gl_SubgroupID * gl_SubgroupSize + gl_SubgroupInvocationID)
#define PATCH gl_SubgroupID
#define Sums coopmat<float, gl_ScopeSubgroup, MATRIX_TOKENS, MATRIX_ROWS, gl_MatrixUseAccumulator>

const uint DOWN = PATCH_ROWS / MATRIX_ROWS, ACROSS = PATCH_TOKENS / MATRIX_TOKENS;
const uint STRIP_MATRICES = DOWN > 1 ? 2 : 1;
Sums sums[DOWN * ACROSS];

void clear_patch() { UNROLLED(t, ACROSS) UNROLLED(r, DOWN) sums[t * DOWN + r] = Sums(0); }

void multiply_patch(uint stage, uint first_row, uint across) {
    UNROLLED(part, OCTETS * 8 / MATRIX_DEPTH) {
        uint start = stage + part * MATRIX_DEPTH / 8;
        coopmat<float16_t, gl_ScopeSubgroup, MATRIX_DEPTH, MATRIX_ROWS, gl_MatrixUseB> weights[DOWN];
        UNROLLED(r, DOWN) {
            uint at = start + (first_row + r * MATRIX_ROWS) * STRIDE;
            coopMatLoad(weights[r], staged, at, STRIDE, gl_CooperativeMatrixLayoutColumnMajor);
        }
        UNROLLED(t, ACROSS) {
            coopmat<float16_t, gl_ScopeSubgroup, MATRIX_TOKENS, MATRIX_DEPTH, gl_MatrixUseA> x;
            uint at = start + (ROWS + across * PATCH_TOKENS + t * MATRIX_TOKENS) * STRIDE;
            coopMatLoad(x, staged, at, STRIDE, gl_CooperativeMatrixLayoutRowMajor);
            UNROLLED(r, DOWN) sums[t * DOWN + r] = coopMatMulAdd(x, weights[r], sums[t * DOWN + r]);
        }
    }
}

// Which thread holds which element is the driver's secret, so sums go through shared memory, a strip at a time.
// Loaders meet the barriers too: lavapipe ends a workgroup when any subgroup of it ends.
void finish_patch(bool computes, uint first_row, uint across) {
    const uint QUADS = STRIP_MATRICES * MATRIX_ROWS / 4, STRIP_STRIDE = QUADS + 2;
    uint strip = PATCH * MATRIX_TOKENS * STRIP_STRIDE;
    UNROLLED(t, ACROSS) UNROLLED(s, DOWN / STRIP_MATRICES) {
        if (computes) UNROLLED(r, STRIP_MATRICES) {
            uint which = t * DOWN + s * STRIP_MATRICES + r, at = strip + r * MATRIX_ROWS / 4;
            coopMatStore(sums[which], staged, at, STRIP_STRIDE, gl_CooperativeMatrixLayoutRowMajor);
        }
        subgroupBarrier();
        for (uint i = gl_SubgroupInvocationID; computes && i < MATRIX_TOKENS * QUADS; i += gl_SubgroupSize) {
            uint token = FIRST_TOKEN + across * PATCH_TOKENS + t * MATRIX_TOKENS + i / QUADS;
            vec4 quad_sums = uintBitsToFloat(staged[strip + i / QUADS * STRIP_STRIDE + i % QUADS]);
            finish(FIRST_QUAD + first_row / 4 + s * QUADS + i % QUADS, token, quad_sums);
        }
        subgroupBarrier();
    }
}
