#version 460
// y = x, but for the chosen rows, which are given.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, given;
    ConstWords chosen;
    Floats y;
    uint width, x_stride, stride;  // the last is that of given and of y
} p;

void main() {
    uint column = GROUP.x * THREADS + THREAD, row = GROUP.y, at = row * p.stride + column;
    if (column >= p.width) return;
    p.y.at[at] = p.chosen.at[row] != 0 ? p.given.at[at] : p.x.at[row * p.x_stride + column];
}
