"""Instruction sets, and which of them this CPU runs."""

import os
import platform
from functools import cache

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from minillm.backends.cpu.isa.arm import Neon
from minillm.backends.cpu.isa.portable import Isa
from minillm.backends.cpu.isa.x86 import Avx2, Avx512, AvxVnni
from minillm.errors import BackendError

ISAS = {isa.name: isa for isa in (Avx512(), AvxVnni(), Avx2(), Neon(), Isa())}  # best first

_X86_V3 = {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_NEEDS = {
    "avx512": _X86_V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512vnni"},
    "avxvnni": _X86_V3 | {"avxvnni"},
    "avx2": _X86_V3,
    "neon": {"ASIMDDP"},
    "portable": set(),
}


@cache
def supported() -> tuple[str, ...]:
    # LLVM does not report Arm's dot product, and NumPy does not report AVX-VNNI.
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    present = {name for name, has in (llvm.get_host_cpu_features() if on_x86 else __cpu_features__).items() if has}
    return tuple(name for name in ISAS if _NEEDS[name] <= present)


def choose_isa(name: str | None = None) -> Isa:
    """The named set, or the one in MINILLM_ISA, or the best that this CPU has."""
    name = name or os.environ.get("MINILLM_ISA") or supported()[0]
    if name not in supported():
        raise BackendError(f"this CPU cannot run {name!r}; set MINILLM_ISA to one of {', '.join(supported())}")
    return ISAS[name]
