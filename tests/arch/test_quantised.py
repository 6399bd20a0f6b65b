"""Quantised files on the CPU against the float64 reference, past a page of the cache.

The one large error is that of rounding each matmul's input to int8: uniform, within half a step. The reference with
just that noise added predicts the size of the logits' error, and over 150,000 logits two draws of it differ little.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from minillm.backends import open_backend
from minillm.backends.harness import evaluate, run
from minillm.backends.reference import ReferenceEngine
from minillm.program import Matmul
from minillm.quant.formats import BLOCK_FORMATS, BLOCK_TYPES
from minillm.selftest.model import Disturbed
from tests.arch.cases import program_of
from tests.models import TINY, tiny_model
from tests.sweeps import sweep

LENGTH = 300
MARGIN = 1.2  # between two draws


def error_over_predicted(program, type_name, plant=None):
    backend = open_backend("cpu", threads=2)
    expected = evaluate(ReferenceEngine(program, LENGTH), LENGTH)
    disturbed = evaluate(Disturbed(program, backend.activation_block(type_name), np.random.default_rng(0)), LENGTH)
    if plant:
        plant(program)
    actual = run(backend.bind(program, LENGTH), [LENGTH - 3, 1, 1, 1])
    return np.linalg.norm(actual - expected) / np.linalg.norm(disturbed - expected)


@pytest.mark.parametrize(
    ("family", "type_name"),
    sweep(
        sorted({*product(TINY, ["Q4_0", "Q4_K"]), *product(["llama"], BLOCK_TYPES)}),
        lambda family, kind: family == "llama" or kind == "Q4_0",
    ),
)
def test_the_error_is_that_of_rounding_activations(tmp_path, family, type_name):
    # Rounding may rightly tip a near tie between experts, so all are used.
    keys = {"expert_used_count": count} if (count := TINY[family][1].get("expert_count")) else {}
    assert error_over_predicted(program_of(tiny_model(tmp_path, family, type_name, **keys)), type_name) < MARGIN


@pytest.mark.parametrize("type_name", ["Q4_0", "Q6_K"])
def test_one_matrix_with_a_wrong_scale_is_noticed(tmp_path, type_name):
    def plant(program):
        op = next(op for op in program.ops if isinstance(op, Matmul) and op.weights.name == "blk.0.attn_v.weight")
        blocks = op.weights.data.copy().reshape(-1, op.weights.type.block_bytes)
        blocks.view(np.float16)[:, BLOCK_FORMATS[type_name].d_at // 2] *= 1.1
        op.weights = replace(op.weights, data=blocks.reshape(op.weights.rows, -1), mapping=None)

    assert error_over_predicted(program_of(tiny_model(tmp_path, "llama", type_name)), type_name, plant) > MARGIN
