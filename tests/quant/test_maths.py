"""The portable functions against the platform's."""

import math

import numpy as np
import pytest

from minillm.quant import maths

RNG = np.random.default_rng(0)


def test_log_and_powers():
    for x in [1, 0.5, 0.75, 2, *10 ** RNG.uniform(-30, 30, 1000)]:
        assert maths.log(x) == pytest.approx(math.log(x), rel=1e-14, abs=1e-15)
    exponents = -np.arange(256) / 256
    for base in (2, 1e4, 1e6, 1e15):
        np.testing.assert_allclose(maths.powers(base, exponents), base**exponents, rtol=2e-14)


def test_cos_and_sin():
    angles = RNG.uniform(-1, 1, 100_000) * 10 ** RNG.uniform(-3, 8, 100_000)
    np.testing.assert_allclose(maths.cos_and_sin(angles), [np.cos(angles), np.sin(angles)], rtol=0, atol=1e-11)


def test_exps():
    x = -np.append(RNG.uniform(0, 85, 10_000), [0, 1e-9]).astype(np.float32)
    np.testing.assert_allclose(maths.few_exps(x.tolist()), np.exp(x.astype(float)), rtol=3e-9)
    np.testing.assert_allclose(maths.exps(x), np.exp(x.astype(float)), rtol=3e-7)
    beyond = np.array([-100, -1e30, -np.inf], np.float32)
    assert maths.few_exps(beyond.tolist()) == maths.exps(beyond).tolist() == [0, 0, 0]
