"""What an instruction set provides, written in generic vector code that LLVM can compile for any CPU."""

from minillm.backends.cpu.codegen import vector
from minillm.backends.cpu.codegen.vector import F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, Vector, constant, select
from minillm.backends.cpu.host import ARCHITECTURE

Tiles = tuple[tuple[int, int], ...]


class Isa:
    """The portable instruction set, and the base of the others.

    In an integer dot product each 32-bit lane belongs to one weight row, and holds four of its codes.
    """

    name = "portable"
    triple = ""  # the LLVM architecture, or "" for this machine's
    cpu = "generic"
    features = ""
    needs = ""  # features of the CPU that runs it
    lanes = 4
    registers = 16  # for vectors
    register_class = ""  # for `pin`
    native_floats = ARCHITECTURE == "aarch64"  # has fused multiply-add and f16 conversions
    finish_multiplies = False  # `finish_dot` can multiply at no cost
    moves_signs = False  # `dot` has to move the signs of signed codes to the activations
    multiplies_pairs = False  # `pair_dots` is one instruction
    looks_up_low_nibble = True  # `look_up` ignores bits 4 to 6 of a code
    # A direct tile's prefetches over all its panels, for one token, two, and more. With more, Zen 3's mat-vec slows.
    bytes_in_flight = (1792, 3584, 5376)
    bytes_in_flight_to_l2 = 0  # if not 0, the mat-vec has a second variant, which prefetches only as far as L2
    # Register tiles, as (panels of `lanes` rows, tokens). Panels are 1, 2 or 4.
    block_tiles: Tiles = ((2, 1), (1, 2), (1, 4))
    staged_tiles: Tiles = ((2, 4),)
    chunked_tiles: Tiles = ()  # one for each number of tokens up to the widest. Together they are one variant.
    float_tiles: Tiles = ((4, 1), (4, 2), (2, 4))

    @property
    def row_multiple(self) -> int:
        """Matrices are padded to this many rows, so that every tile divides them."""
        return max(32, 4 * self.lanes)

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    def pin(self, x: Vector) -> Vector:
        return vector.pin(x, self.register_class) if self.register_class else x

    def fma(self, x: Vector, y: vector.Value, z: vector.Value) -> Vector:
        """x * y + z"""
        return vector.float_function("fma", x, y, z) if self.native_floats else x * y + z

    def from_half(self, bits: Vector) -> Vector:
        if self.native_floats:
            return bits.view(F16).to(F32)
        wide = bits.to(U32)
        magnitude = (wide & 0x7FFF) << 13
        finite = (magnitude.view(F32) * 2.0**112).view(U32)  # moves the exponent's bias, subnormals included
        return (select(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000) | (wide >> 15) << 31).view(F32)

    def to_half(self, x: Vector) -> Vector:
        """Round to nearest, for NaN or |x| <= 65504."""
        if self.native_floats:
            return x.to(F16).view(U16)
        bits = abs(x).view(U32)
        normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
        subnormal = (abs(x) + 0.5).view(U32) & 0x7FF  # the addition does the rounding
        half = select(bits < 0x7F800000, select(bits < 113 << 23, subnormal, normal), 0x7E00)
        return (half | (x.view(U32) >> 31) << 15).to(U16)

    def dot_depth(self, largest_code: int) -> int:
        """How many `dot`s a running sum can take before `finish_dot`."""
        return 8

    def prefers_unsigned(self, bounded_pairs: bool) -> bool:
        """Whether signed codes should be moved up by 128."""
        return False

    def start_sums(self, activations: Vector, zero: int) -> Vector:
        """The 32 bits that start a running sum so that `zero` comes off every code."""
        return activations.fold() * -zero

    def dot(self, running: Vector | None, codes: Vector, activations: Vector) -> Vector:
        """Add each lane's four products of codes (U8 or I8) and I8 activations to its running sum."""
        (even_codes, odd_codes), (even, odd) = _even_and_odd_bytes(codes), _even_and_odd_bytes(activations)
        pairs = (even_codes * even + odd_codes * odd).view(I32)  # each within 2 * 128 * 127
        return plus(running, ((pairs << 16) >> 16) + (pairs >> 16))

    def dots(self, running: list[Vector | None], codes: list[Vector], activations: Vector) -> list[Vector]:
        """`dot` for each panel, in the order that suits the CPU."""
        return [self.pin(self.dot(*pair, activations)) for pair in zip(running, codes, strict=True)]

    def pair_dots(self, running: Vector, tokens: Vector, rows: Vector) -> Vector:
        """Each side is two runs of eight I8s. Lane 2t + r gains the dot product of token t and row r."""
        runs = [(8 * t + k, 8 * r + k) for t in (0, 1) for r in (0, 1) for k in range(8)]
        of_tokens, of_rows = zip(*runs, strict=True)
        x, w = tokens.view(I8).pick(of_tokens).to(I32), rows.view(I8).pick(of_rows).to(I32)
        return running + (x * w).sum_runs(8)

    def finish_dot(self, running: Vector, multiplier: Vector | None) -> Vector:
        """A running sum as I32, times a multiplier where `finish_multiplies`."""
        return running

    def dot_halves(self, x: Vector, y: Vector) -> Vector:
        """Each lane's two products of I16s, added."""
        return (x.to(I32) * y.to(I32)).sum_runs(2)

    def start_halves(self) -> Vector:
        return constant(0, I32, self.lanes)

    def add_halves(self, running: list[Vector], x: list[Vector], y: Vector) -> list[Vector]:
        """Add `dot_halves` to each panel's running sum, which `finish_halves` makes I32s of."""
        products = [self.pin(self.dot_halves(each, y)) for each in x]
        return [self.pin(total + each) for total, each in zip(running, products, strict=True)]

    def finish_halves(self, running: Vector) -> Vector:
        return running.sum_runs(running.lanes // self.lanes)

    def look_up(self, table: Vector, codes: Vector) -> Vector:
        """table[code] for each byte, from a table of 2, 4, 8 or 16."""
        options = [table.pick([entry]) for entry in range(table.lanes)]
        for bit in range(table.lanes.bit_length() - 1):
            is_set = (codes.view(U8) & 1 << bit) > 0
            options = [select(is_set, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)]
        return options[0]


class Exact(Isa):
    """Portable code with every other set's bits, on a CPU with no fused multiply-add. Emulating that is slow."""

    name = "portable-exact"

    def fma(self, x: Vector, y: vector.Value, z: vector.Value) -> Vector:
        if self.native_floats:
            return super().fma(x, y, z)
        x, y, z = (each.to(F64) for each in vector.matched(x, y, z))
        product = x * y  # exact
        total = product + z
        late = total - product
        error = (product - (total - late)) + (z - late)  # what the sum lost, exactly
        # Rounding an inexact sum towards the neighbour with an odd last bit keeps the second rounding right.
        bits, inward = total.view(I64), (error.view(I64) >> 63) - (total.view(I64) >> 63) & 1
        return select((error < 0) | (error > 0), bits - inward | 1, bits).view(F64).to(F32)


def plus(total: Vector | None, x: Vector) -> Vector:
    return x if total is None else total.view(x.kind) + x


def _even_and_odd_bytes(x: Vector) -> tuple[Vector, Vector]:
    halves = x.view(I16 if x.kind.signed else U16)
    return ((halves << 8) >> 8).view(I16), (halves >> 8).view(I16)
