#version 460
// Adds the partial sums of a product whose k was split, in slice order.
#include "common.glsl"
#include "product.glsl"

void main() {
    uint quad = GROUP.x * THREADS + THREAD, token = GROUP.y;
    if (quad >= p.quads) return;
    vec4 sums = vec4(0);
    for (uint slice = 0; slice < p.slices; slice++) sums += p.partials.at[(slice * p.tokens + token) * p.quads + quad];
    store_result(quad, token, sums + load_residual(quad, token));
}
