"""What an instruction set provides, written in generic vector code that LLVM can compile for any CPU."""

from minillm.backends.cpu.codegen import vector
from minillm.backends.cpu.codegen.vector import F16, F32, I16, I32, U8, U16, U32, Value, Vector, select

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
    register_class = ""  # for `pin`
    native_floats = False  # has fused multiply-add and f16 conversions
    unsigned_codes = False  # `dot` needs codes without a sign, so signed ones are moved up by 128
    # Register tiles, as (panels of `lanes` rows, tokens). Panels are 1, 2 or 4.
    block_tiles: Tiles = ((2, 1), (1, 2), (1, 4))
    float_tiles: Tiles = ((4, 1), (4, 2), (2, 4))

    @property
    def row_multiple(self) -> int:
        """Matrices are padded to this many rows, so that every tile divides them."""
        return max(32, 4 * self.lanes)

    def pin(self, x: Vector) -> Vector:
        return vector.pin(x, self.register_class) if self.register_class else x

    def fma(self, x: Vector, y: Value, z: Value) -> Vector:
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

    def start_sums(self, activations: Vector, zero: int) -> Vector:
        """The 32 bits that start a running sum so that `zero` comes off every code."""
        return activations.fold() * -zero

    def dot(self, running: Vector | None, codes: Vector, activations: Vector) -> Vector:
        """Add each lane's four products of codes (U8 or I8) and I8 activations to its running sum."""
        (even_codes, odd_codes), (even, odd) = _even_and_odd_bytes(codes), _even_and_odd_bytes(activations)
        pairs = (even_codes * even + odd_codes * odd).view(I32)  # each within 2 * 128 * 127
        return plus(running, ((pairs << 16) >> 16) + (pairs >> 16))

    def finish_dot(self, running: Vector, scale: Vector | None) -> Vector:
        """A running sum as I32, times `scale`, which holds the same I16 twice in each lane."""
        return running if scale is None else running * (scale.view(I32) >> 16)

    def dot_halves(self, x: Vector, y: Vector) -> Vector:
        """Each lane's two products of I16s, added."""
        return (x.to(I32) * y.to(I32)).sum_runs(2)

    def look_up(self, table: Vector, codes: Vector) -> Vector:
        """table[code] for each byte, from a table of 16."""
        options = [table.pick([entry]) for entry in range(16)]
        for bit in range(4):
            is_set = (codes.view(U8) & 1 << bit) > 0
            options = [select(is_set, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)]
        return options[0]


def plus(total: Vector | None, x: Vector) -> Vector:
    return x if total is None else total.view(x.kind) + x


def _even_and_odd_bytes(x: Vector) -> tuple[Vector, Vector]:
    halves = x.view(I16 if x.kind.signed else U16)
    return ((halves << 8) >> 8).view(I16), (halves >> 8).view(I16)
