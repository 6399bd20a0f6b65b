#version 460
// y = softcap(activation(gate) * x * scale + bias + residual), where every part but x is optional.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, gate, bias, residual;
    Tokens tokens;  // if present, only the output rows of x are taken
    Floats y;
    uint width, x_stride, gate_stride, residual_stride, y_stride, activation;
    float scale, cap;
} p;

void main() {
    uint column = GROUP.x * THREADS + THREAD, row = GROUP.y, x_row = row;
    if (column >= p.width) return;
    if (PRESENT(p.tokens)) x_row = p.tokens.at[row].output_row;
    float y = p.x.at[x_row * p.x_stride + column] * p.scale;
    if (PRESENT(p.gate)) y *= activate(p.gate.at[row * p.gate_stride + column], p.activation);
    if (PRESENT(p.bias)) y += p.bias.at[column];
    if (PRESENT(p.residual)) y += p.residual.at[row * p.residual_stride + column];
    p.y.at[row * p.y_stride + column] = p.cap > 0 ? softcap(y, p.cap) : y;
}
