"""Every family against logits recorded from llama.cpp, on every backend."""

import json

import numpy as np
import pytest

from minillm.backends import bind, open_backend
from tests.arch.cases import CASES, CONTEXT, RECORDED, SAMPLE, TOKENS, case_model, program_of, run, worst_error
from tests.models import TINY
from tests.sweeps import sweep

LOGITS = json.loads(RECORDED.read_text())
TOLERANCE = 0.01


@pytest.mark.parametrize(
    ("backend", "name"),
    # The deep cases differ in one constant, and are slow on a software GPU.
    sweep(
        [(b, name) for b in ("reference", "cpu", "vulkan") for name in CASES if b != "vulkan" or "27b" not in name],
        lambda backend, name: backend != "vulkan" or name in TINY,
    ),
)
def test_logits_match_llama_cpp(tmp_path, request, backend, name):
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend(backend, threads=1)
    engine, expected = opened.bind(program_of(case_model(tmp_path, name)), CONTEXT), np.array(LOGITS[name])
    assert worst_error(run(engine, len(TOKENS))[SAMPLE], expected) < TOLERANCE, "batched"
    single = run(engine, 1, TOKENS if backend == "cpu" else TOKENS[:20])[SAMPLE]
    assert worst_error(single, expected[: len(single)]) < TOLERANCE, "token by token"
    engine.close()


@pytest.mark.parametrize(
    ("name", "key", "wrong"),
    [
        ("llama-linear", "rope.scaling.factor", 1.0),
        ("llama-longrope", "rope.scaling.original_context_length", CONTEXT),
        ("qwen2-yarn", "rope.scaling.type", "linear"),
        ("gemma2", "attention.sliding_window", 9),
        ("gemma2", "attn_logit_softcapping", 0.0),
        ("gemma2", "final_logit_softcapping", 0.0),
        ("gemma3", "rope.freq_base_swa", 1e6),
        ("gemma3", "rope.scaling.factor", 1.0),
        ("phi3", "rope.scaling.attn_factor", 1.0),
        ("granite", "attention.scale", 0.0),
        ("mistral3", "attention.temperature_scale", 0.0),
        ("mistral3", "rope.scaling.yarn_log_multiplier", 0.0),
        ("qwen35", "rope.dimension_count", 32),
        ("gemma4", "rope.freq_base", 1e3),
        ("deepseek2", "expert_weights_scale", 1.0),
        ("deepseek2-groups", "expert_group_used_count", 4),
        ("deepseek2-lite", "expert_weights_norm", True),
        ("deepseek2-lite", "rope.scaling.yarn_log_multiplier", 0.0),
        ("lfm2-window", "attention.sliding_window", 7),
        ("granitehybrid", "rope.scaling.finetuned", True),
        ("nemotron_h_moe", "expert_weights_scale", 1.0),
        ("nemotron_h_moe", "expert_weights_norm", False),
    ],
)
def test_the_recorded_sample_notices_one_wrong_setting(tmp_path, name, key, wrong):
    engine = bind(program_of(case_model(tmp_path, name, after={key: wrong})), CONTEXT, "reference")[1]
    assert worst_error(run(engine, len(TOKENS))[SAMPLE], np.array(LOGITS[name])) > TOLERANCE


@pytest.mark.parametrize("name", ["gemma2-27b", "gemma3-27b"])
def test_the_recorded_sample_notices_the_scale_of_smaller_gemmas(tmp_path, monkeypatch, name):
    monkeypatch.setattr("minillm.arch.families.gemma2.scale_27b", lambda settings, attention, layers: attention)
    engine = bind(program_of(case_model(tmp_path, name)), CONTEXT, "reference")[1]
    assert worst_error(run(engine, len(TOKENS))[SAMPLE], np.array(LOGITS[name])) > TOLERANCE
