"""Arm NEON: with the dot product of most cores since the Cortex-A55, and with i8mm from the M2 and Graviton3 on."""

from minillm.backends.cpu.codegen.isa.portable import Isa
from minillm.backends.cpu.codegen.vector import I32, Vector, constant, instruction


class Neon(Isa):
    name = "neon"
    triple = "aarch64"
    features = "+neon,+dotprod"
    needs = "dotprod"
    registers = 32
    register_class = "w"
    native_floats = True
    looks_up_low_nibble = False
    block_tiles = ((4, 1), (4, 2), (2, 4))
    staged_tiles = ((4, 4), (4, 6))
    float_tiles = ((4, 1), (4, 2), (4, 3), (4, 4), (4, 6))

    def dot(self, running: Vector | None, codes: Vector, activations: Vector) -> Vector:
        # Unsigned codes are below 128, so they read the same as signed ones.
        running = constant(0, I32, self.lanes) if running is None else running
        return instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, running, codes, activations)

    def look_up(self, table: Vector, codes: Vector) -> Vector:
        repeated = table.pick([lane % table.lanes for lane in range(self.vector_bytes)])
        return instruction("llvm.aarch64.neon.tbl1.v16i8", table.kind, repeated, codes)

    def start_halves(self) -> Vector:
        return constant(0, I32, 2 * self.lanes)  # `smlal` keeps each product in a lane of its own

    def add_halves(self, running: list[Vector], x: list[Vector], y: Vector) -> list[Vector]:
        return [total + each.to(I32) * y.to(I32) for total, each in zip(running, x, strict=True)]


class I8mm(Neon):
    name = "i8mm"
    features = "+neon,+dotprod,+i8mm"
    needs = "dotprod i8mm"
    multiplies_pairs = True

    def pair_dots(self, running: Vector, tokens: Vector, rows: Vector) -> Vector:
        return instruction("llvm.aarch64.neon.smmla.v4i32.v16i8", I32, running, tokens, rows)
