"""exp and GELU on vectors, from multiply-adds: a call to the C library would take one lane at a time."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import tirx

from tilescout.intrinsics.cpu.vector import multiply_add
from tilescout.ir.vectors import Expression, Let, bits_as, constant_like

LOG2_E = math.log2(math.e)
# Past this, x times the normal distribution's tail is under 1e-7.
_GELU_REACH = 5.6


def exp2(let: Let, value: Expression) -> Expression:
    """2**value for value <= 0, to 2e-7 of itself. It is exactly 1 at 0, and exactly 0 from -127 down."""
    value = let("exponent", tirx.max(constant_like(-127.0, value), value))
    # Adding 1.5 * 2**23 rounds to a whole number and leaves it in the low bits, with the exponent's bias added.
    rounder = constant_like(1.5 * 2**23 + 127, value)
    shifted = let("shifted", value + rounder)
    fraction = let("fraction", value - (shifted - rounder))
    whole = bits_as(shifted, "int32")
    power = bits_as(whole << constant_like(23, whole), "float32")
    return _polynomial((1.0, *_fit(_exp2_slope, 4, 0.5)), fraction) * power


def gelu(let: Let, value: Expression) -> Expression:
    """The erf form, as relu(x) - |x| * tail(|x|): that is exact at 0 and far from it.

    The tail is the fourth power of a polynomial, which keeps it within 4e-5 of itself where it is small.
    """
    value = let("x", value)
    size = let("size", tirx.min(tirx.abs(value), constant_like(_GELU_REACH, value)))
    centred = let("centred", multiply_add(size, constant_like(2 / _GELU_REACH, value), constant_like(-1.0, value)))
    root = let("root", _polynomial(_fit(_tail_fourth_root, 11, 1.0), centred))
    square = let("square", root * root)
    return multiply_add(size * square, square * constant_like(-1.0, value), relu(value))


def relu(value: Expression) -> Expression:
    """With the operands in this order, a NaN stays one."""
    return tirx.max(constant_like(0, value), value)


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x if x else math.log(2)


def _tail_fourth_root(centred: float) -> float:
    return (math.erfc((centred + 1) / 2 * _GELU_REACH / math.sqrt(2)) / 2) ** 0.25


@functools.cache
def _fit(function: Callable[[float], float], degree: int, reach: float) -> tuple[float, ...]:
    """Coefficients, lowest first, that interpolate at the Chebyshev points of [-reach, reach]: nearly the best."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[-reach, reach])
    return tuple(series.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32).tolist())


def _polynomial(coefficients: Sequence[float], value: Expression) -> Expression:
    result = constant_like(coefficients[-1], value)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, value, constant_like(coefficient, value))
    return result
