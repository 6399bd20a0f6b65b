// A KV cache is (positions, heads) rows. A row of f16 is padded to whole octets. A row of q8_0 is whole octets of int8
// codes, and then an f16 scale for each 32 of them. A sliding layer's positions wrap around, by a mask.
uint code_words(uint size) { return (size + 7) / 8 * 2; }

uint q8_row_words(uint size) { return code_words(size) + (size + 63) / 64; }

// A q8_0 cache mixes each whole block of 32 by a Hadamard matrix: keys by a quarter of it, and queries by an eighth.
vec4 hadamard_signs(uint first_column, uint row) {
    return vec4(1 - 2 * (bitCount((first_column + uvec4(0, 1, 2, 3)) & row) & 1));
}
