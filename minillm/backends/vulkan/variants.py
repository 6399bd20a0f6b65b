"""The kernels that compete for a matrix product. Declaring one here enrols it in the picker, the checks and tests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from minillm.backends.vulkan.hardware import DeviceInfo
from minillm.backends.vulkan.layout import layout_of
from minillm.backends.vulkan.spirv import Kernel
from minillm.picker.cost import Candidate

_CODE_TABLE_BYTES = 64
# Who loads the weights, and who the activations: the main flow, which also computes, or threads that only load.
LOAD_ROLES = ("mm", "ml", "lm", "ll")


@dataclass(frozen=True)
class MatVec:
    """A shape of matvec.comp."""

    threads: int
    rows: int
    tokens: int
    depth: int

    @property
    def name(self) -> str:
        return f"vector_{self.rows}x{self.tokens}_{self.threads}x{self.depth}"

    @property
    def shared_bytes(self) -> int:
        return self.threads // 4 * self.tokens * 4 * (self.rows + 1)

    def kernel(self, type_name: str, normed: bool = False, routed: bool = False, ragged: bool = False) -> Kernel:
        shape = (self.rows // 4, self.tokens, self.depth, normed, ragged)
        return Kernel("matvec" + "_routed" * routed, (self.threads, *layout_of(type_name).constants, *shape))

    def kernels(self, type_name: str, routed: bool) -> list[Kernel]:
        return [self.kernel(type_name, normed, routed) for normed in (False, True)]

    def candidates(self, type_name: str) -> list[Candidate]:
        return [Candidate(type_name, self.name, self.rows, self.tokens, k_multiple=8, traits=("vector",))]


@dataclass(frozen=True)
class Tile:
    """A shape of matmul.comp."""

    size: str
    rows: int
    tokens: int
    depth: int  # of one step along k
    patch_rows: int
    patch_tokens: int
    aligned: bool = False
    roles: str = ""  # one of LOAD_ROLES, for two stages of shared memory
    matrix_shape: tuple[int, int, int] | None = None
    subgroup_size: int = 1

    @property
    def traits(self) -> tuple[str, ...]:
        traits = (self.size, "aligned" * self.aligned, "coopmat" * bool(self.matrix_shape), self.roles)
        return tuple(filter(None, traits))

    @property
    def name(self) -> str:
        return "_".join(self.traits)

    @property
    def _patches(self) -> int:
        return self.rows // self.patch_rows * (self.tokens // self.patch_tokens)

    @property
    def _loaders(self) -> list[int]:
        return [max(64, self.subgroup_size) * (role == "l") for role in self.roles or "mm"]

    @property
    def threads(self) -> int:
        return self._patches * (self.subgroup_size if self.matrix_shape else 1) + sum(self._loaders)

    @property
    def shared_bytes(self) -> int:
        stages = (2 if self.roles else 1) * (self.rows + self.tokens) * (2 * self.depth + 16)
        tokens, rows, _ = self.matrix_shape or (0, 0, 0)
        strips = self._patches * tokens * (4 * min(self.patch_rows, 2 * rows) + 32)  # see patch_coopmat.glsl
        return max(stages, strips)

    def kernel(self, type_name: str, routed: bool = False) -> Kernel:
        constants = (
            *(self.threads, *layout_of(type_name).constants),
            *(self.rows, self.tokens, self.depth // 8, self.patch_rows, self.patch_tokens),
            *(self.aligned, 2 if self.roles else 1, *self._loaders, self.shared_bytes // 16),
            *(self.matrix_shape or ()),
        )
        return Kernel("matmul" + "_routed" * routed + "_coopmat" * bool(self.matrix_shape), constants)

    def kernels(self, type_name: str, routed: bool) -> list[Kernel]:
        return [self.kernel(type_name, routed)]

    def candidates(self, type_name: str) -> list[Candidate]:
        multiple = self.depth if self.aligned else 1
        traits = (*self.traits, "f16")
        whole = Candidate(type_name, self.name, self.rows, self.tokens, k_multiple=multiple, traits=traits)
        return [whole, replace(whole, name=f"{self.name}_split4", split_k=4)]


Variant = MatVec | Tile

VECTORS = (
    MatVec(threads=128, rows=8, tokens=1, depth=2),
    MatVec(threads=32, rows=8, tokens=1, depth=2),
    MatVec(threads=128, rows=4, tokens=1, depth=2),
    MatVec(threads=256, rows=4, tokens=1, depth=3),
    MatVec(threads=64, rows=8, tokens=2, depth=2),
    MatVec(threads=64, rows=8, tokens=4, depth=1),
)
SCALAR_TILES = (Tile("S", 32, 32, 32, 4, 4), Tile("M", 64, 64, 32, 8, 4), Tile("L", 128, 128, 32, 8, 8))
COOPERATIVE_TILES = (Tile("S", 32, 32, 64, 16, 16), Tile("M", 64, 64, 32, 32, 32), Tile("L", 128, 128, 32, 64, 32))


def _tiles(info: DeviceInfo) -> Iterator[Tile]:
    shapes = list(SCALAR_TILES)
    if matrix := info.matrix_shape:
        for tile in COOPERATIVE_TILES:  # their patches are for 16 x 16 matrices, and shrink with smaller ones
            rows, tokens = tile.patch_rows * matrix[1] // 16, tile.patch_tokens * matrix[0] // 16
            shapes.append(replace(tile, matrix_shape=matrix, patch_rows=rows, patch_tokens=tokens))
    for shape in shapes:
        tile = replace(shape, subgroup_size=info.subgroup_size)
        yield tile
        yield replace(tile, aligned=True)
        if tile.size == "M":
            yield from (replace(tile, aligned=True, roles=roles) for roles in LOAD_ROLES)


def variants_for(info: DeviceInfo, type_name: str) -> dict[Candidate, Variant]:
    """Those within the device's limits."""
    pinned_threads = info.pinned_subgroups * info.subgroup_size or info.most_threads
    tiles = [tile for tile in _tiles(info) if not tile.matrix_shape or tile.threads <= pinned_threads]
    variants: list[Variant] = [*VECTORS, *tiles]
    return {
        candidate: variant
        for variant in variants
        if variant.threads <= info.most_threads and variant.shared_bytes + _CODE_TABLE_BYTES <= info.shared_bytes
        for candidate in variant.candidates(type_name)
    }
