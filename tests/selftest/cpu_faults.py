"""The two faults seen in llama.cpp's log from an Apple M1, planted in the CPU's compiled code.

Each puts a wrong kernel's address where a right one's is asked for, so nothing wrong enters the kernel cache.
"""

import math

from minillm.backends.cpu.isa import choose_isa
from minillm.backends.cpu.kernels import Kernel
from minillm.backends.cpu.library import Library
from minillm.backends.cpu.variants import variants_of
from minillm.backends.cpu.vector import Floats, Int, Pointer, strips


def plant_unwritten_rows(monkeypatch, size):
    """The F16 tile of this size computes only the first half of its rows."""
    variant = next(variant for variant in variants_of(choose_isa(None), "F16") if size in variant.traits)
    half = variant.kernel._replace(settings=("F16", variant.panels // 2, variant.nr))
    _swap(monkeypatch, variant.kernel.name, half)


def plant_nan_dequantiser(monkeypatch, type_name):
    def gives_nan(isa, *, out: Floats, row: Pointer, width: Int):
        for at in strips(width, isa.lanes):
            out[at] = out[at] * math.nan

    _swap(monkeypatch, f"dequantise_{type_name}", Kernel(gives_nan))


def _swap(monkeypatch, name, wrong):
    address = Library.address
    monkeypatch.setattr(
        Library, "address", lambda self, kernel: address(self, wrong if kernel and kernel.name == name else kernel)
    )
