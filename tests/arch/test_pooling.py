"""Models that give a vector or a score for each text: against rows recorded from llama.cpp, and their bits."""

import json
from itertools import product

import numpy as np
import pytest

from minillm.backends import bind, open_backend
from minillm.backends.cpu.state import PAGE
from minillm.backends.spans import Span
from minillm.errors import ContextError
from tests.arch.cases import CONTEXT, POOLED, RECORDED, TEXTS, case_model, pool, program_of, worst_error
from tests.sweeps import sweep

ROWS = json.loads(RECORDED.read_text())
TOLERANCE = 0.01
LONG = [(1 + 37 * i * i + 11 * i) % 509 for i in range(2 * PAGE + 90)]  # more than a usual step


def error(engine, name):
    rows = pool(engine)
    if name == "qwen3-ranking":  # llama.cpp gives the softmax of the two logits
        rows = np.exp(rows) / np.exp(rows).sum(axis=1, keepdims=True)
    return worst_error(rows[:, ::4], np.array(ROWS[name]))


@pytest.mark.parametrize("name", POOLED)
@pytest.mark.parametrize("backend", ["reference", "cpu", "vulkan"])
def test_rows_match_llama_cpp(tmp_path, request, backend, name):
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend(backend, threads=1)
    engine = opened.bind(program_of(case_model(tmp_path, name)), CONTEXT)
    assert error(engine, name) < TOLERANCE
    engine.close()


@pytest.mark.parametrize(
    ("name", "key", "wrong"),
    [
        ("bert", "pooling_type", 2),
        ("nomic-bert", "rope.freq_base", 1e4),
        ("gemma-embedding", "attention.sliding_window", 10),
        ("modern-bert", "attention.sliding_window", 10),
        ("modern-bert", "rope.freq_base_swa", 1e5),
        ("modern-bert-silu", "attention.sliding_window_pattern", 3),
        ("modern-bert-ranking", "classifier.pooling_type", 2),
        ("modern-bert-ranking-first", "classifier.activation", "gelu"),
        ("llama-both-ways", "attention.causal", True),
    ],
)
def test_the_recorded_rows_notice_one_wrong_setting(tmp_path, name, key, wrong):
    assert (
        error(bind(program_of(case_model(tmp_path, name, after={key: wrong})), CONTEXT, "reference")[1], name)
        > TOLERANCE
    )


def pair(engine, count):
    """Its first three tokens are not pooled."""
    return Span(engine.new_state(), 0, LONG[:count], count - 3, {"segment": np.arange(count) >= 7})


@pytest.mark.parametrize(
    ("backend", "name"),
    sweep(
        product(["cpu", "vulkan"], ["bert", "bert-ranking", "gemma-embedding", "qwen3-last"]),
        lambda backend, name: backend == "cpu" or name == "bert",
    ),
)
def test_long_texts_and_pairs_match_the_reference(tmp_path, request, backend, name):
    opened = request.getfixturevalue("vulkan") if backend == "vulkan" else open_backend(backend, threads=2)
    program = program_of(case_model(tmp_path, name))
    actual, expected = (
        np.vstack([engine.step([pair(engine, count)]) for count in (20, len(LONG), 300)])
        for engine in (each.bind(program, len(LONG)) for each in (opened, open_backend("reference")))
    )
    assert worst_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("name", ["bert", "bert-first", "nomic-bert", "gemma-embedding-dense", "qwen3-last"])
def test_a_text_has_the_same_bits_alone_and_among_others(tmp_path, name):
    program, texts = program_of(case_model(tmp_path, name, type_name="Q8_0")), [*TEXTS, LONG[: PAGE + 30], LONG[:17]]
    single = bind(program, len(LONG), "cpu", threads=1)[1]
    alone = np.vstack([pool(single, [text]) for text in texts])
    for threads in (2, 5):
        engine = bind(program, len(LONG), "cpu", threads=threads)[1]
        states = [engine.new_state() for _ in texts]
        engine.step([Span(states[0], 0, LONG, 1)])  # what a state held before must not show
        for order in (slice(None), slice(None, None, -1)):
            spans = [Span(state, 0, text, len(text)) for state, text in zip(states, texts[order], strict=True)]
            np.testing.assert_array_equal(engine.step(spans), alone[order])


def test_no_position_lies_past_the_table(tmp_path):
    with pytest.raises(ContextError, match="1024 positions"):
        bind(program_of(case_model(tmp_path, "bert")), 1025, "cpu")
