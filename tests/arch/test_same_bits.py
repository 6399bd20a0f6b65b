"""On the CPU, how a sequence is computed never changes a bit of its logits, in any family."""

from itertools import cycle

import pytest
from numpy.testing import assert_array_equal

from minillm.backends import bind
from minillm.backends.cpu.state import PAGE, CpuState
from minillm.backends.spans import Span
from tests.arch.cases import program_of, run
from tests.models import TINY, tiny_model
from tests.sweeps import sweep

LONG = [(1 + 37 * i * i + 11 * i) % 509 for i in range(3 * PAGE + 40)]
KINDS = ["Q4_0", "F32"]
CASES = {f"{name}-{kind}": (name, kind, {}) for name in TINY for kind in KINDS}
# The tiny models' own windows lie within a page or two.
CASES["gemma2-wide-window"] = "gemma2", "Q4_0", {"attention.sliding_window": PAGE + 50}
USUAL = [*(f"{name}-{kind}" for name, kind in zip(TINY, cycle(KINDS))), "gemma2-wide-window"]


def new_engine(program, threads=1):
    return bind(program, len(LONG), "cpu", threads=threads)[1]


@pytest.fixture(scope="module", params=sweep(CASES, USUAL))
def program(request, tmp_path_factory):
    name, kind, keys = CASES[request.param]
    return program_of(tiny_model(tmp_path_factory.mktemp("model"), name, kind, context=len(LONG), **keys))


@pytest.fixture(scope="module")
def engine(program):
    return new_engine(program)


@pytest.fixture(scope="module")
def whole(engine):
    return run(engine, engine.batch, LONG)


@pytest.mark.parametrize("batch", sweep([1, 2, 7, 65, PAGE, PAGE + 1], [1, 7, PAGE + 1]))
def test_batch_split(engine, whole, batch):
    assert_array_equal(run(engine, batch, LONG), whole)


@pytest.mark.parametrize("threads", sweep([2, 3, 4, 5], [3]))
def test_thread_count(program, whole, threads):
    engine, single = new_engine(program, threads), 3 * PAGE - 5
    state = engine.new_state()
    assert_array_equal(run(engine, 300, LONG[:single], state), whole[:single])
    assert_array_equal(run(engine, 1, LONG[single:], state, start=single), whole[single:])


def test_lone_tokens_of_two_sequences_in_turn(engine, whole):
    """A lone token's step reuses the last one's description, which must not be another sequence's or page's."""
    states, starts = (engine.new_state(), engine.new_state()), [PAGE - 4, PAGE - 6]
    run(engine, PAGE, LONG[: PAGE + 9], states[0])  # so that its next page is already there
    for state, start in zip(states, starts, strict=True):
        run(engine, PAGE, LONG[:start], state)
    for turn in [0, 0, 1, 1, 0, 1] * 3:
        at, starts[turn] = starts[turn], starts[turn] + 1
        assert_array_equal(engine.step([Span(states[turn], at, [LONG[at]], 1)])[0], whole[at])
        for key in states[turn].pages if turn and at % 2 else ():
            states[turn].lend(key)  # so that the next step writes to a copy


def test_rows_with_no_output(engine, whole):
    state, edge = engine.new_state(), PAGE - 20
    assert engine.step([Span(state, 0, LONG[:edge], 0)]).shape == (0, whole.shape[1])
    assert_array_equal(engine.step([Span(state, edge, LONG[edge : PAGE + 2], 3)]), whole[PAGE - 1 : PAGE + 2])


@pytest.mark.parametrize("threads", sweep([1, 5], [5]))
def test_unequal_sequences_that_share_a_step(program, whole, threads):
    engine, other = new_engine(program, threads), LONG[::-1][: PAGE + 12]
    alone, deep, edge = run(engine, len(other), other), 3 * PAGE - 1, PAGE - 9
    first, second, third = (engine.new_state() for _ in range(3))
    run(engine, 500, LONG[:deep], first)
    run(engine, 500, other[:edge], third)
    spans = [
        Span(first, deep, [LONG[deep]], 1),
        Span(second, 0, LONG[:13], 2, length=PAGE),
        Span(third, edge, other[edge:], 21),
    ]
    assert_array_equal(engine.step(spans), [whole[deep], *whole[11:13], *alone[edge:]])
    spans = [Span(second, 13, [LONG[13]], 1, length=PAGE), Span(first, deep + 1, [LONG[deep + 1]], 1)]
    assert_array_equal(engine.step(spans), [whole[13], whole[deep + 1]])


@pytest.mark.parametrize("mark", sweep([40, PAGE, 2 * PAGE - 3], [PAGE, 2 * PAGE - 3]))
def test_going_back_to_a_snapshot(engine, whole, mark):
    state = engine.new_state()
    state.pinned = [mark]
    run(engine, 500, LONG[:mark], state)
    snapshot = state.snapshot()
    for _ in range(2):  # using a snapshot does not spoil it
        run(engine, 99, LONG[mark:][::-1], state, start=mark)
        state.restore(snapshot)
        assert_array_equal(run(engine, 130, LONG[mark:], state, start=mark), whole[mark:])
        state.restore(snapshot)


def continue_in_a_copy(engine, whole, shared=2 * PAGE + 67):
    source, copy = engine.new_state(), engine.new_state()
    run(engine, 500, LONG[:shared], source)
    snapshot = source.snapshot()
    run(engine, 20, LONG[shared : shared + 20], source, start=shared)
    run(engine, 500, LONG[::-1], copy)
    copy.copy_cache(source, shared)
    copy.restore(snapshot)
    assert_array_equal(run(engine, 83, LONG[shared:], copy, start=shared), whole[shared:])
    assert_array_equal(run(engine, 99, LONG[shared + 20 :], source, start=shared + 20), whole[shared + 20 :])


def test_continuing_in_a_copy(engine, whole):
    continue_in_a_copy(engine, whole)


def test_starting_again_at_position_zero(engine, whole):
    state = engine.new_state()
    run(engine, 500, LONG[::-1], state)
    assert_array_equal(run(engine, 200, LONG[: PAGE + 20], state), whole[: PAGE + 20])


def test_a_copy_that_is_a_page_short_is_noticed(tmp_path, monkeypatch):
    engine, copy_cache = new_engine(program_of(tiny_model(tmp_path))), CpuState.copy_cache
    # Within one page this is right, so only a test that crosses pages can tell.
    monkeypatch.setattr(CpuState, "copy_cache", lambda a, b, length: copy_cache(a, b, max(length - PAGE, 1)))
    whole = run(engine, engine.batch, LONG)
    continue_in_a_copy(engine, whole, shared=67)
    with pytest.raises(AssertionError, match="not equal"):
        continue_in_a_copy(engine, whole)
