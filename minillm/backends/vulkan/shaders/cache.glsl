// A KV cache is (positions, heads) rows. A row of f16 is padded to whole octets. A row of q8_0 is whole octets of int8
// codes, and then an f16 scale for each 32 of them. A sliding layer's positions wrap around, by a mask.
uint code_words(uint size) { return (size + 7) / 8 * 2; }

uint q8_row_words(uint size) { return code_words(size) + (size + 63) / 64; }
