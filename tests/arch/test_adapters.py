"""Adapters against llama.cpp's logits, and against models into which they are merged."""

import json
from itertools import product

import numpy as np
import pytest

from minillm import ModelError
from minillm.backends import bind, open_backend
from minillm.files.gguf import read_gguf
from minillm.program import Matmul
from minillm.quant.formats import FAST_TYPES
from tests.arch.cases import CASES, CONTEXT, SAMPLE, TOKENS, case_model, program_of, run, worst_error
from tests.arch.lora_cases import (
    EMBEDDING,
    RECORDED,
    RECORDED_CASES,
    adapted_program,
    factors,
    projections,
    recorded_case,
    write_adapter,
)
from tests.models import TINY, tiny_model
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("error:.*adapter")
LOGITS = json.loads(RECORDED.read_text())
QUERY = "blk.0.attn_q.weight"
A, B = f"{QUERY}.lora_a", f"{QUERY}.lora_b"
PAIR = factors({QUERY: (64, 64)}, 4)


def logits(program, backend="reference", batch=24, threads=1):
    return run(bind(program, CONTEXT, backend, threads=threads)[1], batch, TOKENS[:24])


def merged(model, arrays):
    """The model's adapted tensors, with B A added."""
    tensors = {}
    for name, tensor in read_gguf(model).tensors.items():
        if f"{name}.lora_a" in arrays:
            a, b = arrays[f"{name}.lora_a"], arrays[f"{name}.lora_b"]
            change = a @ b.T if name.endswith(EMBEDDING) else b @ a
            tensors[name] = tensor.weights().to_floats().reshape(change.shape) + change
    return tensors


@pytest.mark.parametrize(
    ("backend", "name"),
    sweep(
        product(["reference", "cpu", "vulkan"], RECORDED_CASES),
        lambda backend, name: backend != "vulkan" or name == "llama",
    ),
)
def test_logits_match_llama_cpp(tmp_path, request, backend, name):
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend(backend, threads=1)
    engine, expected = opened.bind(adapted_program(*recorded_case(tmp_path, name)), CONTEXT), np.array(LOGITS[name])
    assert worst_error(run(engine, len(TOKENS))[SAMPLE], expected) < 0.01, "batched"
    assert worst_error(run(engine, 1, TOKENS[:10])[SAMPLE], expected[:2]) < 0.01, "token by token"
    engine.close()


@pytest.mark.parametrize("name", [*TINY, *(name for name in CASES if "stacked" in name)])
def test_every_projection_acts_as_if_merged(tmp_path, name):
    model = case_model(tmp_path, name)
    file = read_gguf(model)
    tables = {name: tensor.shape for name, tensor in file.tensors.items() if name.endswith(f"_{EMBEDDING}")}
    arrays, architecture = factors(projections(model) | tables, 3), file.metadata["general.architecture"]
    adapted = logits(adapted_program(model, [(write_adapter(tmp_path / "lora.gguf", arrays, architecture), 1)]))
    assert worst_error(logits(program_of(model)), adapted) > 0.05
    (tmp_path / "merged").mkdir()
    expected = logits(program_of(case_model(tmp_path / "merged", name, tensors=merged(model, arrays))))
    assert worst_error(adapted, expected) < 0.01


@pytest.mark.parametrize("type_name", sweep(FAST_TYPES, ["F16", "Q4_0", "Q4_K", "Q8_0"]))
def test_any_quant_takes_an_adapter(tmp_path, type_name):
    model = tiny_model(tmp_path, "llama", type_name, layers=1)
    arrays = factors(projections(model), 16)
    adapted = logits(adapted_program(model, [(write_adapter(tmp_path / "lora.gguf", arrays), 1)]), "cpu")
    assert worst_error(logits(program_of(model)), adapted) > 0.15
    (tmp_path / "merged").mkdir()
    expected = tiny_model(tmp_path / "merged", "llama", type_name, layers=1, tensors=merged(model, arrays))
    assert worst_error(adapted, logits(program_of(expected))) < 0.05  # activations are rounded to 8 bits


@pytest.mark.parametrize("name", [EMBEDDING, "output.weight"])
def test_a_tied_embedding_and_head_are_adapted_apart(tmp_path, name):
    tied, arrays = tiny_model(tmp_path, optional=[]), factors({name: (64, 512)}, 4)
    adapted = logits(adapted_program(tied, [(write_adapter(tmp_path / "lora.gguf", arrays), 1)]))
    head = {"output.weight": read_gguf(tied).tensors[EMBEDDING].weights().to_floats()}
    for folder in ("untied", "merged"):
        (tmp_path / folder).mkdir()
        model = tiny_model(tmp_path / folder, tensors=head)
        head = head | merged(model, arrays)
    assert worst_error(adapted, logits(program_of(model))) < 0.01


@pytest.mark.parametrize(
    ("architecture", "fused", "parts"),
    [
        ("qwen3", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen3moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_an_adapter_may_name_the_parts_of_a_fused_tensor(tmp_path, architecture, fused, parts):
    apart = tiny_model(tmp_path, architecture, layers=1)
    lora = [(write_adapter(tmp_path / "lora.gguf", factors(projections(apart), 4), architecture), 1)]
    tensors = [read_gguf(apart).tensors[f"blk.0.{name}.weight"] for name in parts]
    stack = np.concatenate([each.weights().to_floats().reshape(each.shape[::-1]) for each in tensors], axis=-2)
    (tmp_path / "fused").mkdir()
    options = {"optional": [f"{fused}.weight"], "tensors": {f"blk.0.{fused}.weight": stack}}
    together = tiny_model(tmp_path / "fused", architecture, layers=1, **options)
    assert worst_error(logits(adapted_program(together, lora)), logits(adapted_program(apart, lora))) < 1e-4


def test_the_parts_of_a_fused_tensor_share_one_product_with_a(tmp_path):
    program = adapted_program(*recorded_case(tmp_path, "phi3"))
    names = [op.weights.name for op in program.ops if isinstance(op, Matmul)]
    assert [names.count(f"blk.0.attn_qkv.weight.lora_{part}") for part in "ab"] == [1, 3]


def test_the_bits_do_not_depend_on_batches_or_threads_and_scale_0_is_the_plain_model(tmp_path):
    model, lora = recorded_case(tmp_path, "llama")
    program = adapted_program(model, lora)
    assert np.array_equal(logits(program, "cpu"), logits(program, "cpu", batch=5, threads=3))
    assert np.array_equal(logits(adapted_program(model, [(lora[0][0], 0)]), "cpu"), logits(program_of(model), "cpu"))


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_factors_outside_the_range_of_f16_lose_nothing(tmp_path, size):
    model, uneven = tiny_model(tmp_path), {A: PAIR[A] * size, B: PAIR[B] / size}
    adapters = write_adapter(tmp_path / "a.gguf", PAIR), write_adapter(tmp_path / "b.gguf", uneven)
    assert worst_error(*(logits(adapted_program(model, [(path, 1)])) for path in adapters)) < 0.001


@pytest.mark.parametrize(
    ("arrays", "keys", "message"),
    [
        (factors({QUERY: (96, 64)}, 4), {}, r"another model.*blk.0.attn_q.weight.*\[96, 64\].*model's.*\[64, 64\]"),
        (factors({QUERY: (64, 32)}, 4), {}, r"another model.*\[64, 32\].*model's.*\[64, 64\]"),
        (factors({QUERY: (64, 64, 2)}, 4), {}, r"another model.*\[64, 64, 2\].*model's.*\[64, 64\]"),
        (factors({EMBEDDING: (64, 500)}, 4), {}, r"another model.*token_embd.*\[64, 500\].*model's.*\[64, 512\]"),
        (PAIR | {A: PAIR[A][:3]}, {}, r"A is \[64, 3\] and B \[4, 64\]"),
        (PAIR | {B: np.ones(4)}, {}, r"B \[4\]"),
        (factors({"blk.2.attn_q.weight": (64, 64)}, 4), {}, "another model: this one has no tensor 'blk.2.attn_q"),
        (PAIR, {"architecture": "qwen2"}, "for a qwen2 model, and this is a llama one"),
        (factors({QUERY: (64, 64)}, 4097), {}, "rank 4,097"),
        (PAIR | {A: PAIR[A] * np.nan}, {}, "NaN"),
        (PAIR | {B: PAIR[B] * np.inf}, {}, "NaN"),
        (PAIR, {"adapter.lora.alpha": 1e30}, "far too large"),
        (PAIR, {"adapter.lora.alpha": float("nan")}, "adapter.lora.alpha"),
        (PAIR, {"adapter.lora.alpha": "16"}, "adapter.lora.alpha"),
        (PAIR, {"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
        (PAIR, {"adapter.type": "control_vector"}, "'control_vector'"),
        (PAIR, {"general.type": None}, "general.type is 'model'"),
        ({A: PAIR[A]}, {}, "without the other half"),
        (PAIR | {f"{QUERY}.lora_magnitude": np.ones(64)}, {}, "lora_magnitude.*no part of a plain LoRA"),
        ({"output.weight": np.ones((514, 64))}, {}, r"vocabulary of its own.*\[64, 514\].*\[64, 512\]"),
        ({"output_norm.weight": np.ones(32)}, {}, r"another model.*output_norm.*\[32\].*\[64\]"),
        ({"blk.2.attn_norm.weight": np.ones(64)}, {}, "this one has no tensor 'blk.2.attn_norm"),
        ({}, {}, "no LoRA tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(tmp_path, arrays, keys, message):
    with pytest.raises(ModelError, match=message) as error:
        adapted_program(tiny_model(tmp_path), [(write_adapter(tmp_path / "wrong.gguf", arrays, **keys), 1)])
    assert "wrong.gguf" in str(error.value)


def test_an_adapter_that_would_act_in_part_is_refused(tmp_path):
    arrays = PAIR | factors({"blk.0.attn_norm.weight": (64, 1)}, 2)
    with pytest.raises(ModelError, match=r"changes 'blk.0.attn_norm.weight'.*merge it"):
        adapted_program(tiny_model(tmp_path), [(write_adapter(tmp_path / "lora.gguf", arrays), 1)])
    with pytest.raises(ModelError, match=r"changes 'blk.0.attn_q.weight'.*merge it"):
        lora = [(write_adapter(tmp_path / "lora.gguf", {QUERY: np.ones((64, 64))}), 1)]
        adapted_program(case_model(tmp_path, "llama-tensor-scales"), lora)


@pytest.mark.parametrize("scales", [[1], [0], [0.5], [1, -0.25]])
@pytest.mark.parametrize("names", [["output.weight"], [EMBEDDING, "blk.0.attn_norm.weight"]])
def test_a_whole_tensor_moves_the_models_by_the_scale_and_leaves_its_tied_one(tmp_path, names, scales):
    model = tiny_model(tmp_path, optional=[])
    own = {name: tensor.weights().to_floats().squeeze() for name, tensor in read_gguf(model).tensors.items()}
    assert "output.weight" not in own
    own["output.weight"], rng = own[EMBEDDING], np.random.default_rng(0)
    expected, lora = {"output.weight": own[EMBEDDING]} | {name: own[name] for name in names}, []
    for at, scale in enumerate(scales):
        changes = {name: rng.normal(0, 0.1, own[name].shape) for name in names}
        lora.append(
            (write_adapter(tmp_path / f"{at}.gguf", {name: own[name] + changes[name] for name in names}), scale)
        )
        expected |= {name: expected[name] + scale * changes[name] for name in names}
    (tmp_path / "merged").mkdir()
    wanted = logits(program_of(tiny_model(tmp_path / "merged", optional=[], tensors=expected)))
    assert worst_error(logits(adapted_program(model, lora), "cpu"), wanted) < 0.01
    assert (worst_error(logits(program_of(model)), wanted) > 0.05) == any(scales)
