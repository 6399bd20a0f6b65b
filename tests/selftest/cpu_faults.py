"""The two faults seen in llama.cpp's log from an Apple M1, planted in the CPU's compiled code.

Each puts a wrong kernel's address where a right one's is asked for, so nothing wrong enters the kernel cache.
"""

import math
from unittest.mock import patch

from minillm.backends.cpu import top_k
from minillm.backends.cpu.codegen import Kernel
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer, strips
from minillm.backends.cpu.codegen.isa import choose_isa
from minillm.backends.cpu.codegen.library import Library
from minillm.backends.cpu.codegen.vector import Int
from minillm.backends.cpu.matrices import blocking, chunking, tiles
from minillm.backends.cpu.matrices.blocking import Product
from minillm.backends.cpu.matrices.choice import variants_of


def half_of_the_rows(
    isa, type_name, panels, tokens, *, job: Product, first_row: Int, first: Int, stop: Int, thread: Int
):
    sums = blocking.sums

    def half(layout, job, starts, *rest):
        return tiles.zeros(isa, panels, tokens) | sums(layout, job, starts[: panels // 2], *rest)

    with patch.object(blocking, "sums", half):
        blocking.direct(
            isa, type_name, panels, tokens, job=job, first_row=first_row, first=first, stop=stop, thread=thread
        )


def plant_unwritten_rows(monkeypatch, size):
    """The F16 tile of this size computes only the first half of its rows."""
    variant = next(variant for variant in variants_of(choose_isa(None), "F16") if size in variant.traits)
    half = Kernel(half_of_the_rows, variant.kernel.settings, direct=True)
    _swap(monkeypatch, variant.kernel.name, half)


def plant_idle_width(monkeypatch, width):
    """Q4_0's chunked kernel adds nothing in its tile of so many tokens."""
    add_chunk = chunking.Task.add_chunk

    def idle(isa, *, job: Product, first_row: Int, first: Int, stop: Int, thread: Int):
        with patch.object(chunking.Task, "add_chunk", lambda *given: len(given[-1]) == width or add_chunk(*given)):
            chunking.chunked(isa, "Q4_0", job=job, first_row=first_row, first=first, stop=stop, thread=thread)

    _swap(monkeypatch, "chunking_chunked_Q4_0", Kernel(idle, direct=True))


def plant_short_search(monkeypatch):
    """The search for the largest logits leaves out those past the last whole vector."""

    def short(isa, *, call: Pointer, logits: FloatPointer, width: Int, count: Int):
        return top_k.search(isa, call=call, logits=logits, width=width & -32, count=count)

    _swap(monkeypatch, top_k.SEARCH.name, Kernel(short, direct=True))


def plant_nan_dequantiser(monkeypatch, type_name):
    def gives_nan(isa, *, out: FloatPointer, row: Pointer, width: Int):
        for at in strips(width, isa.lanes):
            out[at] = out[at] * math.nan

    _swap(monkeypatch, f"embed_embed_{type_name}", Kernel(gives_nan))


def _swap(monkeypatch, name, wrong):
    address = Library.address
    monkeypatch.setattr(
        Library, "address", lambda self, kernel: address(self, wrong if kernel and kernel.name == name else kernel)
    )
