// Reads every weight format from the one packed layout that layout.py describes. The unit is a cell: an octet (eight
// neighbouring columns) of a quad (four neighbouring rows). Each component of a vector belongs to one of the rows.
const uint INTEGERS = 0, LOOKED_UP = 1, F16 = 2, BF16 = 3, F32 = 4;
const uint HALF = 0, E8M0 = 1, UE4M3 = 2;

layout(constant_id = 1) const uint CODING = INTEGERS;
layout(constant_id = 2) const uint LOW_BITS = 4;
layout(constant_id = 3) const uint HIGH_BITS = 0;
layout(constant_id = 4) const uint CODE_ZERO = 0;
layout(constant_id = 5) const uint SCALE_BITS = 0;
layout(constant_id = 6) const uint SCALE_ZERO = 0;
layout(constant_id = 7) const uint GROUP_OCTETS = 4;
layout(constant_id = 8) const uint BLOCK_OCTETS = 4;  // that share a d
layout(constant_id = 9) const int MIN_SIGN = 0;
layout(constant_id = 10) const int TABLE_0 = 0;  // sixteen int8 values in four words
layout(constant_id = 11) const int TABLE_1 = 0;
layout(constant_id = 12) const int TABLE_2 = 0;
layout(constant_id = 13) const int TABLE_3 = 0;
layout(constant_id = 14) const uint D_CODING = HALF;
layout(constant_id = 15) const bool ODD_SCALES = false;  // n stands for 2n + 1
layout(constant_id = 16) const uint HALVINGS = 0;        // of every weight

const bool QUANTISED = CODING <= LOOKED_UP;
const uint PAIRED = MIN_SIGN == 0 ? 1 : 2;  // a min follows each scale, and a dmin each d

struct Cell { uvec4 low[8], high, scales, d; };  // as loaded; the compiler drops what a format does not use

shared float code_values[16];

void load_code_values() {
    if (CODING != LOOKED_UP) return;
    if (THREAD < 16) {
        int word = THREAD < 4 ? TABLE_0 : THREAD < 8 ? TABLE_1 : THREAD < 12 ? TABLE_2 : TABLE_3;
        code_values[THREAD] = float(bitfieldExtract(word, int(THREAD % 4 * 8), 8));
    }
    barrier();
}

// Where an octet's share of each field starts, in bits.
uint low_bit(uint octet) { return octet * 8 * LOW_BITS; }
uint high_bit(uint octet) { return octet * 8 * HIGH_BITS; }
uint scale_bit(uint octet) { return octet / GROUP_OCTETS * SCALE_BITS * PAIRED; }
uint d_bit(uint octet) { return octet / BLOCK_OCTETS * (D_CODING == HALF ? 16 : 8) * PAIRED; }

// Only loads, so that the wait for memory can overlap other work.
void load_cell(out Cell cell, uint quad, uint octet) {
    uint start = quad * p.quad_words;
    uint low_word = LOW_BITS < 4 ? low_bit(octet) / 32 : octet * (LOW_BITS / 4);
    UNROLLED(i, (LOW_BITS + 3) / 4) cell.low[i] = p.weights.at[start + low_word + i];
    if (HIGH_BITS > 0) cell.high = p.weights.at[start + p.high_at + high_bit(octet) / 32];
    if (SCALE_BITS > 0) cell.scales = p.weights.at[start + p.scales_at + scale_bit(octet) / 32];
    if (QUANTISED) cell.d = p.weights.at[start + p.d_at + d_bit(octet) / 32];
}

vec4 low_halves(uvec4 words) {
    return vec4(unpackHalf2x16(words.x).x, unpackHalf2x16(words.y).x, unpackHalf2x16(words.z).x,
                unpackHalf2x16(words.w).x);
}

// Times the format's unit.
vec4 d_values(uvec4 bits) {
    float unit = 1.0 / float(1u << HALVINGS);
    if (D_CODING == HALF) return low_halves(bits) * unit;
    if (D_CODING == UE4M3) {  // the bits of an f16 that is 256 times smaller. The pattern for NaN counts as 0.
        return low_halves(mix((bits & 127) << 7, uvec4(0), equal(bits & 255, uvec4(127)))) * (256 * unit);
    }
    ivec4 exponents = ivec4(bits & 255);  // halved at once, since the largest is no float. The least two are subnormal.
    return intBitsToFloat(max(exponents - 1 << 23, exponents + 1 << 21)) * (2 * unit);
}

// A weight is scale * code_value + offset.
void cell_scales(Cell cell, uint octet, out vec4 scale, out vec4 offset) {
    scale = QUANTISED ? d_values(cell.d >> d_bit(octet) % 32) : vec4(1);
    offset = MIN_SIGN == 0 ? vec4(0) : float(MIN_SIGN) * low_halves(cell.d >> 16);
    if (SCALE_BITS > 0) {
        uvec4 scales = cell.scales >> scale_bit(octet) % 32;
        uint mask = (1u << SCALE_BITS) - 1;
        scale *= ODD_SCALES ? vec4(2 * (scales & mask) + 1) : vec4(scales & mask) - float(SCALE_ZERO);
        if (MIN_SIGN != 0) offset *= vec4(scales >> SCALE_BITS & mask);
    }
}

vec4 code_value(Cell cell, uint octet, uint column) {
    uint bit = column * LOW_BITS;
    uvec4 low = cell.low[bit / 32];
    if (CODING == F32) return uintBitsToFloat(low);
    if (LOW_BITS < 4) low >>= low_bit(octet) % 32;
    low >>= bit & 16;
    if (CODING == F16) return low_halves(low);
    if (CODING == BF16) return uintBitsToFloat(low << 16);

    uint place = bit % 16;
    uvec4 code = low & ((1u << LOW_BITS % 32) - 1) << place;
    if (CODING == LOOKED_UP) {
        code >>= place;
        return vec4(code_values[code.x], code_values[code.y], code_values[code.z], code_values[code.w]);
    }
    if (HIGH_BITS > 0) {
        uvec4 high = cell.high >> high_bit(octet) % 32;
        uint from = column * HIGH_BITS, to = place + LOW_BITS;
        code |= (to > from ? high << to - from : high >> from - to) & ((1u << HIGH_BITS) - 1) << to;
    }
    // The code stays where it is, under the exponent that makes its lowest bit worth 1: no shift and no conversion.
    return uintBitsToFloat(code | (127 + 23 - place) << 23) - float((1u << 23 - place) + CODE_ZERO);
}

// Column i of the result holds the four rows' weights for the octet's column i.
void cell_weights(Cell cell, uint octet, out vec4 weights[8]) {
    vec4 scale, offset;
    cell_scales(cell, octet, scale, offset);
    UNROLLED(i, 8) {
        weights[i] = scale * code_value(cell, octet, i);
        if (MIN_SIGN != 0) weights[i] += offset;
    }
}
