"""exp, log and erf of float32 as vector arithmetic, since a call to the C library takes one lane at a time.

Each is within three units in the last place, and gives what the library does for infinities, NaN and subnormals.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tilescout.ir.polynomials import chebyshev_fit

if TYPE_CHECKING:
    from tilescout.ir.emitter import Emitter, Value

# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Outside these, exp is 0 or infinite.
_EXP_LOWEST, _EXP_HIGHEST = -104.0, 89.0
# Adding this rounds a float to a whole number, and leaves that in the low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_ROOT_HALF_BITS = 0x3F3504F3
# The middle and the half width of the mantissas, less 1, from sqrt(1/2) to sqrt(2).
_LOG_MIDDLE, _LOG_REACH = 0.0625, 0.36


def exp(emit: Emitter, x: Value) -> Value:
    """2**n * exp(rest), with the power in two factors so that it reaches subnormals and infinity."""
    # With the operands in this order, a CPU's maximum and minimum keep a NaN.
    x = emit.hold("x", emit.node("min", _EXP_HIGHEST, emit.node("max", _EXP_LOWEST, x)))
    shifted = emit.hold("shifted", emit.multiply_add(x, math.log2(math.e), _ROUNDER))
    whole = emit.hold("whole", emit.node("Sub", shifted, _ROUNDER))
    rest = emit.hold("rest", emit.multiply_add(whole, -_LN2_LOW, emit.multiply_add(whole, -_LN2_HIGH, x)))
    near = emit.polynomial((1.0, 1.0, *chebyshev_fit(_exp_curve, 4, math.log(2) / 2)), rest)
    power = emit.hold("power", emit.node("Sub", emit.bits_as(shifted, "int32"), _ROUNDER_BITS))
    half = emit.hold("half", power >> emit.constant(1, power))
    # A product that underflows takes a hundred cycles on x86, and masked scores would all do so.
    last = emit.select(emit.equal(x, _EXP_LOWEST), 0, _power_of_two(emit, power - half))
    return emit.hold("scaled", near * _power_of_two(emit, half)) * last


def log(emit: Emitter, x: Value) -> Value:
    """n * log(2) + log(1 + rest), with 1 + rest from sqrt(1/2) to sqrt(2)."""
    tiny = emit.less(x, 2.0**-126)
    normal = emit.hold("normal", emit.select(tiny, x * emit.constant(2.0**23, x), x))
    bits = emit.hold("bits", emit.node("Sub", emit.bits_as(normal, "int32"), _ROOT_HALF_BITS))
    mantissa = emit.bits_as(emit.node("Add", bits & emit.constant(2**23 - 1, bits), _ROOT_HALF_BITS), "float32")
    rest = emit.hold("rest", emit.node("Sub", mantissa, 1))
    exponent = emit.convert(bits >> emit.constant(23, bits), "float32")
    whole = emit.hold("whole", exponent - emit.select(tiny, emit.constant(23, x), 0))
    centred = emit.hold("centred", emit.node("Sub", rest, _LOG_MIDDLE))
    curve = emit.polynomial(chebyshev_fit(_log_curve, 8, _LOG_REACH), centred)
    near = emit.multiply_add(rest * rest, curve, emit.multiply_add(whole, _LN2_LOW, rest))
    finite = emit.select(emit.less(x, math.inf), emit.multiply_add(whole, _LN2_HIGH, near), x)
    return emit.select(emit.less(0, x), finite, emit.select(emit.equal(x, 0), emit.constant(-math.inf, x), math.nan))


def erf(emit: Emitter, x: Value) -> Value:
    """A series below 1. From there to 4, where it reaches 1, the logarithm of 1 - erf is nearly a parabola."""
    size = emit.hold("size", emit.node("min", 4, emit.node("abs", x)))
    series = emit.polynomial(chebyshev_fit(_erf_slope, 6, 0.5), emit.hold("square", emit.multiply_add(x, x, -0.5)))
    tail = emit.polynomial(chebyshev_fit(_log_erfc, 8, 1.5), emit.hold("centred", emit.node("Sub", size, 2.5)))
    far = emit.hold("far", emit.node("Sub", 1, emit.exp2(emit.hold("tail", tail))))
    return emit.select(emit.less(size, 1), x * series, emit.select(emit.less(x, 0), emit.node("Sub", 0, far), far))


def _power_of_two(emit: Emitter, exponent: Value) -> Value:
    return emit.bits_as(emit.node("Add", exponent, 127) << emit.constant(23, exponent), "float32")


def _exp_curve(x: float) -> float:
    return (math.expm1(x) - x) / x**2 if abs(x) > 1e-6 else 0.5


def _log_curve(centred: float) -> float:
    x = centred + _LOG_MIDDLE
    return (math.log1p(x) - x) / x**2


def _erf_slope(centred_square: float) -> float:
    x = math.sqrt(centred_square + 0.5)
    return math.erf(x) / x


def _log_erfc(centred: float) -> float:
    return math.log2(math.erfc(centred + 2.5))
