import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minillm import InputError
from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.top_k import Cuts, likeliest
from minillm.errors import BackendError
from minillm.runtime.sampling import Sampler, _draw, logprob
from minillm.runtime.settings import Settings

OPEN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def textbook(logits, temperature, top_k, top_p, min_p):
    """The distribution that llama.cpp's chain of samplers leaves, by a full sort in float64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    shares = np.exp(logits[order].astype(np.float64) - logits.max())
    shares /= shares.sum()
    kept = order[(shares.cumsum() - shares < top_p) & (shares >= min_p * shares[0])]
    result = np.zeros(len(logits))
    result[kept] = np.exp((logits[kept] - logits.max()) / temperature)
    return result / result.sum()


@pytest.fixture(scope="module", params=["numpy", "kernel"])
def finder(request):
    return likeliest if request.param == "numpy" else CpuBackend(1).trial_finder()


@given(
    st.integers(0, 2**32),
    st.integers(1, 5000),
    st.integers(1, 66) | st.integers(1, 1500),
    st.sampled_from([0, 0.5, 0.999]),
)
def test_largest_equals_a_full_stable_sort(finder, seed, size, count, masked):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal(size).round(1).astype(np.float32)
    logits[rng.random(size) < masked] = -np.inf
    expected = [token for token in np.argsort(-logits, kind="stable")[:count] if logits[token] > -np.inf]
    assert finder(logits, count, None) == (expected, logits[expected].tolist())


@given(
    st.integers(0, 2**32),
    st.integers(1, 64),
    st.sampled_from([0, 0.1, 3, 300, 1e37]),
    st.builds(Cuts, st.floats(0, 1), st.floats(0, 1), st.floats(1e-6, 1000)),
)
def test_every_finder_gives_the_same_shares_to_the_bit(finder, seed, count, spread, cuts):
    logits = (np.random.default_rng(seed).standard_normal(200) * spread).astype(np.float32)
    assert finder(logits, count, cuts) == likeliest(logits, count, cuts)


@pytest.mark.parametrize("wrong", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, OPEN, {"top_k": 100}, {"logit_bias": {999: -np.inf}}])
def test_a_damaged_logit_is_never_sampled_past(finder, options, wrong):
    logits = np.float32([*range(999, 0, -1), wrong])
    with pytest.raises(BackendError, match="NaN or infinite"):
        Sampler(Settings(**options), len(logits), finder).sample(logits, [])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.3},
        {"top_p": 0.9},
        {"top_p": 0.999},
        {"min_p": 0.2},
        {"top_p": 0.99, "min_p": 0.1},
        {"temperature": 1.7, "top_k": 40, "top_p": 0.7, "min_p": 0.05},
    ],
)
def test_draws_follow_the_textbook_distribution(changes):
    logits = (2.5 * np.random.default_rng(1).standard_normal(3000)).astype(np.float32)
    sampler, draws = Sampler(Settings(**OPEN | changes), len(logits)), 1000
    # With evenly spaced uniforms, each token's count is within one of its share.
    sampler.random.random = iter((np.arange(draws) + 0.5) / draws).__next__
    counts = np.bincount([sampler.sample(logits, []) for _ in range(draws)], minlength=len(logits))
    expected = draws * textbook(logits, **OPEN | changes)
    assert np.abs(counts - expected).max() < 1.01
    assert not counts[expected == 0].any()


@pytest.mark.parametrize("size", [5, 5000])
@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_a_weight_of_zero_is_never_drawn(size, uniform):
    weights = np.zeros(size, np.float32)
    weights[[1, size - 2]] = 0.1
    assert _draw(weights, uniform) == (size - 2 if uniform else 1)


def test_penalties_look_back_as_far_as_asked():
    settings = Settings(
        repeat_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, repeat_last_n=3, logit_bias={3: 1}
    )
    logits = np.array([4, -4, 4, 4], np.float32)
    assert Sampler(settings, 4).adjust(logits, [2, 0, 1, 0]).tolist() == [1, -8.75, 4, 5]
    assert logits.tolist() == [4, -4, 4, 4]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_k": 0}])
def test_a_bias_must_leave_a_token(options):
    with pytest.raises(InputError, match="forbids every token"):
        Sampler(Settings(logit_bias={0: -np.inf, 1: -np.inf}, **options), 2).sample(np.zeros(2, np.float32), [])
    with pytest.raises(InputError, match="from 0 to 3"):
        Sampler(Settings(logit_bias={4: 1}), 4)


def test_logprobs_are_normalised_and_ranked():
    score = logprob(np.log(np.array([1, 5, 2], np.float32)), 0, 2)
    assert np.exp(score.logprob) == pytest.approx(1 / 8)
    assert list(score.top) == [1, 2]
    assert np.exp(list(score.top.values())) == pytest.approx([5 / 8, 2 / 8])
