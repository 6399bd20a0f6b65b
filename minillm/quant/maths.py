"""exp, log, cos and sin with the same bits on every machine, which the platform's own do not promise.

They use only the arithmetic that IEEE 754 defines exactly.
"""

import math
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, repeat
from operator import mul
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
EXP_STEPS, EXP_LOWEST = 64, -100  # exp's table has this many entries a unit, down to where exp counts as 0
_EXP_OF_A_STEP = 0.9844964370054085  # exp(-1 / 64)
_HALF_PI = (1.5707963109016418, 1.5893254712295857e-08, 6.123233995736766e-17)  # the first two have 26 bits each


def log(x: float) -> float:
    mantissa, exponent = math.frexp(x)
    if mantissa < 0.75:
        mantissa, exponent = 2 * mantissa, exponent - 1
    s = (mantissa - 1) / (mantissa + 1)
    return exponent * 0.6931471805599453 + s * _polynomial(s * s, [2 / power for power in range(25, 0, -2)])


def powers(base: float, exponents: Doubles) -> Doubles:
    """Within 1e-14 or so, for results that a double holds."""
    x = exponents * log(base)
    whole = np.rint(x / 0.6931471805599453)
    series = _polynomial(x - whole * 0.6931471805599453, [1 / math.factorial(n) for n in range(13, -1, -1)])
    return np.ldexp(series, whole.astype(np.int32))


def cos_and_sin(angles: Doubles) -> tuple[Doubles, Doubles]:
    """Within 1e-11, up to angles of 1e8."""
    quarters = np.rint(angles * (2 / math.pi))
    x = angles - quarters * _HALF_PI[0] - quarters * _HALF_PI[1] - quarters * _HALF_PI[2]
    cos, sin = (
        _polynomial(x * x, [(-1) ** n / math.factorial(2 * n + odd) for n in range(6, -1, -1)]) for odd in (0, 1)
    )
    turn = quarters.astype(np.int64)
    cos, sin = np.where(turn & 1, -sin * x, cos), np.where(turn & 1, cos, sin * x)
    return cos * (1 - (turn & 2)), sin * (1 - (turn & 2))


def _polynomial(x: Any, coefficients: list[float]) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


@cache
def exp_table() -> tuple[list[float], NDArray[np.float32]]:
    entries = [*accumulate(repeat(_EXP_OF_A_STEP, -EXP_LOWEST * EXP_STEPS - 1), mul, initial=1.0), 0.0]
    return entries, np.array(entries, np.float32)


def few_exps(values: Iterable[float]) -> list[float]:
    """Of numbers up to 0, within 3e-9. In plain Python, which beats NumPy on a few."""
    table, results = exp_table()[0], []
    for x in values:
        steps = x * -EXP_STEPS if x > EXP_LOWEST else -EXP_LOWEST * EXP_STEPS
        r = ((index := int(steps)) - steps) / EXP_STEPS
        results.append(table[index] * (1 + r * (1 + r * (0.5 + r / 6))))
    return results


def exps(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Of numbers up to 0, within 3e-7."""
    steps = np.maximum(values, EXP_LOWEST) * -EXP_STEPS
    whole = np.rint(steps)
    r = (whole - steps) * np.float32(1 / EXP_STEPS)
    return exp_table()[1][whole.astype(np.intp)] * (1 + r * (1 + r * np.float32(0.5)))
