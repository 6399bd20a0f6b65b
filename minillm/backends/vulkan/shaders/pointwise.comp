#version 460
// y = softcap(clamp(activation(gate) * x * scale + bias + residual)), where every part but x is optional.
// Without a gate, the activation is of x.
#include "common.glsl"
#include "assignments.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, gate, bias, residual;
    ConstFloats route;  // if present, x is the sum of its slots, each times its share
    Tokens tokens;  // if present, only the output rows of x are taken
    Floats y;
    uint width, x_stride, gate_stride, residual_stride, y_stride, activation, used, pooling;
    float scale, cap, low, high;
} p;

const uint MEAN = 0, FIRST = 1;

void main() {
    uint column = GROUP.x * THREADS + THREAD, row = GROUP.y, x_row = row, count = 1;
    if (column >= p.width) return;
    if (PRESENT(p.tokens)) {
        x_row = p.tokens.at[row].output_row;
        uint earlier = p.tokens.at[row].pooled - 1;
        if (p.pooling == MEAN || p.pooling == FIRST) x_row -= earlier;
        if (p.pooling == MEAN) count += earlier;
    }
    uint at = x_row * p.x_stride + column, shares = row * route_stride(p.used) + p.used;
    float y = p.x.at[at];
    for (uint i = 1; i < count; i++) y += p.x.at[at + i * p.x_stride];
    if (count > 1) y /= float(count);
    if (PRESENT(p.route)) {
        y *= p.route.at[shares];
        for (uint slot = 1; slot < p.used; slot++) y += p.x.at[at + slot * p.width] * p.route.at[shares + slot];
    }
    y *= p.scale;
    if (PRESENT(p.gate)) y *= activate(p.gate.at[row * p.gate_stride + column], p.activation);
    else y = activate(y, p.activation);
    if (PRESENT(p.bias)) y += p.bias.at[column];
    if (PRESENT(p.residual)) y += p.residual.at[row * p.residual_stride + column];
    y = bounded(y, p.low, p.high);
    p.y.at[row * p.y_stride + column] = p.cap > 0 ? softcap(y, p.cap) : y;
}
