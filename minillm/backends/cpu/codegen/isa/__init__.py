"""Instruction sets, and which of them this CPU runs."""

import os
import platform
from functools import cache

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from minillm.backends.cpu.codegen.isa.arm import Neon
from minillm.backends.cpu.codegen.isa.portable import Exact, Isa
from minillm.backends.cpu.codegen.isa.x86 import Avx2, Avx512, AvxVnni
from minillm.errors import BackendError

ISAS = {isa.name: isa for isa in (Avx512(), AvxVnni(), Avx2(), Neon(), Isa(), Exact())}  # best first


@cache
def supported() -> tuple[str, ...]:
    # LLVM does not report Arm's dot product, and NumPy does not report AVX-VNNI.
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    present = {name for name, has in (llvm.get_host_cpu_features() if on_x86 else __cpu_features__).items() if has}
    return tuple(name for name, isa in ISAS.items() if present.issuperset(isa.needs.split()))


def choose_isa(name: str | None = None) -> Isa:
    """The named set, or the one in MINILLM_ISA, or the best that this CPU has."""
    name = name or os.environ.get("MINILLM_ISA") or supported()[0]
    if name not in supported():
        raise BackendError(f"this CPU cannot run {name!r}; set MINILLM_ISA to one of {', '.join(supported())}")
    return ISAS[name]
