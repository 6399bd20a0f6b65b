"""Every instruction set: run where this CPU has it, and compiled and read everywhere."""

import json
import re
from itertools import product

import numpy as np
import pytest

from minillm import program as ops
from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.cpu.codegen import Kernel, compiler
from minillm.backends.cpu.codegen.flow import FloatPointer, Strip, strips
from minillm.backends.cpu.codegen.isa import ISAS, choose_isa, supported
from minillm.backends.cpu.codegen.isa.portable import Exact, Isa, plus
from minillm.backends.cpu.codegen.isa.x86 import Avx512, AvxVnni
from minillm.backends.cpu.codegen.vector import I32, U32, Int
from minillm.backends.cpu.matrices.choice import variants_of
from minillm.backends.cpu.ops import attention
from minillm.backends.cpu.ops.matmul import probe_of_type
from minillm.backends.cpu.schedule import for_rows
from minillm.backends.harness import Samples, given, run
from minillm.backends.spans import Span
from minillm.errors import BackendError
from minillm.quant.formats import BLOCK_FORMATS, BLOCK_TYPES, FAST_TYPES
from minillm.quant.random import random_weights
from minillm.quant.weights import Weights
from minillm.selftest import checks
from tests.arch import recorded_bits
from tests.sweeps import covering, sweep

DOT = {"avx2": "vpmaddubsw", "avxvnni": "{vex}\tvpdpbusd", "avx512": "vpdpbusd", "neon": "sdot"}


class Emulated:
    """The same lanes and layouts, with each of the intrinsics written out as Intel defines it."""

    triple, register_class, features = choose_isa().triple, "", choose_isa().features
    cpu, native_floats = "x86-64-v3" if "avx2" in supported() else "generic", choose_isa().native_floats
    dot_halves, add_halves, look_up = Isa.dot_halves, Isa.add_halves, Isa.look_up
    block_tiles, staged_tiles = ((1, 1), (2, 2)), ((2, 2),)
    chunked_tiles = ((2, 1), (1, 2))

    def dot(self, running, codes, activations):
        words, signed = codes.view(U32), activations.view(I32)
        for byte in range(4):
            running = plus(running, (words >> 8 * byte & 0xFF).view(I32) * (signed << 24 - 8 * byte >> 24))
        return running


class EmulatedAvx512(Emulated, Avx512):
    name = "emulated-avx512"


class EmulatedVnni(Emulated, AvxVnni):
    name = "emulated-avxvnni"


class EmulatedI8mm(Isa):
    name, multiplies_pairs = "emulated-i8mm", True
    triple, cpu, features, native_floats = Emulated.triple, Emulated.cpu, Emulated.features, Emulated.native_floats


EMULATED = {isa.name: isa for isa in (EmulatedAvx512(), EmulatedVnni())}
BEST = choose_isa().name
# Each set compiles a format's kernels anew, so the default run gives every format only to this CPU's best set.
USUAL_BITS = ["llama Q4_0 f16", "qwen35moe Q4_0 f16", "gemma4 Q4_K q8_0"]
USUAL_CHECKS = "MATMUL q4_0 |MODEL q4_0"


@pytest.fixture(params=ISAS)
def backend(request):
    if request.param not in supported():
        pytest.skip(f"this CPU lacks {request.param}")
    return CpuBackend(2, request.param)


def failures(backend, part):
    pattern = USUAL_CHECKS if part == "sample" else f"(?!F16_F32|{USUAL_CHECKS})"
    results = [(check.name, check.run()) for check in checks(backend) if re.match(pattern, check.name)]
    assert len(results) > (3 if part == "sample" else 50)
    return [name for name, result in results if not result.passed]


@pytest.mark.parametrize(("name", "type_name"), covering(DOT, BLOCK_TYPES))
def test_tiles_use_the_integer_dot_product_and_call_nothing(name, type_name):
    isa = ISAS[name]
    module = variants_of(isa, type_name)[0].kernel.module(isa)
    assembly = compiler.target_machine(isa).emit_assembly(module)
    assert DOT[name] in assembly
    assert not any(line.split()[0] in ("callq", "bl", "blr") for line in assembly.splitlines() if line.strip())
    assert ("zmm" in assembly) == (name == "avx512")


@pytest.mark.parametrize(
    ("name", "case"),
    sweep(product(ISAS | EMULATED, recorded_bits.CASES), lambda name, case: name == BEST or case in USUAL_BITS),
)
def test_every_set_gives_the_recorded_bits(tmp_path, monkeypatch, name, case):
    isa = (ISAS | EMULATED)[name]
    if name not in (*supported(), *EMULATED):
        pytest.skip(f"this CPU lacks {name}")
    if name in EMULATED and name.removeprefix("emulated-") in supported():
        pytest.skip("this CPU runs the set itself")
    if not (isa.native_floats or name == "portable-exact"):
        pytest.skip("it has no fused multiply-add here, and portable-exact stands for it")
    monkeypatch.setattr("minillm.backends.cpu.backend.choose_isa", lambda _: isa)
    assert recorded_bits.digest(tmp_path, case) == json.loads(recorded_bits.RECORDED.read_bytes())[case]


def test_the_emulated_multiply_add_rounds_once():
    """In each, the product and the sum lie so near a tie that rounding through a double goes the wrong way."""

    def kernel(isa, *, out: FloatPointer, x: FloatPointer):
        out[Strip(0, 4)] = Exact.fma(Exact(), *(x[Strip(4 * row, 4)] for row in range(3)))

    near = 1 + 2.0**-12  # its square is a tie between two floats
    x, out = np.float32([[near, near, -near, -near], [near] * 4, [2.0**-80, -(2.0**-80)] * 2]), np.zeros(4, np.float32)
    for_rows(CpuBackend(1).team, 1, Kernel(kernel), out=out, x=x)
    low, high = 1 + 2.0**-11, 1 + 2.0**-11 + 2.0**-23
    assert out.tolist() == [high, low, -low, -high]


@pytest.mark.parametrize("name", ["avxvnni", "avx512", "neon"])
def test_attention_uses_the_sets_own_16_bit_product(name):
    module = Kernel(attention.attend, ("f16", False), direct=True).module(ISAS[name])
    assert ("smlal" if name == "neon" else "vpdpwssd") in compiler.target_machine(ISAS[name]).emit_assembly(module)


@pytest.mark.parametrize("part", sweep(["sample", "rest"], ["sample"]))
def test_lesser_sets_pass_the_selftest(backend, part):
    if backend.isa in (choose_isa(), ISAS["portable-exact"]):
        pytest.skip("tests/selftest covers the best set, whose bits portable-exact has")
    assert failures(backend, part) == []


@pytest.mark.parametrize("part", sweep(["sample", "rest"], ["sample"]))
def test_avx512s_layouts_pass_the_selftest_on_any_cpu(monkeypatch, part):
    monkeypatch.setattr("minillm.backends.cpu.backend.choose_isa", lambda _: EMULATED["emulated-avx512"])
    assert failures(CpuBackend(2), part) == []


@pytest.mark.parametrize(
    ("backend", "type_name"),
    sweep(product(ISAS, FAST_TYPES), lambda name, kind: name == BEST or kind == "Q4_0"),
    indirect=["backend"],
)
def test_every_variant_gives_the_same_bits(backend, type_name):
    variants = backend.candidates(type_name)  # which proves them, so that no other process compiles them again
    assert variants == backend.variants(type_name)
    program = ops.Program(probe_of_type(type_name, Samples()))
    results = [run(backend.bind_trial(program, 141, force=each), each.trial_steps(141)) for each in variants]
    assert np.isfinite(results[0]).all() and results[0].any()
    assert all(np.array_equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_no_sum_overflows_when_every_product_is_at_its_largest(type_name):
    weights = random_weights(type_name, 64, 256, np.random.default_rng(0))
    blocks, form = weights.data.reshape(64, -1, weights.type.block_bytes), BLOCK_FORMATS[type_name]
    for row, byte in enumerate([0x00, 0xFF, 0x77, 0x80, 0x7F]):
        blocks[row] = byte
        form.d.write(blocks[row], np.full((blocks.shape[1], form.d_count), 0x3C3C))
        if form.dmin_at is not None:
            blocks[row, :, form.dmin_at : form.dmin_at + 2] = 0
    exact = weights.to_floats().astype(np.float64)
    x, backend = np.sign(exact), CpuBackend(2)  # token i agrees with every sign of row i
    variants = backend.candidates(type_name)
    assert variants == backend.variants(type_name)
    for variant in (variants[0], variants[-1]):
        actual = run(backend.bind_trial(ops.Program(ops.Matmul(given(x), weights)), 64, force=variant), [64])
        assert np.diag(actual) == pytest.approx(np.abs(exact).sum(axis=1), rel=0.02)


@pytest.mark.parametrize("type_name", sweep(["Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS", "NVFP4"], ["Q4_K"]))
def test_i8mms_tile_gives_the_same_bits_and_has_no_other_product(monkeypatch, type_name):
    program, results = ops.Program(probe_of_type(type_name, Samples())), []
    for isa in (choose_isa(), EmulatedI8mm()):
        monkeypatch.setattr("minillm.backends.cpu.backend.choose_isa", lambda _, isa=isa: isa)
        backend = CpuBackend(2)
        results.append(run(backend.bind_trial(program, 19, force=backend.variants(type_name)[-1]), [19]))
    isa = ISAS["i8mm"]
    assembly = compiler.target_machine(isa).emit_assembly(variants_of(isa, type_name)[-1].kernel.module(isa))
    assert np.array_equal(*results) and "smmla" in assembly and "sdot" not in assembly


def test_rounding_to_f16_is_numpys(backend):
    def kernel(isa, *, out: FloatPointer, x: FloatPointer, width: Int):
        for at in strips(width, isa.lanes):
            out[at] = isa.from_half(isa.to_half(x[at]))

    rng, halves = np.random.default_rng(0), np.arange(0x7BFF, dtype=np.uint16)[::31]
    ties = (halves.view(np.float16).astype(np.float32) + (halves + 1).view(np.float16).astype(np.float32)) / 2
    x = np.float32([*ties, *-ties, *rng.standard_normal(999) * 10.0 ** rng.uniform(-9, 6, 999)]).clip(-65504, 65504)
    for_rows(backend.team, 1, Kernel(kernel), out=(out := np.empty_like(x)), x=x, width=len(x))
    assert np.array_equal(out, x.astype(np.float16))


@pytest.mark.parametrize("peak", [1e-4, 1, 1e9])
def test_the_cache_saturates_as_f16_does_and_keeps_14_bits_of_a_heads_peak(backend, peak):
    """With one position, attention returns its value as the cache holds it."""
    values = np.float32(np.random.default_rng(0).uniform(-peak, peak, 203))
    value = ops.Embed(Weights.from_floats(values))
    zero = ops.Affine(value, 0)
    engine = backend.bind(ops.Program(ops.Attention(zero, ops.KVCache(zero, value, len(values)), 1)), 1)
    expected = values.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    assert np.abs(engine.step([Span(engine.new_state(), 0, [0], 1)])[0] - expected).max() <= expected.max() / 31_000


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("size", [2, 64, 1024])
def test_attentions_integer_sums_cannot_overflow(backend, size, cache_type):
    """Equal queries, keys and values make every product as large as it can be."""
    x = ops.Embed(Weights.from_floats(np.array([[1], [-1]]) * np.ones(size)))
    program = ops.Program(ops.Attention(x, ops.KVCache(x, x, size, cache_type), 30 / size))
    engine, tokens = backend.bind(program, 300), [1] + [0] * 299
    actual = engine.step([Span(engine.new_state(), 0, tokens, 299)])
    np.testing.assert_allclose(actual, np.ones_like(actual), rtol=1e-3)


@pytest.mark.parametrize("type_name", ["Q4_0", "Q4_1", "Q8_0"])
def test_extreme_activations_stay_finite_and_nan_is_not_lost(backend, type_name):
    x = np.zeros((5, 64), np.float32)
    x[0, 3], x[1, :32], x[3, 0], x[4, 40] = 1e5, 3000, 1e-40, np.nan
    weights = Weights.from_floats(np.random.default_rng(0).standard_normal((8, 64)), type_name)
    engine = backend.bind(ops.Program(ops.Matmul(ops.Embed(Weights.from_floats(x)), weights)), 5)
    actual = engine.step([Span(engine.new_state(), 0, range(5), 5)])
    np.testing.assert_allclose(actual[:4], x[:4] @ weights.to_floats().T, rtol=1e-4, atol=1e-30)
    assert np.isnan(actual[4]).all()


def test_the_override_names_what_this_cpu_can_run(monkeypatch):
    monkeypatch.setenv("MINILLM_ISA", "portable")
    assert CpuBackend(1).isa.name == "portable"
    monkeypatch.setenv("MINILLM_ISA", "mmx")
    with pytest.raises(BackendError, match=r"cannot run 'mmx'.*portable"):
        CpuBackend(1)
