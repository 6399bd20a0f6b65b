"""Instruction sets, and which of them this CPU runs."""

import os
from functools import cache

from minillm.backends.cpu import host
from minillm.backends.cpu.codegen.isa.arm import I8mm, Neon
from minillm.backends.cpu.codegen.isa.portable import Exact, Isa
from minillm.backends.cpu.codegen.isa.x86 import Avx2, Avx512, AvxVnni
from minillm.errors import BackendError

ISAS = {isa.name: isa for isa in (Avx512(), AvxVnni(), Avx2(), I8mm(), Neon(), Isa(), Exact())}  # best first


@cache
def supported() -> tuple[str, ...]:
    present = host.features()
    return tuple(name for name, isa in ISAS.items() if present.issuperset(isa.needs.split()))


def choose_isa(name: str | None = None) -> Isa:
    """The named set, or the one in MINILLM_ISA, or the best that this CPU has."""
    name = name or os.environ.get("MINILLM_ISA") or supported()[0]
    if name not in supported():
        raise BackendError(f"this CPU cannot run {name!r}; set MINILLM_ISA to one of {', '.join(supported())}")
    return ISAS[name]
