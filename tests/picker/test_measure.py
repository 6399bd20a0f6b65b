import numpy as np
import pytest

from minillm.picker.cost import Candidate, Shape
from minillm.picker.measure import measure

TRUE_SECONDS = {"a": 1.0, "b": 1.02, "c": 1.1, "d": 1.2, "e": 1.6, "f": 3.0}
CANDIDATES = [Candidate("F16", name, 8, 1) for name in TRUE_SECONDS]


@pytest.mark.parametrize("name", TRUE_SECONDS)
@pytest.mark.parametrize("factor", [0.45, 0.6, 1.6, 3])
@pytest.mark.parametrize("rounds_hit", [1, 3])
def test_one_odd_timing_does_not_make_the_fastest_look_slow(name, factor, rounds_hit):
    odd, calls = {name: factor}, []

    def timer(_, candidates, rounds):
        calls.append(rounds)
        drift = 1.1 ** len(calls)
        return [drift * TRUE_SECONDS[c.name] * (odd.pop(c.name, 1) if rounds == rounds_hit else 1) for c in candidates]

    seconds = measure(timer, Shape("F16", 8, 1, 8), CANDIDATES, rounds=7).seconds
    assert np.argmin(seconds) == 0
    assert seconds[1] / seconds[0] == pytest.approx(1.02, abs=0.01)


def test_a_run_of_interruptions_does_not_bar_the_fastest():
    interruptions = [3e-3] * 3

    def timer(_, candidates, rounds):
        delay = interruptions.pop() if interruptions else 0
        return [1e-4 * TRUE_SECONDS[c.name] + delay * (c.name == "a") for c in candidates]

    assert np.argmin(measure(timer, Shape("F16", 8, 1, 8), CANDIDATES, rounds=7).seconds) == 0
