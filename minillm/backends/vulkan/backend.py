"""Chooses a device and its kernels, and times them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from numpy.typing import NDArray

from minillm import program as ops
from minillm.backends.base import KernelBackend, Limits
from minillm.backends.vulkan import timing
from minillm.backends.vulkan.device import CompileError, open_device
from minillm.backends.vulkan.engine import VulkanEngine, VulkanTrial
from minillm.backends.vulkan.hardware import DeviceInfo, find_devices, free_memory
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.lowering import Chooser
from minillm.backends.vulkan.matrix import packed_bytes
from minillm.backends.vulkan.state import BATCH, StatePlan
from minillm.backends.vulkan.trust import Verdicts
from minillm.backends.vulkan.variants import Variant, variants_for
from minillm.errors import BackendError, InputError
from minillm.picker.cost import Candidate, CostModel, Shape
from minillm.picker.profile import load_cost_model
from minillm.program import Program
from minillm.progress import track

_RESERVED_POSITIONS = 4096  # a model is refused only if this much of its context does not fit; the cache grows with use


def choose_device(index: int | None) -> DeviceInfo:
    devices = find_devices()
    if index is not None and not 0 <= index < len(devices):
        raise InputError(f"there is no Vulkan device {index}; --list-devices shows the {len(devices)} found")
    info = min(devices, key=lambda info: info.rank) if index is None else devices[index]
    if info.lacks:
        raise BackendError(f"{info.name} lacks {info.lacks}; update its driver, or use --backend cpu")
    return info


def _bytes(program: Program, positions: int) -> int:
    widest = max(op.width for op in program.ops if op not in program.output_only)
    # About sixteen results are alive at once. An image encoder's have a row for every patch, but few are so wide.
    results = 4 * widest * (4 * positions if program.run else 16 * min(positions, BATCH))
    return packed_bytes(program) + StatePlan(program).bytes(positions) + results


class VulkanBackend(KernelBackend):
    name = "vulkan"

    def __init__(self, device: int | None = None, **limits: object) -> None:
        """`limits` replaces fields of the DeviceInfo, to act as a lesser device."""
        self.info = info = replace(choose_device(device), **limits)  # type: ignore[arg-type]
        self.family = "vulkan-software" if info.software else "vulkan-gpu"
        self.hardware = info.name
        self.workers = info.cores
        cores = "x".join(map(str, info.matrix_shape)) if info.matrix_shape else "none"
        self.description = (
            f"{info.name} | uma: {info.kind != 'discrete GPU':d} | fp16: {info.fp16:d} | "
            f"warp size: {info.subgroup_size} | matrix cores: {cores}"
        )
        self.device = open_device(info)
        self.identity = self.device.identity
        self._verdicts = Verdicts(self.device)
        self._variants = cache(lambda type_name: variants_for(info, type_name))

    @property
    def failure(self) -> str | None:  # type: ignore[override]
        return self.device.failure

    def bind(self, program: Program, context: int) -> VulkanEngine:
        self._check_fit(program, context)
        for name in sorted({op.table.type.name for op in program.ops if isinstance(op, ops.Embed)}):
            self._verdicts.require_table(name)
        return VulkanEngine(self.device, program, context, self._chooser(), self._verdicts.require)

    def bind_trial(self, program: Program, context: int, force: Candidate | None = None) -> VulkanTrial:
        self._check_fit(program, context)
        return VulkanTrial(self.device, program, context, self._chooser(force), lambda kernels: None)

    def _chooser(self, force: Candidate | None = None) -> Chooser:
        costs = load_cost_model(self.family, self.hardware)

        @cache
        def choose(shape: Shape, routed: bool) -> tuple[Variant, int]:
            forced = force is not None and force.type == shape.type
            candidate = force if force and forced else self._pick(costs, shape, routed)
            if not candidate.fits(shape.k):
                raise InputError(f"{candidate.key} needs k to be a multiple of {candidate.k_multiple}, not {shape.k}")
            return self._variant(candidate), candidate.split_k

        return choose

    def fits(self, program: Program, context: int) -> bool:
        return _bytes(program, context) <= free_memory(self.info)

    def _check_fit(self, program: Program, context: int) -> None:
        if (needed := _bytes(program, min(context, _RESERVED_POSITIONS))) > (free := free_memory(self.info)):
            raise BackendError(
                f"the model needs {needed / 2**20:,.0f} MiB of GPU memory, and {self.info.name} has "
                f"{free / 2**20:,.0f} MiB free; try a smaller model or context, or --backend cpu"
            )

    def _variant(self, candidate: Candidate) -> Variant:
        variants = self._variants(candidate.type).items()
        return next(variant for known, variant in variants if known.name == candidate.name)

    def _pick(self, costs: CostModel, shape: Shape, routed: bool) -> Candidate:
        variants = self._variants(shape.type)
        most_slices = max(1, self.info.buffer_bytes // (4 * padded(shape.m) * shape.n))  # their sums share a buffer
        most_slices = 1 if routed else most_slices  # the experts already make many workgroups
        fitting = [
            c
            for c, variant in variants.items()
            if c.fits(shape.k) and c.split_k <= most_slices and self._verdicts.known(c, variant, routed) is not False
        ]
        # F32 weights are chosen for their precision, which tiles would round away.
        exact = [c for c in fitting if "f16" not in c.traits] if shape.type == "F32" else []
        best = self._cheapest(costs, exact, shape, routed) or self._cheapest(costs, fitting, shape, routed)
        untimed = best and "coopmat" in best.traits and best.key not in costs.costs
        if untimed and not self._matrices_pay(costs, shape.type):
            best = self._cheapest(costs, [c for c in fitting if "coopmat" not in c.traits], shape, routed) or best
        if not best:
            raise self._verdicts.wrong(f"gets no {shape.type} {'expert' if routed else 'matrix'} product right")
        return best

    def _cheapest(self, costs: CostModel, candidates: list[Candidate], shape: Shape, routed: bool) -> Candidate | None:
        """Of those that pass. Checking only those in line to be used keeps a first start short."""
        left = list(candidates)
        while left:
            candidate = left.pop(costs.pick(left, shape.m, shape.n, shape.k, self.workers))
            if self._verdicts.product_is_right(candidate, self._variant(candidate), routed):
                return candidate
        return None

    def _matrices_pay(self, costs: CostModel, type_name: str) -> bool:
        """Some drivers offer cooperative matrices and only emulate them, so a tile of each kind is timed."""

        def measure() -> bool:
            shape = Shape(type_name, *((128, 128, 256) if self.info.software else (1024, 256, 2048)))
            kinds = ([c for c in self.variants(type_name) if ("coopmat" in c.traits) == has] for has in (True, False))
            cooperative, plain = (self._cheapest(costs, kind, shape, routed=False) for kind in kinds)
            if not (cooperative and plain and self.info.timestamp_bits):
                return False
            with_matrices, without = self.time_matmul(shape, [cooperative, plain], rounds=3)
            return with_matrices < without

        return self._verdicts.verdict(f"{type_name}/cooperative matrices are faster", measure)

    def variants(self, type_name: str) -> list[Candidate]:
        return list(self._variants(type_name))

    def candidates(self, type_name: str) -> list[Candidate]:
        variants = self._variants(type_name)
        unchecked = [pair for pair in variants.items() if self._verdicts.known(*pair) is None]
        with suppress(CompileError):  # each is tried again with its check, which says what failed
            self.device.compile(kernel for _, variant in unchecked for kernel in variant.kernels(type_name, False))
        for pair in track(unchecked, f"Checking the driver's {type_name} kernels"):
            self._verdicts.product_is_right(*pair)
        return [c for c, variant in variants.items() if self._verdicts.product_is_right(c, variant)]

    def activation_block(self, type_name: str) -> int:
        return 0

    def time_matmul(self, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> list[float]:
        return timing.time_products(self.device, shape, [(self._variant(c), c.split_k) for c in candidates], rounds)

    def measure_limits(self) -> Limits:
        """The rate of a large copy, reads and writes together, and of the fastest kernel on a large F16 product."""
        side = 256 if self.info.software else 4096
        tiles = [c for c in self.variants("F16") if "aligned" in c.traits and c.split_k == 1]
        seconds = min(self.time_matmul(Shape("F16", side, side, side), tiles, rounds=3))
        return Limits(timing.copy_rate(self.device), side**3 / seconds)

    def round_trip(self, data: NDArray, pinned: bool) -> tuple[NDArray, float, float]:
        """What comes back from a trip to the device, and the seconds that each way took."""
        return timing.round_trip(self.device, data, pinned)
