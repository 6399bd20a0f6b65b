"""AVX2, AVX-VNNI and AVX-512 VNNI."""

from minillm.backends.cpu.codegen.isa.portable import Isa, Tiles, plus
from minillm.backends.cpu.codegen.vector import I8, I16, I32, Vector, constant, instruction


class _X86(Isa):
    triple = "x86_64"
    cpu = "x86-64-v3"
    needs = "avx2 fma f16c bmi bmi2 lzcnt movbe"
    lanes = 8
    register_class = "x"
    native_floats = True
    float_tiles: Tiles = ((4, 1), (4, 2), (4, 3), (2, 4), (2, 6))
    _multiply_halves = "llvm.x86.avx2.pmadd.wd"
    _shuffle_bytes = "llvm.x86.avx2.pshuf.b"

    def dot_halves(self, x: Vector, y: Vector) -> Vector:
        return instruction(self._multiply_halves, I32, x, y)

    def look_up(self, table: Vector, codes: Vector) -> Vector:
        repeated = table.pick([lane % table.lanes for lane in range(self.vector_bytes)])
        return instruction(self._shuffle_bytes, table.kind, repeated, codes)


class Avx2(_X86):
    """`vpmaddubsw` adds products in pairs, so a lane's running sum is two I16s, widened as rarely as possible."""

    name = "avx2"
    finish_multiplies = moves_signs = True
    block_tiles: Tiles = ((4, 1), (4, 2), (2, 3), (2, 4), (1, 8))
    staged_tiles: Tiles = ((2, 4), (2, 5))

    def dot_depth(self, largest_code: int) -> int:
        return min(8, 32767 // (2 * 127 * largest_code))

    def prefers_unsigned(self, bounded_pairs: bool) -> bool:
        return bounded_pairs

    def start_sums(self, activations: Vector, zero: int) -> Vector:
        if zero == 128:  # each product is widened at once, so this starts the widened sum
            return activations.fold() * -zero
        # The sums may wrap on the way. With each half's own start, they end in range.
        return (activations.fold(lanes=4).sum_runs(2) * -zero).to(I16)

    def dot(self, running: Vector | None, codes: Vector, activations: Vector) -> Vector:
        if codes.kind.signed:  # one operand must be unsigned, so the sign moves to the other
            codes, activations = _with_sign_of(codes, codes), _with_sign_of(activations, codes)
        return plus(running, instruction("llvm.x86.avx2.pmadd.ub.sw", I16, codes, activations))

    def dots(self, running: list[Vector | None], codes: list[Vector], activations: Vector) -> list[Vector]:
        # Two multiplications and then their two additions fill Zen's four pipes better than one of each in turn.
        products = [self.pin(self.dot(None, each, activations)) for each in codes]
        return [self.pin(plus(*pair)) for pair in zip(running, products, strict=True)]

    def finish_dot(self, running: Vector, multiplier: Vector | None) -> Vector:
        return self.dot_halves(running, constant(1, I16, 16) if multiplier is None else multiplier.view(I16))


def _with_sign_of(x: Vector, sign: Vector) -> Vector:
    return instruction("llvm.x86.avx2.psign.b", I8, x, sign)


class AvxVnni(_X86):
    name = "avxvnni"
    features = "+avxvnni"
    needs = f"{_X86.needs} avxvnni"
    bytes_in_flight = (8192, 8192, 8192)  # the best on Zen 5, with either width of vector
    block_tiles: Tiles = ((4, 1), (2, 2), (2, 3), (2, 4))
    staged_tiles: Tiles = ((2, 6),)

    def prefers_unsigned(self, bounded_pairs: bool) -> bool:
        return True

    def dot(self, running: Vector | None, codes: Vector, activations: Vector) -> Vector:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        running = constant(0, I32, self.lanes) if running is None else running
        return instruction(name, I32, running, codes.view(I32), activations.view(I32))

    def add_halves(self, running: list[Vector], x: list[Vector], y: Vector) -> list[Vector]:
        name = f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}"
        return [self.pin(instruction(name, I32, a, b.view(I32), y.view(I32))) for a, b in zip(running, x, strict=True)]


class Avx512(AvxVnni):
    name = "avx512"
    cpu = "cascadelake"
    features = ""
    needs = f"{_X86.needs} avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni"
    lanes = 16
    registers = 32
    register_class = "v"
    bytes_in_flight_to_l2 = 5120  # the best on Ice Lake
    block_tiles: Tiles = ((4, 1), (4, 2), (4, 3), (2, 4), (2, 6))
    staged_tiles: Tiles = ((4, 3), (4, 6))
    chunked_tiles: Tiles = ((4, 1), (4, 2), (4, 3), (2, 4), (2, 5), (2, 6), (2, 7))
    float_tiles: Tiles = ((4, 1), (4, 2), (4, 3), (4, 4), (4, 6))
    _multiply_halves = "llvm.x86.avx512.pmaddw.d.512"
    _shuffle_bytes = "llvm.x86.avx512.pshuf.b.512"
