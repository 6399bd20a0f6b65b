// A matmul patch in one thread's registers. Its tokens are PATCHES_ACROSS apart, which avoids bank conflicts.
#define WORKER THREAD
#define PATCH THREAD

const uint PATCH_QUADS = PATCH_ROWS / 4;
vec4 sums[PATCH_QUADS * PATCH_TOKENS];

void clear_patch() { UNROLLED(t, PATCH_TOKENS) UNROLLED(q, PATCH_QUADS) sums[t * PATCH_QUADS + q] = vec4(0); }

void multiply_patch(uint stage, uint first_row, uint across) {
    [[dont_unroll]] for (uint octet = 0; octet < OCTETS; octet++) {
        uvec4 weights[PATCH_ROWS];
        UNROLLED(row, PATCH_ROWS) weights[row] = staged[stage + (first_row + row) * STRIDE + octet];
        UNROLLED(t, PATCH_TOKENS) {
            uvec4 x = staged[stage + (ROWS + across + t * PATCHES_ACROSS) * STRIDE + octet];
            UNROLLED(row, PATCH_ROWS) UNROLLED(pair, 4) {
                vec2 w = unpackHalf2x16(weights[row][pair]), two = unpackHalf2x16(x[pair]);
                uint at = t * PATCH_QUADS + row / 4;
                sums[at][row % 4] = fma(w.y, two.y, fma(w.x, two.x, sums[at][row % 4]));
            }
        }
    }
}

void finish_patch(bool computes, uint first_row, uint across) {
    if (computes) UNROLLED(t, PATCH_TOKENS) UNROLLED(q, PATCH_QUADS) {
        finish(FIRST_QUAD + first_row / 4 + q, FIRST_TOKEN + across + t * PATCHES_ACROSS, sums[t * PATCH_QUADS + q]);
    }
}
