#version 460
// A causal convolution of each column over time. The memory holds the last taps - 1 inputs, oldest first.
#include "common.glsl"

layout(push_constant) uniform Arguments {
    uvec2 first_group;
    ConstFloats x, taps, bias;
    Tokens tokens;
    Addresses memories;
    Floats y;
    uint token_count, spans, width, tap_count, x_stride, y_stride, activation;
} p;

#include "span.glsl"

layout(constant_id = 1) const uint COLUMNS = 32;  // for a workgroup, whose other threads share the tokens

// Row i of the memory followed by the span.
float history(Span span, uint i, uint column) {
    if (i + 1 >= p.tap_count) return p.x.at[(span.first + i + 1 - p.tap_count) * p.x_stride + column];
    return span.fresh ? 0 : span.memory.at[i * p.width + column];
}

void main() {
    Span span = my_span();
    uint column = GROUP.x * COLUMNS + THREAD % COLUMNS, count = span.end - span.first;
    for (uint t = THREAD / COLUMNS; t < count && column < p.width; t += THREADS / COLUMNS) {
        float sum = 0;
        for (uint i = 0; i < p.tap_count; i++) sum += p.taps.at[i * p.width + column] * history(span, t + i, column);
        if (PRESENT(p.bias)) sum += p.bias.at[column];
        p.y.at[(span.first + t) * p.y_stride + column] = activate(sum, p.activation);
    }
    groupMemoryBarrier();
    barrier();
    if (THREAD >= COLUMNS || column >= p.width) return;
    for (uint i = 0; i + 1 < p.tap_count; i++) span.memory.at[i * p.width + column] = history(span, count + i, column);
}
