"""As in transformers, a sequence's own length chooses LongRoPE's factors, whatever the context is."""

import numpy as np
import pytest

import minillm
from minillm.files.gguf import read_gguf
from tests.arch.cases import TOKENS
from tests.models import tiny_model

SHORT = 64  # the tiny Phi's original context


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The model, and twins that have only its short or only its long factors."""
    path = tiny_model(tmp_path_factory.mktemp("both"), "phi3")
    names, tensors = [f"rope_factors_{kind}.weight" for kind in ("short", "long")], read_gguf(path).tensors
    only = [dict.fromkeys(names, tensors[name].weights().to_floats()[0]) for name in names]
    twins = [tiny_model(tmp_path_factory.mktemp("twin"), "phi3", tensors=each) for each in only]
    return [minillm.load(each, backend="cpu") for each in (path, *twins)]


def test_a_session_changes_factors_as_it_passes_the_original_context(models):
    both, short, long = (model.session() for model in models)
    first = both.eval(TOKENS[:SHORT], all_logits=True)
    np.testing.assert_array_equal(first, short.eval(TOKENS[:SHORT], all_logits=True))
    assert not np.allclose(first, long.eval(TOKENS[:SHORT], all_logits=True), atol=0.01)
    np.testing.assert_array_equal(both.eval(TOKENS[SHORT:]), long.eval(TOKENS[SHORT:]))
    both.rewind(9)
    np.testing.assert_array_equal(both.eval(TOKENS[9:12]), first[11])


@pytest.mark.parametrize("speculate", [False, True])
def test_an_answer_does_so_too_and_no_prefix_crosses_over(models, speculate):
    both, short, long = models
    options = {"temperature": 0, "logprobs": 0, "logit_bias": {300: 100}}
    prompt = [300] * (SHORT - 10)
    answer = both.generate_batch([prompt], max_tokens=20, speculate=speculate, **options)[0]
    before = short.generate_batch([prompt], max_tokens=11, **options)[0]
    after = long.generate_batch([[300] * (SHORT + 1)], max_tokens=9, **options)[0]
    assert answer.logprobs == before.logprobs + after.logprobs
    assert both.generate_batch([prompt], max_tokens=11, **options)[0].logprobs == before.logprobs
