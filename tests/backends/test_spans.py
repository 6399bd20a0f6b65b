"""What a step takes beside token ids, and gives beside logits, on every backend."""

import numpy as np
import pytest

from minillm import program as ops
from minillm.backends import open_backend
from minillm.backends.harness import Samples
from minillm.backends.spans import Span

ROTATION = ops.Rotation(tuple(0.7 ** np.arange(16)), neox=True)
ROWS = np.random.default_rng(1).uniform(-1, 1, (30, 64)).astype(np.float32)


def attending():
    """Tokens and given rows go in. What attention reads is an output too."""
    x = ops.Add(Samples().exact_heads(2, 32), ops.Input("rows", 64))
    turned = ops.Rope(x, 32, ROTATION)
    mixed = ops.OutputRows(ops.Attention(turned, ops.KVCache(turned, x, 32), 0.2))
    return ops.Program({"doubled": ops.Affine(mixed, 2), "mixed": mixed, "turned": turned})


@pytest.fixture(params=["reference", "cpu", "vulkan"])
def engine(request):
    backend = request.getfixturevalue("vulkan") if request.param == "vulkan" else open_backend(request.param)
    return backend.bind(attending(), 64)


def ids(count):
    return [at % Samples.TOKENS for at in range(count)]


def test_named_inputs_and_outputs(engine):
    spans = [Span(engine.new_state(), 0, ids(5), 5, inputs) for inputs in ({"rows": ROWS[:5]}, {})]
    outputs = engine.run(spans)
    assert list(outputs) == ["doubled", "mixed", "turned"]
    np.testing.assert_array_equal(outputs["doubled"], 2 * outputs["mixed"])
    np.testing.assert_allclose(outputs["turned"][0] - outputs["turned"][5], ROWS[0], atol=1e-6)


def test_positions_need_not_be_places_in_the_cache(engine):
    state, positions = engine.new_state(), np.array([9, 2, 2, 5])
    in_order = engine.run([Span(engine.new_state(), 0, [3] * 10, 10)])["turned"]
    assert not np.allclose(in_order[9], in_order[0], atol=0.1)
    given = engine.run([Span(state, 0, [3] * 4, 4, {"position": positions})])["turned"]
    np.testing.assert_array_equal(given, in_order[positions])


def test_a_span_that_is_not_causal_sees_its_own_later_tokens(engine):
    def story(engine):
        both, causal = engine.new_state(), engine.new_state()
        engine.run([Span(state, 0, ids(4), 0) for state in (both, causal)])
        spans = [Span(state, 4, ids(30), 30, {"rows": ROWS}, state is causal) for state in (both, causal)]
        return np.split(engine.run(spans)["mixed"], 2)

    both, causal = story(engine)
    np.testing.assert_allclose([both, causal], story(open_backend("reference").bind(attending(), 64)), atol=2e-3)
    np.testing.assert_allclose(both[-1], causal[-1], atol=2e-3)
    assert np.abs(both[:-1] - causal[:-1]).max(axis=1).min() > 4e-3


def test_an_index_past_its_table_never_reaches_a_kernel():
    engine = open_backend("cpu").bind(ops.Program(ops.Embed(Samples().rows().table, "segment")), 8)
    with pytest.raises(AssertionError):
        engine.run([Span(engine.new_state(), 0, [0], 1, {"segment": np.array([Samples.TOKENS])})])
