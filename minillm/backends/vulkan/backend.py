"""Chooses a device and its kernels, and times them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from numpy.typing import NDArray

from minillm import program as ops
from minillm.backends.base import KernelBackend, Limits
from minillm.backends.vulkan import timing
from minillm.backends.vulkan.constants import packed_bytes
from minillm.backends.vulkan.device import open_device
from minillm.backends.vulkan.engine import VulkanEngine, VulkanTrial
from minillm.backends.vulkan.hardware import DeviceInfo, find_devices, free_memory
from minillm.backends.vulkan.layout import padded
from minillm.backends.vulkan.lowering import Chooser
from minillm.backends.vulkan.state import BATCH, StatePlan
from minillm.backends.vulkan.trust import Verdicts
from minillm.backends.vulkan.variants import MatVec, Variant, variants_for
from minillm.errors import BackendError, InputError
from minillm.picker.cost import Candidate, CostModel, Shape
from minillm.picker.profile import load_cost_model
from minillm.program import Program
from minillm.progress import track

_RESERVED_POSITIONS = 4096  # a model fits if this much of its context does; the cache grows only with use


def choose_device(index: int | None) -> DeviceInfo:
    devices = find_devices()
    if index is not None and not 0 <= index < len(devices):
        raise InputError(f"there is no Vulkan device {index}; --list-devices shows the {len(devices)} found")
    info = min(devices, key=lambda info: info.rank) if index is None else devices[index]
    if info.lacks:
        raise BackendError(f"{info.name} lacks {info.lacks}; update its driver, or use --backend cpu")
    return info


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
        self._verdicts = Verdicts(self.device)
        self._variants = cache(lambda type_name: variants_for(info, type_name))

    @property
    def failure(self) -> str | None:  # type: ignore[override]
        return self.device.failure

    def bind(self, program: Program, context: int) -> VulkanEngine:
        self._check_fit(program, context)
        self._check_driver(program)
        return VulkanEngine(self.device, program, context, self._chooser())

    def bind_trial(self, program: Program, context: int, force: Candidate | None = None) -> VulkanTrial:
        self._check_fit(program, context)
        return VulkanTrial(self.device, program, context, self._chooser(force))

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

    def _check_fit(self, program: Program, context: int) -> None:
        widest = max(op.width for op in program.ops if op not in program.output_only)
        results = 16 * 4 * min(context, BATCH) * widest  # about sixteen are alive at once
        needed = packed_bytes(program) + StatePlan(program).bytes(min(context, _RESERVED_POSITIONS)) + results
        if needed > (free := free_memory(self.info)):
            raise BackendError(
                f"the model needs {needed / 2**20:,.0f} MiB of GPU memory, and {self.info.name} has "
                f"{free / 2**20:,.0f} MiB free; try a smaller model or context, or --backend cpu"
            )

    def _check_driver(self, program: Program) -> None:
        for name in sorted({op.table.type.name for op in program.ops if isinstance(op, ops.Embed)}):
            if not self._verdicts.embedding_is_right(name):
                raise self._wrong(f"{name} dequantisation")
        if not self._verdicts.other_kernels_are_right(next((op.type for op in program.windows), "f16")):
            raise self._wrong("attention or norms")
        if any(isinstance(op, ops.Route) for op in program.ops) and not self._verdicts.routing_is_right():
            raise self._wrong("the choice of experts")

    def _wrong(self, what: str) -> BackendError:
        return BackendError(
            f"the driver of {self.info.name} computes {what} wrongly; update it, or use --backend cpu "
            "(`minillm selftest --backend vulkan` has the details)"
        )

    def _variant(self, candidate: Candidate) -> Variant:
        return next(
            variant for known, variant in self._variants(candidate.type).items() if known.name == candidate.name
        )

    def _pick(self, costs: CostModel, shape: Shape, routed: bool) -> Candidate:
        """The cheapest that passes. Checking only those in line to be used keeps a first start short."""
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
        for left in (exact, fitting):
            while left:
                candidate = left.pop(costs.pick(left, shape.m, shape.n, shape.k, self.workers))
                if self._verdicts.product_is_right(candidate, variants[candidate], routed):
                    return candidate
        raise self._wrong(f"every {shape.type} {'expert' if routed else 'matrix'} product")

    def variants(self, type_name: str) -> list[Candidate]:
        return list(self._variants(type_name))

    def candidates(self, type_name: str) -> list[Candidate]:
        variants = self._variants(type_name)
        unchecked = [pair for pair in variants.items() if self._verdicts.known(*pair) is None]
        kernels = [variant.kernel(type_name) for _, variant in unchecked]
        self.device.compile(kernels + [v.kernel(type_name, normed=True) for _, v in unchecked if isinstance(v, MatVec)])
        for pair in track(unchecked, f"Checking the driver's {type_name} kernels"):
            self._verdicts.product_is_right(*pair)
        return [
            candidate for candidate, variant in variants.items() if self._verdicts.product_is_right(candidate, variant)
        ]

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
