"""Prediction heads against logits recorded from llama.cpp."""

import json

import numpy as np
import pytest

from minillm.backends import open_backend
from minillm.errors import ModelError
from tests.arch.cases import program_of, worst_error
from tests.arch.head_cases import HEAD_CASES, RECORDED, SAMPLE, guessed_logits, with_head

LOGITS = json.loads(RECORDED.read_text())
TOLERANCE = 0.01


def error_of(backend, name, paths):
    return worst_error(guessed_logits(open_backend(backend, threads=1), *paths)[SAMPLE], np.array(LOGITS[name]))


@pytest.mark.parametrize("name", HEAD_CASES)
def test_logits_match_llama_cpp(tmp_path, name):
    paths = with_head(tmp_path, name)
    assert max(error_of(backend, name, paths) for backend in ("reference", "cpu")) < TOLERANCE


def test_the_recorded_sample_notices_a_window_that_is_one_short(tmp_path):
    assert error_of("reference", "gemma4", with_head(tmp_path, "gemma4", {"attention.sliding_window": 7})) > TOLERANCE


def test_an_assistant_never_looks_past_the_window_that_the_model_keeps(tmp_path):
    assert error_of("cpu", "gemma4", with_head(tmp_path, "gemma4", {"attention.sliding_window": 999})) < TOLERANCE


@pytest.mark.parametrize("name", ["gemma4", "qwen35-sibling"])
def test_a_head_is_no_model(tmp_path, name):
    with pytest.raises(ModelError, match="is a prediction head; run the model that it came with"):
        program_of(with_head(tmp_path, name)[1])
