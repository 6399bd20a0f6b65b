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
from tests.backends.cpu.test_codegen import is_tile
from tests.models import tiny_model
from tests.sweeps import sweep


def pretend(monkeypatch, platform, library):
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(host, "ARCHITECTURE", "aarch64")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=library), raising=False)


def pretend_cores(monkeypatch, platform, count):
    monkeypatch.setattr(quotas, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(quotas.psutil, "cpu_count", lambda logical: count)
    monkeypatch.setattr(quotas, "cpu_quotas", list)
    monkeypatch.delattr(quotas.os, "sched_getaffinity", raising=False)


@pytest.mark.parametrize(("numbers", "best"), [({43, 66}, "i8mm"), ({43}, "neon"), (set(), "portable")])
def test_arm_windows_picks_the_arm_kernels(monkeypatch, numbers, best):
    pretend(monkeypatch, "win32", SimpleNamespace(IsProcessorFeaturePresent=numbers.__contains__))
    assert sets.supported.__wrapped__()[0] == best


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Performance", 4), ("Efficiency", 4)], 4),  # M1
        ([("", 4), ("", 4)], 4),
        ([("Super", 4), ("Efficiency", 6)], 4),  # M5
        ([("Super", 5), ("Performance", 10)], 15),  # M5 Pro
        ([], 16),
    ],
)
def test_a_mac_uses_all_but_its_efficiency_cores_and_only_the_features_it_has(monkeypatch, levels, threads):
    known = {"hw.optional.arm.FEAT_DotProd": 1, "hw.nperflevels": len(levels)}
    for number, (name, cores) in enumerate(levels):
        known |= {f"hw.perflevel{number}.name": name, f"hw.perflevel{number}.physicalcpu": cores}

    def sysctlbyname(name, value, *_):
        answer = known.get(name.decode(), "")
        answer = answer.encode() if isinstance(answer, str) else answer.to_bytes(4, "little")
        ctypes.memmove(value, answer, len(answer))

    pretend(monkeypatch, "darwin", SimpleNamespace(sysctlbyname=sysctlbyname))
    pretend_cores(monkeypatch, "darwin", 16)
    assert (quotas.default_threads(), sets.supported.__wrapped__()[0]) == (threads, "neon")


@pytest.mark.parametrize(("cores", "mask", "threads"), [(8, 3, 3), (8, 16, 8), (96, 64, 96), (96, 0, 96)])
def test_windows_keeps_to_its_affinity_mask(monkeypatch, cores, mask, threads):
    pretend(monkeypatch, "win32", None)
    pretend_cores(monkeypatch, "win32", cores)
    monkeypatch.setattr(quotas.psutil, "Process", lambda: SimpleNamespace(cpu_affinity=lambda: [*range(mask)]))
    assert quotas.default_threads() == threads


def undefined_in_mach_o(code):
    words, at = np.frombuffer(code[: len(code) // 4 * 4], "<u4"), 8
    assert words[0] == 0xFEEDFACF
    while words[at] != 2:  # LC_SYMTAB
        at += words[at + 1] // 4
    start, count, names = words[at + 2 : at + 5]
    symbols = np.frombuffer(code, [("name", "<u4"), ("kind", "u1"), ("rest", "V11")], count, start)
    return [code[names + each["name"] :].partition(b"\0")[0].decode() for each in symbols if not each["kind"] & 0xE]


@pytest.mark.parametrize(
    ("name", "triple"),
    sweep([("i8mm", "arm64-apple-macosx11"), ("avx2", "x86_64-apple-macosx11")], lambda name, _: name == "i8mm"),
)
def test_kernels_compile_for_macos_with_no_unresolved_symbol(tmp_path, name, triple):
    models = [("gemma4", "F16"), ("qwen35moe", "Q4_K"), ("lfm2", "IQ2_XS"), ("gpt-oss", "MXFP4"), ("bert", "Q8_0")]
    engines = [CpuBackend(1).bind(program_of(tiny_model(tmp_path, *model)), 32) for model in models]
    isa = sets.ISAS[name]
    kernels = {k for engine in engines for k in engine.kernels if k is not WALKER and not is_tile(k)}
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
