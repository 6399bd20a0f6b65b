"""exp, and the functions made from it."""

import math

from minillm.backends.cpu.codegen import vector
from minillm.backends.cpu.codegen.flow import FloatPointer, strips
from minillm.backends.cpu.codegen.isa.portable import Isa
from minillm.backends.cpu.codegen.vector import F32, I32, Int, Vector, constant, maximum, minimum, select

ROUNDER = 1.5 * 2**23  # adding it rounds a float to the nearest integer, which is left in the low bits
_LN2_HIGH = 0.693359375  # nine bits, so its product with k is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
# (exp(r) - 1 - r) / r**2 on |r| <= ln(2) / 2, highest power first: a minimax fit of exp's relative error, 3.1e-9.
_EXP_TAIL = (0.0013814467, 0.008368781, 0.041668393, 0.1666652, 0.49999994)
_NORMAL_TAIL = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
_EXP2 = (0.0095828635, 0.055906458, 0.24024099, 0.6931242, 1)  # the same for 2**r on |r| <= 1 / 2, with 2.9e-6


def nearest(x: Vector) -> Vector:
    """The nearest I32, for |x| < 2**22."""
    return (x + ROUNDER).view(I32) - constant(ROUNDER, F32).view(I32)


def multiplier_for(peak: Vector) -> Vector:
    """The least whole number by which int8 codes reach the peak, but for the slack that rounding up to 127.4 leaves."""
    return maximum(nearest(peak * (1 / 127) + 0.497), 1)


def sqrt(x: Vector) -> Vector:
    return vector.float_function("sqrt", x)


def exp(isa: Isa, x: Vector) -> Vector:
    """Within 2 ulp everywhere. NaN stays NaN."""
    mantissa, k = _split_exp(isa, minimum(maximum(x, -104), 89))
    # 2**k as two factors, each a normal float, so that subnormals and overflow round as they should.
    return mantissa * _power_of_two(k >> 1) * _power_of_two(k - (k >> 1))


def rough_exp2(isa: Isa, x: Vector) -> Vector:
    """2**x within 3e-6, for x <= 0. It stops at 2**-60, since subnormals are slow on some CPUs. NaN stays NaN."""
    x = maximum(x, -60)
    rounded = x + (ROUNDER + 127)  # its low bits are the result's exponent
    return _polynomial(isa, x - (rounded - (ROUNDER + 127)), _EXP2) * (rounded.view(I32) << 23).view(F32)


def _split_exp(isa: Isa, x: Vector) -> tuple[Vector, Vector]:
    """exp(r) and k, where x = k * ln(2) + r."""
    rounded = isa.fma(x, 1 / math.log(2), ROUNDER)
    k = rounded - ROUNDER
    r = isa.fma(k, -_LN2_LOW, isa.fma(k, -_LN2_HIGH, x))
    mantissa = _polynomial(isa, r, (*_EXP_TAIL, 1, 1))
    return mantissa, rounded.view(I32) - constant(ROUNDER, F32).view(I32)


def _polynomial(isa: Isa, x: Vector, coefficients: tuple[float, ...]) -> Vector:
    total = constant(coefficients[0], F32, x.lanes)
    for coefficient in coefficients[1:]:
        total = isa.fma(total, x, coefficient)
    return total


def _power_of_two(k: Vector) -> Vector:
    return ((k + 127) << 23).view(F32)


def sigmoid(isa: Isa, x: Vector) -> Vector:
    return 1 / (exp(isa, -x) + 1)


def tanh(isa: Isa, x: Vector) -> Vector:
    # Near zero the quotient would lose its relative accuracy, so the series takes over.
    series = x * _polynomial(isa, x * x, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1))
    return select(abs(x) < 0.25, series, -2 / (exp(isa, x + x) + 1) + 1)


def softplus(isa: Isa, x: Vector) -> Vector:
    """max(x, 0) + log(1 + u), with u = exp(-|x|) and log(1 + u) = 2 atanh(u / (2 + u))."""
    u = exp(isa, -abs(x))
    s = u / (u + 2)
    return maximum(x, 0) + s * _polynomial(isa, s * s, tuple(2 / power for power in range(15, 0, -2)))


def normal_cdf(isa: Isa, x: Vector) -> Vector:
    """Within 2e-7, by Abramowitz and Stegun's 26.2.17."""
    t = 1 / isa.fma(abs(x), 0.2316419, 1)
    mantissa, k = _split_exp(isa, maximum(x * x * -0.5, -60))
    series = _polynomial(isa, t, tuple(c / math.sqrt(2 * math.pi) for c in _NORMAL_TAIL))
    tail = series * t * mantissa * _power_of_two(k)
    return select(x < 0, tail, -tail + 1)


def activate(isa: Isa, activation: str, x: Vector) -> Vector:
    match activation:
        case "sigmoid":
            return sigmoid(isa, x)
        case "silu":
            return x / (exp(isa, -x) + 1)
        case "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2y)
            return x / (exp(isa, x * isa.fma(x * x, 0.044715, 1) * -math.sqrt(8 / math.pi)) + 1)
        case "quick_gelu":
            return x / (exp(isa, x * -1.702) + 1)
        case "exact_gelu":
            return x * normal_cdf(isa, x)
        case "tanh":
            return tanh(isa, x)
        case "relu2":
            return maximum(x, 0) * maximum(x, 0)
    assert activation == "identity"
    return x


def exp_of_row(isa: Isa, *, out: FloatPointer, x: FloatPointer, width: Int) -> None:
    """No model calls this directly. It lets `selftest` measure the exp inside the other kernels."""
    for at in strips(width, isa.lanes):
        out[at] = exp(isa, x[at])
