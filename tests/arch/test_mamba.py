"""What is particular to the families with Mamba-2 layers, and to Qwen3-Next's layout."""

import json

import numpy as np
import pytest

from minillm.backends import bind, open_backend
from minillm.errors import ModelError
from minillm.program import StateSpace
from minillm.standin import head_size, mamba
from tests.arch.cases import CONTEXT, RECORDED, SAMPLE, TOKENS, case_model, program_of, run, worst_error
from tests.arch.lora_cases import adapted_program, factors, write_adapter
from tests.models import tiny_model
from tests.sweeps import sweep

# Heads, their size, groups and the size of a key. Kernels take a head in strips of a power of two.
SHAPES = [(1, 1, 1, 1), (9, 7, 3, 5), (2, 80, 2, 33), (17, 12, 1, 256)]


@pytest.mark.parametrize(
    ("backend", "shape"),
    sweep([(name, shape) for name in ("cpu", "vulkan") for shape in SHAPES], lambda name, _: name == "cpu"),
)
def test_odd_shapes_match_the_reference(tmp_path, request, backend, shape):
    program, tokens = (
        program_of(tiny_model(tmp_path, "nemotron_h", width=31, heads=2, **mamba(*shape), **head_size(6))),
        TOKENS[:21],
    )
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend("cpu", threads=2)
    engine = opened.bind_trial(program, len(tokens))
    assert worst_error(run(engine, 10, tokens), run(bind(program, 21, "reference")[1], 21, tokens)) < 0.01
    engine.close()


@pytest.mark.parametrize("name", ["granitehybrid", "nemotron_h", "nemotron_h_moe"])
def test_the_recorded_sample_notices_queries_and_keys_swapped(tmp_path, name):
    program = program_of(case_model(tmp_path, name))
    for op in (op for op in program.ops if isinstance(op, StateSpace)):
        op.queries, op.keys = op.keys, op.queries
    logits = run(bind(program, CONTEXT, "reference")[1], len(TOKENS))
    assert worst_error(logits[SAMPLE], np.array(json.loads(RECORDED.read_text())[name])) > 0.05


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("nemotron_h", {"ssm.time_step_rank": 9}, "96 columns among 9 heads"),
        ("nemotron_h", {"ssm.group_count": 4}, "6 heads in 4 groups"),
        ("granitehybrid", {"ssm.state_size": 257}, "state_size is 257"),
        ("nemotron_h_moe", {"expert_count": None}, "expert_count"),
        ("qwen3next", {"ssm.group_count": 3}, "4 value heads cannot share 3 key heads"),
    ],
)
def test_sizes_that_do_not_fit_are_named(tmp_path, family, changes, message):
    with pytest.raises(ModelError, match=message):
        program_of(tiny_model(tmp_path, family, after=changes))


def test_an_adapter_for_split_projections_fits_a_file_that_stacks_them(tmp_path):
    """Early files of Qwen3-Next keep the checkpoint's one tensor, and converted adapters never do."""
    model, rows = case_model(tmp_path, "qwen3next-stacked"), np.arange(192).reshape(2, 96)
    whole = factors({"blk.0.ssm_in.weight": (64, 192)}, 3)
    a, b = whole.values()
    parts = {"attn_qkv": np.hstack([rows[:, :16].ravel(), rows[:, 16:32].ravel(), rows[:, 32:64].ravel()])}
    split = {}
    for name, own in (parts | {"attn_gate": rows[:, 64:].ravel()}).items():
        split |= {f"blk.0.{name}.weight.lora_a": a, f"blk.0.{name}.weight.lora_b": b[own]}

    def logits(arrays):
        lora = [(write_adapter(tmp_path / f"{len(arrays)}.gguf", arrays, "qwen3next"), 1)] if arrays else []
        return run(bind(adapted_program(model, lora), CONTEXT, "reference")[1], 9, TOKENS[:9])

    assert worst_error(logits(split), logits(whole)) < 0.001 < 0.02 < worst_error(logits({}), logits(whole))
