// How routes lie in memory. A route's row is its experts' numbers, as floats, and then their shares.
// Sorted, it is a record for each tile: the expert, the count of entries taken, and each one's token * MOST_USED + slot.
const uint MOST_EXPERTS = 1024, MOST_USED = 128, MOST_GROUPS = 128;  // as in operations.py
const uint TILE_HEADER = 2;

uint route_stride(uint used) { return 8 * ceil_div(2 * used, 8); }
