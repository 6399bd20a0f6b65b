"""The CPU as a backend: which kernels exist, which have proved themselves, and binding programs to them."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import llvmlite.binding as llvm
import numpy as np

from minillm.backends.base import KernelBackend, Limits
from minillm.backends.cpu.cores import default_threads
from minillm.backends.cpu.engine import CpuEngine
from minillm.backends.cpu.isa import choose_isa
from minillm.backends.cpu.kernels import Kernel, rows
from minillm.backends.cpu.library import open_library
from minillm.backends.cpu.roofline import Roofline
from minillm.backends.cpu.team import Team
from minillm.backends.cpu.timing import MatmulTimer
from minillm.backends.cpu.variants import Variant, variants_of
from minillm.errors import BackendError, InputError
from minillm.picker.cost import Candidate, CostModel, Shape
from minillm.picker.profile import load_cost_model
from minillm.program import Attention, Program
from minillm.progress import track
from minillm.quant.formats import BLOCK_FORMATS
from minillm.quant.types import TYPES
from minillm.quant.weights import Floats

MOST_THREADS = 1024
_ADVICE = "report the output of `minillm selftest -o json`, and meanwhile try MINILLM_ISA=portable"


class CpuBackend(KernelBackend):
    name = "cpu"

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        if threads is not None and not 1 <= threads <= MOST_THREADS:
            raise InputError(f"threads must be from 1 to {MOST_THREADS}, not {threads}")
        self.isa = choose_isa(isa)
        self.threads = self.workers = threads or default_threads()
        self.family = self.isa.name
        self.hardware = f"{llvm.get_host_cpu_name()}-{self.isa.name}"
        self.description = f"CPU {llvm.get_host_cpu_name()} | isa: {self.isa.name} | threads: {self.threads}"
        self._library = open_library(self.isa)
        self._failed: set[Kernel] = set()

    @cached_property
    def _team(self) -> Team:
        return Team(self.threads, self._library)

    @cached_property
    def _timer(self) -> MatmulTimer:
        return MatmulTimer(self._team)

    def close(self) -> None:
        vars(self).pop("_timer", None)
        if team := vars(self).pop("_team", None):
            team.close()

    def bind(
        self, program: Program, context: int, *, force: Candidate | None = None, poison: bool = False
    ) -> CpuEngine:
        types = {weights.fast_type.name for weights in program.matrices}
        types |= {"F16" for op in program.ops if isinstance(op, Attention)}
        offers = {
            name: [self._own(force)] if force and force.type == name else self._proven(name) for name in sorted(types)
        }
        for name, variants in offers.items():
            if not variants:
                raise BackendError(f"no {name} kernel computes correctly on this CPU; {_ADVICE}")
        costs = load_cost_model(self.family, self.hardware)
        engine = CpuEngine(program, context, self._team, offers.__getitem__, costs, poison=poison)
        if not force:
            for kernel in track(self._untried(engine.kernels), "Checking kernels (first run only)"):
                self._try(kernel, self._proven)
            if (wrong := engine.kernels & self._failed) and not poison:  # under test, it must show its faults
                raise BackendError(f"the kernel {wrong.pop().name} computes wrongly on this CPU; {_ADVICE}")
        return engine

    def variants(self, type_name: str) -> list[Candidate]:
        return list(variants_of(self.isa, type_name))

    def candidates(self, type_name: str) -> list[Candidate]:
        return list(self._proven(type_name))

    def _own(self, candidate: Candidate) -> Variant:
        variant = next(v for v in variants_of(self.isa, candidate.type) if v.name == candidate.name)
        return replace(variant, split_k=candidate.split_k)

    def _proven(self, type_name: str) -> list[Variant]:
        variants = variants_of(self.isa, type_name)
        alone = {variant.kernel: {type_name: [variant]} for variant in variants}  # a tile's last variant also blocks k
        for kernel in track(self._untried(alone), f"Compiling {type_name} kernels (first run only)"):
            self._try(kernel, alone[kernel].__getitem__)
        return [variant for variant in variants if variant.kernel not in self._failed]

    def _untried(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        return [kernel for kernel in kernels if kernel not in self._failed and not self._library.is_proven(kernel)]

    def _try(self, kernel: Kernel, offer: Callable[[str], list[Variant]]) -> None:
        from minillm.backends.cpu import probes

        engine = CpuEngine(probes.probe(kernel), 512, self._team, offer, CostModel({}), poison=True)
        assert kernel in engine.kernels
        if probes.agrees_with_reference(engine):
            self._library.keep(engine.kernels)
        else:
            self._failed.add(kernel)
            warnings.warn(f"the kernel {kernel.name} failed its check and will not be used", stacklevel=1)

    def time_matmul(self, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> list[float]:
        return self._timer.time(shape, [self._own(candidate) for candidate in candidates], rounds)

    def measure_limits(self) -> Limits:
        return Roofline(self._team).limits()

    def activation_block(self, type_name: str) -> int:
        return TYPES[type_name].block_size if type_name in BLOCK_FORMATS else 0

    def exp(self, x: Floats) -> Floats:
        """The exp that softmax and the activations are built on."""
        x = np.ascontiguousarray(x, np.float32)
        out = np.empty_like(x)
        self._team.for_rows(1, Kernel(rows.exp), out=out, x=x, width=x.size)
        return out
