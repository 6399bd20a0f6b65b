"""The vocabulary and the records refuse slips that a kernel would not notice, and object code stands alone."""

import struct

import llvmlite.binding as llvm
import numpy as np
import pytest

from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.cpu.codegen import Kernel, Record
from minillm.backends.cpu.codegen.compiler import target_machine
from minillm.backends.cpu.codegen.flow import FloatPointer, Pointer
from minillm.backends.cpu.codegen.isa import ISAS, choose_isa
from minillm.backends.cpu.codegen.vector import F32, Float, Int, float_function
from minillm.backends.cpu.matrices.choice import variants_of
from minillm.backends.cpu.native.team import WALKER
from minillm.backends.cpu.schedule import for_rows
from minillm.backends.cpu.top_k import SEARCH
from minillm.backends.cpu.work import Extent
from tests.arch.cases import CONTEXT, program_of
from tests.models import tiny_model
from tests.sweeps import sweep


@pytest.mark.parametrize("use", [bool, lambda x: x or 1, lambda x: max(x, x), lambda x: 0 < x < 1])
def test_a_vector_is_no_truth_value(use):
    def kernel(isa, *, x: Int):
        use(x)

    with pytest.raises(TypeError, match="`when` or `select`"):
        Kernel(kernel, direct=True).module(choose_isa())


class Sample(Record):
    count: Int
    factor: Float
    values: FloatPointer
    rows: Extent


FIELDS = {"count": 3, "factor": 2, "values": np.array([0, 0, 5], np.float32), "rows": Extent(first=1, stop=2)}


def test_a_record_is_read_as_it_was_written_in_any_order():
    def kernel(isa, *, out: FloatPointer, sample: Sample):
        out[0] = sample.values[sample.rows.stop] * sample.factor + sample.count.to(F32)

    out = np.zeros(1, np.float32)
    for_rows(CpuBackend(1).team, 1, Kernel(kernel), sample=Sample(**dict(reversed(FIELDS.items()))), out=out)
    assert out[0] == 13


@pytest.mark.parametrize(
    "slip",
    [{"count": 3.5}, {"count": np.zeros(1)}, {"values": 7}, {"rows": np.zeros(2)}, {"cuont": 3}, {"count": None}],
)
def test_a_wrong_field_is_refused(slip):
    with pytest.raises(TypeError):
        Sample(**{name: value for name, value in (FIELDS | slip).items() if value is not None})


def is_tile(kernel):
    """Each instruction set has its own."""
    return kernel.function.__name__ in ("direct", "staged", "chunked")


def unresolved(isa, kernel):
    """The symbols that a kernel's object code needs from elsewhere. Its IR need not name them."""
    code = target_machine(isa).emit_object(kernel.module(isa))
    if not code.startswith(b"\x7fELF"):
        pytest.skip("this system's object files are not ELF")
    sections = {section.name(): section.data() for section in llvm.ObjectFileRef.from_data(code).sections()}
    names = [name for name, _, _, section, _, _ in struct.iter_unpack("<IBBHQQ", sections[b".symtab"]) if not section]
    needed = [sections[b".strtab"][name:].partition(b"\0")[0].decode() for name in names if name]
    # Windows requires a large frame to call its stack probe, which LLVM supplies.
    return [name for name in needed if name != "__chkstk" or not llvm.address_of_symbol(name)]


def test_the_walker_needs_nothing_from_numba_or_python():
    assert unresolved(choose_isa(), WALKER) == []


@pytest.mark.parametrize("name", sweep(ISAS, [choose_isa().name]))
def test_no_kernel_needs_a_library(tmp_path, name):
    models = [("gemma2", "F16"), ("qwen35", "Q4_K"), ("lfm2", "IQ4_NL"), ("llama", "BF16")]
    engines = [CpuBackend(1).bind(program_of(tiny_model(tmp_path, *model)), CONTEXT) for model in models]
    kernels = {k for engine in engines for k in engine.kernels if k is not WALKER and not is_tile(k)}
    kernels |= {SEARCH, *(variant.kernel for variant in variants_of(ISAS[name], "Q4_K") if variant.overlaps)}
    kernels |= {variants_of(ISAS[name], type_name)[end].kernel for _, type_name in models for end in (0, -1)}
    assert len(kernels) > 25 and [symbol for kernel in kernels for symbol in unresolved(ISAS[name], kernel)] == []


def test_a_library_call_that_the_ir_hides_is_found():
    def kernel(isa, *, x: Pointer):
        x.store(float_function("sin", x.load(F32)))

    assert "sinf" not in str(Kernel(kernel).module(choose_isa()))
    assert unresolved(choose_isa(), Kernel(kernel)) == ["sinf"]
