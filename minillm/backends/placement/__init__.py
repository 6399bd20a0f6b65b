"""Decides how much of a model goes on a GPU."""

import warnings
from bisect import bisect_left
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakSet

from minillm.backends.base import Backend, Engine, KernelBackend, Limits
from minillm.backends.placement.race import speeds_of
from minillm.backends.placement.split import SplitEngine
from minillm.errors import BackendError
from minillm.program import Program

if TYPE_CHECKING:
    from minillm.backends.vulkan import VulkanBackend


class Placement(Backend):
    """The GPU takes the last layers and the head, and the CPU any others."""

    def __init__(self, gpu: "VulkanBackend", threads: int | None, layers: int | None, falls_back: bool) -> None:
        """`layers` is None for as many as fit."""
        self.gpu, self._threads, self._layers, self._falls_back = gpu, threads, layers, falls_back
        self.on_gpu = self.total = 1  # layers, which are known once a program is bound
        self._gpu_engines = WeakSet[Engine]()

    @cached_property
    def cpu(self) -> KernelBackend:
        from minillm.backends.cpu.backend import CpuBackend

        return CpuBackend(self._threads)

    @property
    def failure(self) -> str | None:  # type: ignore[override]
        return None if self._falls_back else self.gpu.failure

    @property
    def only(self) -> KernelBackend | None:
        return self.gpu if self.on_gpu == self.total else None if self.on_gpu else self.cpu

    @property
    def name(self) -> str:  # type: ignore[override]
        return (self.only or self.gpu).name

    @property
    def threads(self) -> int:  # type: ignore[override]
        return (self.only or self.cpu).threads

    @property
    def description(self) -> str:  # type: ignore[override]
        if self.only:
            return self.only.description
        return f"{self.on_gpu} of {self.total} layers on {self.gpu.description}; the rest on {self.cpu.description}"

    def is_faster(self, program: Program) -> bool:
        on_gpu, on_cpu = speeds_of(program, self.gpu, self.cpu)
        return on_gpu.seconds < on_cpu.seconds

    def bind(self, program: Program, context: int) -> Engine:
        if not self.on_gpu:
            return self.cpu.bind(program, context)
        self._gpu_engines.add(engine := self._bind(program, context))
        return engine

    def bind_beside(self, program: Program, context: int) -> Engine:
        """It is never split, and takes only the room that the model has left."""
        fits = self.on_gpu and self.gpu.fits(program, context)
        return (self if fits else self.cpu).bind(program, context)

    def _bind(self, program: Program, context: int) -> Engine:
        total = len(program.layers)
        count = self._fitting(program, context) if self._layers is None else self._layers
        if not 0 < count < total:
            return self.gpu.bind(program, context)  # which says so if it does not fit
        if program.pooled:
            raise BackendError("a model that embeds or reranks cannot be split; leave out -ngl, or use --backend cpu")
        first, second = program.split(total - count)
        on_gpu = self.gpu.bind(second, context)
        self.on_gpu, self.total = count, total
        if self._layers is None:
            warnings.warn(f"only {count} of {total} layers fit on the GPU, so the CPU runs the rest", stacklevel=1)
        return SplitEngine(program, self.cpu.bind(first, context), on_gpu)

    def _fitting(self, program: Program, context: int) -> int:
        """With the cache of a sequence that fills the context."""
        total = len(program.layers)
        if program.pooled or self.gpu.fits(program, context):
            return total
        on_cpu = bisect_left(range(1, total), True, key=lambda layer: self.gpu.fits(program.split(layer)[1], context))
        return total - 1 - on_cpu

    def replacement(self, failed: Engine, error: BackendError) -> Engine | None:
        if not (self._falls_back and failed in self._gpu_engines):
            return None
        warn_of_cpu(error)
        self.on_gpu = 0
        return self.bind(failed.program, failed.context)

    def measure_limits(self) -> Limits | None:
        return self.only.measure_limits() if self.only else None

    def close(self) -> None:
        if "cpu" in vars(self):
            self.cpu.close()


def warn_of_cpu(error: BackendError) -> None:
    cause = str(error).partition(";")[0]  # the remedy that follows is the one being taken
    warnings.warn(f"using the CPU, because {cause}", stacklevel=1)
