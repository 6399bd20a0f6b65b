"""On the CPU, how a sequence is computed never changes a bit of its logits, in any family."""

import pytest
from numpy.testing import assert_array_equal

from minillm.backends import bind
from minillm.backends.base import Span
from tests.arch.cases import CONTEXT, TOKENS, program_of, run
from tests.models import TINY, tiny_model

LONG = (3 * TOKENS)[:150]


@pytest.fixture(scope="module", params=[(name, kind) for name in TINY for kind in ("F32", "Q4_0")], ids="-".join)
def program(request, tmp_path_factory):
    return program_of(tiny_model(tmp_path_factory.mktemp("model"), *request.param))


@pytest.fixture(scope="module")
def engine(program):
    engine = bind(program, CONTEXT, "cpu", threads=1)[1]
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def whole(engine):
    return run(engine, len(LONG), LONG)


@pytest.mark.parametrize("batch", [1, 2, 7, 65])
def test_batch_split(engine, whole, batch):
    assert_array_equal(run(engine, batch, LONG), whole)


@pytest.mark.parametrize("threads", [2, 3])
def test_thread_count(program, whole, threads):
    engine = bind(program, CONTEXT, "cpu", threads=threads)[1]
    state = engine.new_state()
    assert_array_equal(run(engine, 140, LONG[:140], state), whole[:140])
    assert_array_equal(run(engine, 1, LONG[140:], state, start=140), whole[140:])
    engine.close()


def test_rows_that_are_not_wanted(engine, whole):
    state = engine.new_state()
    assert engine.step([Span(state, 0, LONG[:20], 0)]).shape == (0, whole.shape[1])
    assert_array_equal(engine.step([Span(state, 20, LONG[20:50], 3)]), whole[47:50])


def test_sequences_that_share_a_step(engine, whole):
    other = LONG[::-1][:30]
    alone = run(engine, len(other), other)
    first, second, third = (engine.new_state() for _ in range(3))
    run(engine, 70, LONG[:70], first)
    run(engine, 9, other[:9], third)
    spans = [Span(first, 70, LONG[70:71], 1), Span(second, 0, LONG[:13], 2), Span(third, 9, other[9:], 21)]
    assert_array_equal(engine.step(spans), [whole[70], *whole[11:13], *alone[9:]])
    spans = [Span(second, 13, LONG[13:14], 1), Span(first, 71, LONG[71:72], 1)]
    assert_array_equal(engine.step(spans), [whole[13], whole[71]])


def test_going_back_to_a_snapshot(engine, whole):
    state = engine.new_state()
    run(engine, 40, LONG[:40], state)
    snapshot = state.snapshot()
    for _ in range(2):  # using a snapshot does not spoil it
        run(engine, 25, LONG[100:], state, start=40)
        state.restore(snapshot)
        assert_array_equal(run(engine, 30, LONG[40:70], state, start=40), whole[40:70])
        state.restore(snapshot)


def test_continuing_in_a_copy(engine, whole):
    source, copy = engine.new_state(), engine.new_state()
    run(engine, 67, LONG[:67], source)
    snapshot = source.snapshot()
    run(engine, 20, LONG[67:87], source, start=67)
    run(engine, 10, LONG[50:60], copy)
    copy.copy_cache(source, 67)
    copy.restore(snapshot)
    assert_array_equal(run(engine, 83, LONG[67:], copy, start=67), whole[67:])
    assert_array_equal(run(engine, 5, LONG[87:92], source, start=87), whole[87:92])


def test_starting_again_at_position_zero(engine, whole):
    state = engine.new_state()
    run(engine, 50, LONG[100:], state)
    assert_array_equal(run(engine, 20, LONG[:20], state), whole[:20])
