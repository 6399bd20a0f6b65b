"""The q8_0 cache, and sliding windows that forget, on both backends."""

import json
import pickle
import subprocess
from itertools import product

import numpy as np
import pytest

import minillm
from minillm import program as ops
from minillm.backends import open_backend
from minillm.backends.base import REWIND
from minillm.backends.harness import Samples, beside_reference, given
from minillm.standin import head_size
from tests.models import tiny_model
from tests.sweeps import sweep
from tests.talk import LETTERS, MINILLM, engine_of, record_steps, user

BACKENDS = ["cpu", "vulkan"]
IDS = [(1 + 37 * i * i + 11 * i) % 509 for i in range(1600)]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.getfixturevalue("vulkan") if request.param == "vulkan" else open_backend("cpu", threads=2)


def held(backend, state):
    if backend.name == "cpu":
        return sum(page.size for page in state.pages.values())
    return sum(region.size for region in state.caches)


def bytes_after(backend, path, length, **options):
    with minillm.load(path, backend=backend.name, context=0, **options) as model:
        steps = record_steps(model)
        model.session().eval((2 * IDS)[:length])
        return held(backend, steps[0][0].state)


@pytest.mark.parametrize(
    ("backend", "size"),
    sweep(product(BACKENDS, [2, 20, 64, 80, 256]), lambda name, size: name == "cpu" or size == 80),
    indirect=["backend"],
)
def test_a_q8_0_cache_loses_nothing_that_int8_holds(backend, size):
    samples = Samples()
    cache = ops.KVCache(samples.exact_heads(2, size, q8_0_keys=True), samples.exact_heads(2, size), size, "q8_0")
    engine = backend.bind_trial(ops.Program(ops.Attention(samples.exact_heads(6, size), cache, size**-0.5)), 300)
    # The CPU rounds a page's 256 weights to 17 bits together. Tokens repeat here, so their errors can add up.
    np.testing.assert_allclose(*beside_reference(engine, [280, 1, 19]), atol=256 * 0.5 / 2**17)


def test_each_block_of_a_q8_0_cache_has_a_scale_of_its_own(backend):
    """With one position, attention returns its value as the cache holds it."""
    values = np.random.default_rng(0).uniform(-1, 1, (3, 32)) * [[1], [8], [0]]
    zero = given(np.zeros((1, 96)))
    program = ops.Program(ops.Attention(zero, ops.KVCache(zero, given(values.ravel()), 96, "q8_0"), 1))
    errors = np.abs(beside_reference(backend.bind_trial(program, 1), [1])[0].reshape(3, 32) - values).max(axis=1)
    assert (errors <= np.array([1, 8, 0]) / 127 * 0.6).all() and errors[1] > 8 / 127 * 0.3


def test_a_keys_outlier_costs_a_q8_0_cache_little(backend):
    """Unmixed, the block's other values would be rounded in steps of 0.8, and the result would err by about 0.06."""
    samples = Samples()
    queries, keys, values = (samples.floats(19, 64) for _ in range(3))
    keys[:, 5], queries[:, 5] = 100, 0
    results = []
    for cache_type in ("f16", "q8_0"):
        output = ops.Attention(given(queries), ops.KVCache(given(keys), given(values), 64, cache_type), 1 / 8)
        results.append(beside_reference(backend.bind_trial(ops.Program(output), 19), [19])[0])
    assert np.std(results[0] - results[1]) < 0.02


@pytest.mark.parametrize("backend", sweep(BACKENDS, ["cpu"]), indirect=True)
def test_q8_0_halves_the_cache(tmp_path, backend):
    path = tiny_model(tmp_path, "smollm3", layers=4, kv_heads=4, **head_size(128), **{"rope.dimension_count": 2})
    assert 0.5 < bytes_after(backend, path, 9, cache_type="q8_0") / bytes_after(backend, path, 9) < 0.55


def test_the_cache_type_is_checked_and_survives_pickling(tmp_path):
    path = tiny_model(tmp_path)
    with pytest.raises(minillm.InputError, match="f16 or q8_0, not 'q4_0'"):
        minillm.load(path, cache_type="q4_0")
    model = minillm.load(path, backend="cpu", cache_type="q8_0")
    assert {op.type for op in engine_of(pickle.loads(pickle.dumps(model))).program.windows} == {"q8_0"}


def test_inspect_counts_the_cache_type_and_the_windows(tmp_path):
    def cache_bytes(*options):
        command = [*MINILLM, "inspect", tiny_model(tmp_path, "gemma2"), "-c", "10000", "-o", "json", *options]
        return json.loads(subprocess.check_output(command))["memory"]["kv_cache"]

    assert cache_bytes() == (10_000 + 776) * 256  # a whole layer and a sliding one, of two heads of 32
    assert cache_bytes("--cache-type", "q8_0") == (10_000 + 776) * 136


def test_sliding_layers_stop_growing(tmp_path, backend):
    keys = {"attention.sliding_window_pattern": 0, "rope.dimension_count": 2}  # every layer slides
    path = tiny_model(tmp_path, "gemma3", layers=2, context=9000, **keys)
    assert bytes_after(backend, path, 2304) < 1.05 * bytes_after(backend, path, 1280)


@pytest.mark.parametrize(
    ("backend", "family"),
    sweep(product(BACKENDS, ["gemma2", "lfm2"]), lambda name, family: name == "cpu" or family == "gemma2"),
    indirect=["backend"],
)
def test_any_rewind_gives_the_same_logits_and_a_short_one_computes_nothing_again(tmp_path, backend, family):
    path = tiny_model(tmp_path, family, context=4096, **{"attention.sliding_window": 40})
    with minillm.load(path, backend=backend.name) as model:
        session = model.session()
        whole, steps = session.eval(IDS, all_logits=True), record_steps(model)
        for length in (len(IDS) - REWIND, 400, 390, 30):
            session.rewind(length)
            steps.clear()
            again = session.eval(IDS[length : length + 9], all_logits=True)
            np.testing.assert_allclose(
                again, whole[length : length + 9], atol=0 if backend.name == "cpu" else 0.02, rtol=0
            )
            assert (steps[0][0].start == length) == (family == "gemma2" and length != 400)


def test_a_long_answer_does_not_cost_a_conversation_its_cached_start(tmp_path):
    options = {"seed": 1, "logit_bias": LETTERS, "logprobs": 0}
    system = [{"role": "system", "content": "be kind " * 150}]
    with minillm.load(tiny_model(tmp_path, "gemma2", context=8192), backend="cpu") as model:
        chats = [system + user("tell me " * 300), system + user("tell me " * 300), system + user("why")]
        first, retry, other = (model.chat_batch([chat], max_tokens=900, **options)[0] for chat in chats)
        assert retry.cached_tokens == first.prompt_tokens - 1 and retry.logprobs == first.logprobs
        assert other.cached_tokens > other.prompt_tokens - 30 > 2 * REWIND
    with minillm.load(tmp_path / "gemma2-F32.gguf", backend="cpu") as model:
        assert model.chat_batch([chats[2]], max_tokens=900, **options)[0].logprobs == other.logprobs
