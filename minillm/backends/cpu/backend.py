"""The CPU as a backend: which kernels exist, which have proved themselves, and binding programs to them."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property

import llvmlite.binding as llvm
import numpy as np

from minillm.backends import top_k
from minillm.backends.base import KernelBackend, Limits
from minillm.backends.cpu.codegen import Kernel, maths, open_library
from minillm.backends.cpu.codegen.isa import choose_isa
from minillm.backends.cpu.engine import CpuEngine, CpuTrial
from minillm.backends.cpu.matrices.choice import Choice, TileChooser, Variant, variants_of
from minillm.backends.cpu.matrices.layout import SLICE
from minillm.backends.cpu.native.team import Team
from minillm.backends.cpu.ops import OPERATIONS
from minillm.backends.cpu.ops.attention import MOST_CODE
from minillm.backends.cpu.ops.matmul import probe_of_type
from minillm.backends.cpu.quotas import default_threads, require_memory
from minillm.backends.cpu.schedule import for_rows
from minillm.backends.cpu.state import PAGE
from minillm.backends.cpu.timing import MatmulTimer, Roofline
from minillm.backends.cpu.top_k import SEARCH, finder
from minillm.backends.harness import Samples, beside_reference
from minillm.errors import BackendError, InputError
from minillm.picker.cost import Candidate, Shape
from minillm.picker.profile import load_cost_model
from minillm.program import Op, Program
from minillm.progress import track
from minillm.quant.formats import BLOCK_FORMATS
from minillm.quant.packed import packed_type
from minillm.quant.weights import Floats

MOST_THREADS = 1024
_PROBE_LENGTH = PAGE + Samples.TOKENS  # attention must cross a page
_TOLERANCE = 1e-4  # of a probe's largest result. f32 rounding over these sizes stays a hundred times below it.
_ADVICE = "report the output of `minillm selftest -o json`, and meanwhile try MINILLM_ISA=portable"


class CpuBackend(KernelBackend):
    name = "cpu"
    attention_rounding = 0.5 / MOST_CODE

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        if threads is not None and not 1 <= threads <= MOST_THREADS:
            raise InputError(f"threads must be from 1 to {MOST_THREADS}, not {threads}")
        self.isa = choose_isa(isa)
        self.threads = self.workers = threads or default_threads()
        self.family = self.isa.name.removesuffix("-exact")
        if self.family == "avx512" and not llvm.get_host_cpu_name().startswith("znver"):
            self.family += "-intel"  # whose cores read memory far more slowly than AMD's, beside their arithmetic
        self.hardware = f"{llvm.get_host_cpu_name()}-{self.isa.name}"
        self.description = f"CPU {llvm.get_host_cpu_name()} | isa: {self.isa.name} | threads: {self.threads}"
        self._library = open_library(self.isa)
        self.identity = f"{self.description} {self._library.fingerprint}"
        self._failed: set[Kernel] = set()

    @cached_property
    def team(self) -> Team:
        return Team(self.threads, self._library)

    @cached_property
    def _timer(self) -> MatmulTimer:
        return MatmulTimer(self.team)

    def close(self) -> None:
        vars(self).pop("_timer", None)
        if team := vars(self).pop("team", None):
            team.close()

    def bind(self, program: Program, context: int) -> CpuEngine:
        require_memory(sum(w.rows * packed_type(w.type.name).row_bytes(w.columns) for w in program.matrices))
        engine = CpuEngine(program, context, self.team, self._chooser())
        self._prove(engine)
        if wrong := engine.kernels.keys() & self._failed:
            raise BackendError(f"the kernel {wrong.pop().name} computes wrongly on this CPU; {_ADVICE}")
        return engine

    def bind_trial(self, program: Program, context: int, force: Candidate | None = None) -> CpuTrial:
        engine = CpuTrial(program, context, self.team, self._chooser(force))
        if not force:
            self._prove(engine)  # so that what passes is not compiled again
        return engine

    def _chooser(self, force: Candidate | None = None) -> TileChooser:
        costs = load_cost_model(self.family, self.hardware)

        @cache
        def choose(type_name: str, m: int, k: int, batch: int) -> Choice:
            variants = [self._own(force)] if force and force.type == type_name else variants_of(self.isa, type_name)
            while variants:  # only the tiles that are picked are compiled
                seconds = costs.handicapped(variants, m, np.arange(batch + 1), k, self.threads)
                choice = Choice.cheapest(variants, seconds, m, k)
                if force or len(self._proven(choice.variants)) == len(choice.variants):
                    return choice
                variants = [variant for variant in variants if variant.kernel not in self._failed]
            raise BackendError(f"no {type_name} kernel computes correctly on this CPU; {_ADVICE}")

        return choose

    def variants(self, type_name: str) -> list[Candidate]:
        return list(variants_of(self.isa, type_name))

    def candidates(self, type_name: str) -> list[Candidate]:
        return list(self._proven(variants_of(self.isa, type_name)))

    def _own(self, candidate: Candidate) -> Variant:
        variant = next(v for v in variants_of(self.isa, candidate.type) if v.name == candidate.name)
        return replace(variant, split_k=candidate.split_k)

    def _proven(self, variants: list[Variant]) -> list[Variant]:
        kernels = {variant.kernel: variant for variant in variants}
        for kernel in track(self._untried(kernels), f"Compiling {variants[0].type} kernels (first run only)"):
            self._try(kernel, probe_of_type(variants[0].type, Samples()), kernels[kernel])
        return [variant for kernel, variant in kernels.items() if kernel not in self._failed]

    def _prove(self, engine: CpuEngine) -> None:
        for kernel in track(self._untried(engine.kernels), "Checking kernels (first run only)"):
            if self._untried([kernel]):  # one probe may prove several
                op = engine.kernels[kernel]
                self._try(kernel, OPERATIONS[type(op)].probe(op, Samples()))

    def _untried(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        return [kernel for kernel in kernels if kernel not in self._failed and not self._library.is_proven(kernel)]

    def _try(self, kernel: Kernel, probe: Op, force: Variant | None = None) -> None:
        engine = CpuTrial(Program(probe), _PROBE_LENGTH, self.team, self._chooser(force))
        assert kernel in engine.kernels
        actual, expected = beside_reference(engine, force.trial_steps(_PROBE_LENGTH) if force else [_PROBE_LENGTH])
        tolerance = getattr(OPERATIONS[type(probe)], "TOLERANCE", _TOLERANCE)
        if np.abs(actual - expected).max() <= tolerance * np.abs(expected).max():
            self._library.keep(engine.kernels)
        else:
            self._reject(kernel)

    def _reject(self, kernel: Kernel) -> None:
        self._failed.add(kernel)
        warnings.warn(f"the kernel {kernel.name} failed its check and will not be used", stacklevel=1)

    def logit_finder(self) -> top_k.Finder:
        untried, native = self._untried([SEARCH]), self.trial_finder()
        if untried:
            if all(native(*trial) == top_k.likeliest(*trial) for trial in top_k.trials(Samples().rng)):
                self._library.keep(untried)
            else:
                self._reject(SEARCH)
        return super().logit_finder() if SEARCH in self._failed else native

    def trial_finder(self) -> top_k.Finder:
        """Even if it failed its check."""
        return finder(self._library)

    def time_matmul(self, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> list[float]:
        return self._timer.time(shape, [self._own(candidate) for candidate in candidates], rounds)

    def measure_limits(self) -> Limits:
        return Roofline(self.team).limits()

    def activation_block(self, type_name: str) -> int:
        return SLICE if type_name in BLOCK_FORMATS else 0

    def exp(self, x: Floats) -> Floats:
        """The exp that softmax and the activations are built on."""
        x = np.ascontiguousarray(x, np.float32)
        out = np.empty_like(x)
        for_rows(self.team, 1, Kernel(maths.exp_of_row), out=out, x=x, width=x.size)
        return out
