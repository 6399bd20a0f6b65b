"""Other systems, as far as they can be checked from this one."""

import ctypes
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest

from minillm.backends.cpu import host, quotas
from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.cpu.codegen import isa as sets
from minillm.backends.cpu.matrices.choice import variants_of
from minillm.backends.cpu.matrices.store import WeightStore
from minillm.backends.cpu.native.team import WALKER
from minillm.files.gguf import read_gguf
from minillm.quant.weights import Weights
from tests.arch.cases import program_of
from tests.models import tiny_model


def pretend(monkeypatch, platform, library):
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(host, "ARCHITECTURE", "aarch64")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=library), raising=False)


@pytest.mark.parametrize(("numbers", "best"), [({43, 66}, "i8mm"), ({43}, "neon"), (set(), "portable")])
def test_arm_windows_picks_the_arm_kernels(monkeypatch, numbers, best):
    pretend(monkeypatch, "win32", SimpleNamespace(IsProcessorFeaturePresent=numbers.__contains__))
    assert sets.supported.__wrapped__()[0] == best


def test_an_m1_uses_its_performance_cores_and_has_no_i8mm(monkeypatch):
    def sysctlbyname(name, value, *_):
        known = {b"hw.perflevel0.physicalcpu": 4, b"hw.optional.arm.FEAT_DotProd": 1}
        ctypes.cast(value, ctypes.POINTER(ctypes.c_int32))[0] = known.get(name, 0)

    pretend(monkeypatch, "darwin", SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(quotas.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(quotas, "cpu_quotas", list)
    monkeypatch.delattr(quotas.os, "sched_getaffinity", raising=False)
    assert (quotas.default_threads(), sets.supported.__wrapped__()[0]) == (4, "neon")


def undefined_in_mach_o(code):
    words, at = np.frombuffer(code[: len(code) // 4 * 4], "<u4"), 8
    assert words[0] == 0xFEEDFACF
    while words[at] != 2:  # LC_SYMTAB
        at += words[at + 1] // 4
    start, count, names = words[at + 2 : at + 5]
    symbols = np.frombuffer(code, [("name", "<u4"), ("kind", "u1"), ("rest", "V11")], count, start)
    return [code[names + each["name"] :].partition(b"\0")[0].decode() for each in symbols if not each["kind"] & 0xE]


@pytest.mark.parametrize(("name", "triple"), [("i8mm", "arm64-apple-macosx11"), ("avx2", "x86_64-apple-macosx11")])
def test_kernels_compile_for_macos_with_no_unresolved_symbol(tmp_path, name, triple):
    models = [("gemma4", "F16"), ("qwen35moe", "Q4_K"), ("lfm2", "IQ2_XS"), ("gpt-oss", "MXFP4"), ("bert", "Q8_0")]
    engines = [CpuBackend(1).bind(program_of(tiny_model(tmp_path, *model)), 32) for model in models]
    isa = sets.ISAS[name]
    kernels = {k for engine in engines for k in engine.kernels if k is not WALKER and "blocking" not in k.name}
    kernels |= {variants_of(isa, type_name)[end].kernel for _, type_name in models for end in (0, -1)}
    options = {"opt": 1, "jit": True, "codemodel": "large"}  # the default, but unless it is named Windows emits ELF
    machine = llvm.Target.from_triple(triple).create_target_machine(isa.cpu, isa.features, **options)
    for kernel in kernels:
        module = kernel.module(isa)
        module.triple, module.data_layout = triple, str(machine.target_data)
        assert undefined_in_mach_o(machine.emit_object(module)) == [], kernel.name
    calls = llvm.parse_assembly("declare void @sin()\ndefine void @f() {\ncall void @sin()\nret void\n}")
    calls.triple, calls.data_layout = triple, str(machine.target_data)
    assert len(kernels) > 40 and undefined_in_mach_o(machine.emit_object(calls)) == ["_sin"]


def test_packing_never_touches_the_files_mapping(tmp_path):
    """Only Linux can drop a mapping's pages again, so elsewhere they would be a second copy of the weights."""
    true = read_gguf(tiny_model(tmp_path, "llama", "Q4_0")).tensors["blk.0.ffn_up.weight"].weights()
    decoy = Weights(true.name, true.type, true.columns, np.zeros_like(true.data), true.mapping)
    start, true.mapping.offset_of = true.mapping.offset_of(true.data), lambda _: start
    packed = WeightStore(CpuBackend(1).team, [true, decoy]).packed
    assert packed[true].data.any() and np.array_equal(packed[true].data, packed[decoy].data)
