"""`Model.embed` and `Model.rerank`. tests/arch/test_pooling.py sets their numbers beside llama.cpp's."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minillm
from tests.arch.cases import case_model
from tests.models import tiny_model
from tests.talk import runtime_of, user

TEXTS = ["a cat", "", "the quick brown fox " * 3, "é猫🙂", "a cat"]


def load(folder, name, **options):
    return minillm.load(case_model(folder, name, type_name="Q8_0"), backend="cpu", context=128, **options)


@pytest.fixture
def model(tmp_path):
    with load(tmp_path, "bert") as model:
        yield model


def steps_of(model, before=lambda: None):
    steps, engine = [], runtime_of(model).own_runner.engine
    step = engine.step
    engine.step = lambda spans: (before(), steps.append([len(span.tokens) for span in spans]), step(spans))[-1]
    return steps, engine


def test_each_text_has_a_unit_vector_that_depends_on_it_alone(model):
    vectors = model.embed(iter(TEXTS))
    assert (vectors.shape, vectors.dtype) == ((5, 64), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(vectors, [model.embed([text])[0] for text in TEXTS])
    assert len({vector.tobytes() for vector in vectors}) == 4
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).embed(TEXTS), vectors)
    assert model.embed([]).shape == (0, 64)
    np.testing.assert_array_equal(model.embed(TEXTS[0]), vectors[0], strict=True)


def test_dimensions_are_cut_before_normalising(model):
    start = model.embed(TEXTS, normalize=False)[:, :10]
    np.testing.assert_array_equal(model.embed(TEXTS, normalize=False, dimensions=10), start)
    np.testing.assert_allclose(model.embed(TEXTS, dimensions=10) * np.linalg.norm(start, axis=1)[:, None], start, 1e-5)


def test_unequal_texts_fill_steps_with_no_padding(model):
    steps, engine = steps_of(model)
    lengths = np.random.default_rng(0).integers(10, 128, 100).tolist()
    model.embed([[300] * length for length in lengths])
    assert sorted(length for step in steps for length in step) == sorted(lengths)
    assert len(steps) <= sum(lengths) / engine.full_step + 2


def test_threads_share_steps(model):
    texts, all_waiting = [f"text {number}" for number in range(6)], threading.Barrier(6)
    alone, embedder = model.embed(texts), runtime_of(model).embedder("embedding")
    steps, _ = steps_of(model, lambda: threading.Event().wait(0.3))

    def call(text):
        framed = [embedder.frame(text, "", False)]
        all_waiting.wait()
        return embedder.embed(framed)[0]

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(call, texts)), alone)
    assert len(steps) <= 3


def test_a_long_text_is_named_with_both_counts_or_cut_on_request(model):
    with pytest.raises(minillm.ContextError, match=r"texts\[1\] has 200 tokens, and the model takes 128"):
        model.embed(["a", [300] * 200])
    with pytest.raises(minillm.ContextError, match=r"texts\[0\] has \d+ tokens, and the model takes 128"):
        model.embed(["word " * 200])
    cut = model.embed(["word " * 200, "word " * 300 + "end"], truncate=True)
    np.testing.assert_array_equal(cut[0], cut[1])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (b"a cat", {}, "a list of texts, not bytes"),
        ("a cat", {"prompt": "query"}, "no prompt named 'query'; put any prefix"),
        (["a", None], {}, r"texts\[1\]"),
        (["a", 7], {}, r"texts\[1\]"),
        (["a", b"bytes"], {}, r"texts\[1\]"),
        (["\ud800"], {}, r"texts\[0\]"),
        ([[10**6]], {}, r"texts\[0\]"),
        (["a"], {"dimensions": 65}, "from 1 to the model's 64"),
        (["a"], {"dimensions": 0}, "from 1 to the model's 64"),
    ],
)
def test_bad_input_is_named(model, texts, options, message):
    with pytest.raises(minillm.InputError, match=message):
        model.embed(texts, **options)


@pytest.mark.parametrize("name", ["bert-ranking", "qwen3-ranking"])
def test_scores_keep_the_documents_order(tmp_path, name):
    with load(tmp_path, name) as model:
        scores = model.rerank("pets", TEXTS)
        assert (scores.shape, scores.dtype, len(set(scores.tolist()))) == ((5,), np.float32, 4)
        np.testing.assert_array_equal(model.rerank("pets", TEXTS[::-1]), scores[::-1])
        assert model.rerank("cars", TEXTS)[0] != scores[0]
        assert model.rerank("pets", []).shape == (0,)
        with pytest.raises(minillm.ContextError, match=r"documents\[0\] has \d+ tokens with the query"):
            model.rerank("pets", ["word " * 200])
        for query, documents in [(None, ["a"]), ("a", [None]), ("a", [[300]])]:
            with pytest.raises(minillm.InputError):
                model.rerank(query, documents)
        with pytest.raises(minillm.InputError, match="is for ranking documents"):
            model.embed(TEXTS)


def test_a_model_says_what_it_is_for(model, tmp_path):
    for misuse in (lambda: model.chat(user("Hi")), lambda: model.generate("a"), model.session):
        with pytest.raises(minillm.InputError, match=r"is for embedding texts .* cannot generate text"):
            misuse()
    with pytest.raises(minillm.InputError, match=r"is for embedding texts .* no ranking head"):
        model.rerank("a", ["b"])
    with pytest.raises(minillm.InputError, match=r"is for generating text .* cannot embed"):
        minillm.load(tiny_model(tmp_path), backend="cpu").embed(["a"])


def test_a_decoder_that_pools_still_generates(tmp_path):
    with load(tmp_path, "qwen3-last") as model:
        before = model.embed(TEXTS)
        assert len(model.generate_batch(["a"], max_tokens=1)[0].tokens) == 1
        np.testing.assert_array_equal(model.embed(TEXTS), before)
    with pytest.raises(minillm.MinillmError, match="closed"):
        model.embed(TEXTS)
