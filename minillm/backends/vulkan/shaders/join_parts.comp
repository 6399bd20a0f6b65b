#version 460
// Joins the parts of the past that attention summed apart. A workgroup takes one head of one token.
#include "common.glsl"
#include "attention.glsl"

void main() {
    uint first = (GROUP.y * p.heads + GROUP.x) * p.parts * RECORD, end = first + p.parts * RECORD;
    float top = NO_SCORE;
    for (uint record = first; record < end; record += RECORD) top = max(top, p.partials.at[record + HEAD_SIZE]);
    for (uint column = THREAD; column < HEAD_SIZE; column += THREADS) {
        float sum = 0, total = 0;
        for (uint record = first; record < end; record += RECORD) {
            float fade = exp(p.partials.at[record + HEAD_SIZE] - top);
            sum += fade * p.partials.at[record + column];
            total += fade * p.partials.at[record + HEAD_SIZE + 1];
        }
        p.y.at[GROUP.y * p.y_stride + GROUP.x * HEAD_SIZE + column] = sum / total;
    }
}
