"""The search that rounds weights, decoded by the gguf package, and the types that each mix gives."""

import numpy as np
import pytest

from minillm.arch import read_spec
from minillm.arch.mixes import mixed_type
from minillm.backends.cpu.codegen.isa import ISAS, supported
from minillm.backends.cpu.quantise import quantiser
from minillm.files.gguf import read_gguf
from minillm.standin import nemotron
from tests.models import TINY, tiny_model

WEIGHTS = (0.02 * np.random.default_rng(0).standard_t(6, (64, 1024))).astype(np.float32)
# The relative RMS error that llama.cpp's ggml_quantize_chunk leaves in WEIGHTS.
LLAMA_CPP = {"Q4_K": 0.08046, "Q5_K": 0.04079, "Q6_K": 0.02067, "Q5_0": 0.05118, "Q5_1": 0.04224, "Q8_0": 0.00644}


def relative_error(rounded, exact):
    return np.linalg.norm(rounded.to_floats() - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("type_name", LLAMA_CPP)
def test_the_error_is_below_that_of_llama_cpp(type_name):
    assert relative_error(quantiser(type_name)(WEIGHTS), WEIGHTS) < LLAMA_CPP[type_name]


@pytest.mark.parametrize("type_name", LLAMA_CPP)
def test_awkward_rows(type_name):
    row, quantise = WEIGHTS[:1, :256], quantiser(type_name)
    lone, largest = np.eye(1, 256, 77, np.float32), row * (65504 / abs(row).max())
    for values in (lone, -lone, abs(row), -abs(row), 0 * row + 3, 0 * row - 3, largest, 0 * row - 65504):
        assert relative_error(quantise(values), values) < 1.5 * LLAMA_CPP[type_name]
    for values in (0 * row, 1e-38 * row, 1e-20 * row):
        assert not quantise(values).to_floats().any()


def test_rows_need_not_fill_a_span():
    quantise = quantiser("Q5_0")
    assert np.array_equal(quantise(WEIGHTS[:3, :96]).data, quantise(WEIGHTS).data[:3, : 3 * 22])


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K", "Q5_1"])
def test_every_instruction_set_writes_the_same_bytes(type_name):
    written = {quantiser(type_name, ISAS[name])(WEIGHTS).data.tobytes() for name in supported()}
    assert len(written) == 1


MIXED = {name: (name, {}) for name in TINY} | {
    "mixtral": ("llama", {"expert_count": 8, "expert_used_count": 2}),
    "deep": ("llama", {"layers": 80, "width": 256, "hidden": 32}),
    "sparse-layers": ("nemotron_h", nemotron("M-M-*-M-M*-M-M-M-M-", 256, 2)),
    "short-rows": ("llama", {"layers": 9, "width": 96, "hidden": 80}),
}


@pytest.mark.parametrize("name", MIXED)
def test_types_are_those_that_llama_quantize_gives(tmp_path, name):
    pytest.importorskip("llama_cpp")
    from tools.quantise_peer import llama_quantize

    architecture, settings = MIXED[name]
    file = read_gguf(tiny_model(tmp_path, architecture, "F16", **{"width": 256, "hidden": 256} | settings))
    shapes = {tensor.name: tensor.shape for tensor in file.tensors.values()}
    for quant in ("Q4_K_M", "Q5_K_M", "Q6_K") if name != "deep" else ("Q4_K_M",):
        llama_quantize(file.path, path := tmp_path / f"{quant}.gguf", quant)
        expected = {tensor.name: tensor.type.name for tensor in read_gguf(path).tensors.values()}
        assert {tensor: mixed_type(quant, read_spec(file), tensor, shapes) for tensor in shapes} == expected
