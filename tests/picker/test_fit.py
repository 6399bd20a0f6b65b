"""The picker on a made-up machine whose true costs are known."""

import numpy as np
import pytest

from minillm.picker.cost import Candidate, CostModel, Shape, terms
from minillm.picker.fit import Regret, fit, regret, single_kernel_regret
from minillm.picker.measure import Measurement, measure, sample_shapes

NARROW, MIDDLE, WIDE = (
    Candidate("Q4_0", f"{mr}x{nr}", mr, nr, token_block=32) for mr, nr in [(8, 1), (16, 4), (16, 8)]
)
TRUTH = CostModel(
    {
        NARROW.key: [2e-11, 1e-8, 1e-6, 1e-11, 2e-12],
        MIDDLE.key: [1.1e-11, 2e-8, 1e-6, 2e-11, 2e-12],
        WIDE.key: [1e-11, 4e-8, 1e-6, 2e-11, 2e-12],
    }
)


def measurements(count, seed):
    rng = np.random.default_rng(seed)

    def timer(shape, candidates, _):
        drift = rng.uniform(0.9, 1.1)
        return (TRUTH.predict(candidates, *shape[1:], 2) * drift * rng.normal(1, 0.005, len(candidates))).tolist()

    return [measure(timer, shape, [NARROW, MIDDLE, WIDE], 5) for shape in sample_shapes("Q4_0", count, 1e9, rng)]


def test_terms_count_padding_and_the_busiest_worker():
    # 3 x 9 tiles over 2 workers, and two passes over 48 padded rows of 36 bytes.
    assert terms(MIDDLE, 40, 33, 64, 2).tolist() == [14 * 16 * 4 * 64, 14, 1, 24 * 36, 24 * 36]


def test_the_fit_beats_any_single_kernel_on_shapes_it_never_saw():
    model, held_out = fit(measurements(60, seed=0), 2), measurements(100, seed=1)
    assert all(cost >= 0 for costs in model.costs.values() for cost in costs)
    assert len({costs[-1] for costs in model.costs.values()}) == 1, "restream is one for the machine"
    assert model.costs[WIDE.key][0] == pytest.approx(1e-11, rel=0.05)
    assert regret(model, held_out, 2).geomean_regret < 1.01 < 1.05 < single_kernel_regret(held_out).geomean_regret


def test_a_tile_that_reads_while_it_computes_is_priced_by_the_slower_of_the_two():
    chunked = Candidate("Q4_0", "16x4-chunked", 16, 4, token_block=512, traits=("chunked",))
    shapes = sample_shapes("Q4_0", 40, 1e9, np.random.default_rng(0))
    timed = [
        Measurement(shape, [chunked], np.array([shape.m * shape.k * max(6, shape.n) * 1e-11]))
        for shape in reversed(shapes)
    ]
    predicted = fit(timed, 1).predict([chunked], 1024, [1, 5, 7, 9], 1024, 1)[0]
    assert predicted / (2**20 * 1e-11) == pytest.approx([6, 6, 7, 9], rel=0.02)


def test_regret():
    timed = [Measurement(Shape("Q4_0", 8, 1, 32), [NARROW, WIDE], np.array(x)) for x in ([1.0, 4.0], [9.0, 9.0])]
    assert Regret.of(timed, [4, 9]) == pytest.approx((2, 1.3, 4))


def test_shapes_span_one_token_to_hundreds():
    counts = [shape.n for shape in sample_shapes("Q4_0", 50, 1e9, np.random.default_rng(0))]
    assert min(counts) == 1 and 400 < max(counts) <= 512


def test_a_near_tie_goes_to_the_tile_that_the_tokens_fill():
    def picked(wide_seconds):
        model = CostModel({NARROW.key: [0, 0, 1, 0, 0], WIDE.key: [0, 0, wide_seconds, 0, 0]})
        return model.pick([NARROW, WIDE], 64, [1, 8], 64, 1).tolist()

    assert (picked(0.97), picked(0.8)) == ([0, 1], [1, 1])


def test_a_candidate_that_does_not_fit_is_never_picked():
    aligned = Candidate("Q4_0", "aligned", 64, 64, k_multiple=128)
    model = CostModel({aligned.key: [0] * 5})
    assert [model.pick([NARROW, aligned], 64, 64, k, 1) for k in (128, 96)] == [1, 0]
