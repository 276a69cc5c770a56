"""The table's arithmetic, comparisons, library functions and quantisation."""

from __future__ import annotations

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tilescout.ir import exponentials
from tilescout.ir.operation import Form, Operation

if TYPE_CHECKING:
    from tilescout.ir.emitter import Emitter, Value

# Below this size exp(x) - 1 cancels, and this many terms of its series are exact to each type.
_EXPM1_REACH = 0.35
_EXPM1_TERMS = {"float32": 7, "float64": 14}
# A call to the C library, for one element, takes about as long as this many instructions.
_CALL = 40


def _node(name: str) -> Form:
    return lambda emit, *values: emit.node(name, *values)


def _library(name: str) -> Form:
    return lambda emit, *values: emit.library(name, *values)


def _numpy_erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf  # slow to import

    return erf(x.astype(np.float64))


def _equal(emit: Emitter, first: Value, second: Value) -> Value:
    if emit.type_of(first) == "bool":
        first, second = emit.as_number(first), emit.as_number(second)
    return emit.equal(first, second)


def _safe_divisor(emit: Emitter, divisor: Value) -> Value:
    """One in place of 0 and -1: x86 traps on a division by zero, and on the lowest integer over -1."""
    traps = emit.equal(divisor, 0)
    if emit.is_signed(divisor):
        traps = emit.node("Or", traps, emit.equal(divisor, -1))
    return emit.select(traps, 1, divisor)


def _numpy_divide(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first - np.fmod(first, second)) // second if first.dtype.kind in "iu" else first / second


def _divide(emit: Emitter, first: Value, second: Value) -> Value:
    """Integers round toward zero, and give 0 over 0."""
    if emit.is_float(first):
        return emit.node("Div", first, second)
    quotient = emit.node("Div", first, _safe_divisor(emit, second))
    if emit.is_signed(first):
        quotient = emit.select(emit.equal(second, -1), emit.node("Sub", 0, first), quotient)
    return emit.select(emit.equal(second, 0), 0, quotient)


def _fmod(emit: Emitter, first: Value, second: Value) -> Value:
    """With the sign of the first."""
    if emit.is_float(first):
        return emit.library("fmod", first, second)
    return emit.node("Mod", first, _safe_divisor(emit, second))


def _mod(emit: Emitter, first: Value, second: Value) -> Value:
    """With the sign of the second."""
    rest, zero = emit.hold("rest", _fmod(emit, first, second)), emit.constant(0, first)
    if emit.type_of(first).startswith("u"):
        return rest
    moved = emit.select(_equal(emit, emit.less(rest, 0), emit.less(second, 0)), rest, rest + second)
    signed_zero = emit.library("copysign", zero, second) if emit.is_float(first) else zero
    return emit.select(emit.equal(rest, 0), signed_zero, moved)


def _floor_divide(emit: Emitter, first: Value, second: Value) -> Value:
    """Of integers."""
    quotient, rest = emit.hold("quotient", _divide(emit, first, second)), emit.hold("rest", _fmod(emit, first, second))
    if not emit.is_signed(first):
        return quotient
    opposed = emit.select(emit.less(rest ^ second, 0), quotient - emit.constant(1, first), quotient)
    return emit.select(emit.equal(rest, 0), quotient, opposed)


def _shift(left: bool, emit: Emitter, value: Value, count: Value) -> Value:
    """A count that is negative or too large shifts every bit out. The hardware would take it modulo the width."""
    last = value.ty.dtype.bits - 1
    inside = emit.node("And", emit.node("LE", 0, count), emit.node("LE", count, last))
    count = emit.select(inside, count, last)
    shifted = value << count if left else value >> count
    return shifted if emit.is_signed(value) and not left else emit.select(inside, shifted, 0)


def _numpy_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind != "i":
        return np.power(base, exponent)
    # Only 1 and -1 have whole reciprocals.
    return np.where(exponent < 0, np.power(base, exponent & 1) * (np.abs(base) == 1), np.power(base, exponent.clip(0)))


def _power(emit: Emitter, base: Value, exponent: Value) -> Value:
    """Integers by repeated squaring, since float64 holds only 53 of their bits."""
    if emit.is_float(base):
        return emit.library("pow", base, exponent)
    result = one = emit.constant(1, base)
    square = base
    for bit in range(base.ty.dtype.bits):
        taken = emit.equal((exponent >> emit.constant(bit, exponent)) & one, 1)
        result = emit.hold("power", emit.select(taken, result * square, result))
        square = emit.hold("square", square * square)
    fraction = emit.node("And", emit.less(exponent, 0), emit.node("Not", emit.equal(_abs(emit, base), 1)))
    return emit.select(fraction, 0, result) if emit.is_signed(base) else result


def _extreme(beats: str, emit: Emitter, first: Value, second: Value) -> Value:
    """NaN if either is. TVM's max and min drop a NaN, and differently on each target."""
    chosen = emit.select(emit.node(beats, second, first), second, first)
    return emit.select(emit.equal(second, second), chosen, second) if emit.is_float(first) else chosen


def _chosen(name: str, beats: str, numpy: np.ufunc, node: str) -> Operation:
    """The second operand if either is NaN, which is one instruction of a CPU, and TensorIR's own `max` there."""
    return Operation(
        name,
        lambda first, second: np.where(numpy(first, second), first, second),
        lambda emit, first, second: emit.select(emit.node(beats, first, second), first, second),
        arity=2,
        forms=dict.fromkeys(("cpu", "te"), _node(node)),
    )


def _abs(emit: Emitter, x: Value) -> Value:
    if emit.is_float(x):
        return emit.node("abs", x)
    return emit.select(emit.less(x, 0), emit.node("Sub", 0, x), x) if emit.is_signed(x) else x


def _exp_by_exp2(emit: Emitter, x: Value) -> Value:
    return emit.exp2(x * emit.constant(math.log2(math.e), x))


def _expm1(emit: Emitter, x: Value) -> Value:
    series = one = emit.constant(1, x)
    for term in range(_EXPM1_TERMS[emit.type_of(x)], 1, -1):
        series = one + series * (x * emit.constant(1 / term, x))
    small = emit.less(emit.node("abs", x), _EXPM1_REACH)
    return emit.select(small, x * series, emit.hold("exp", emit.apply("exp", x)) - one)


def _log1p(emit: Emitter, x: Value) -> Value:
    """The logarithm of the rounded sum, scaled by what the rounding did to x."""
    one = emit.constant(1, x)
    rounded = emit.hold("rounded", one + x)
    correction = emit.select(x < one, emit.node("Div", x, rounded - one), one)
    return emit.select(emit.equal(rounded, one), x, emit.apply("log", rounded) * correction)


def _softplus(emit: Emitter, x: Value) -> Value:
    decay = emit.hold("decay", emit.apply("exp", emit.node("Sub", 0, emit.node("abs", x))))
    return emit.select(emit.less(x, 0), 0, x) + _log1p(emit, decay)


def _numpy_quantise(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    limits = np.iinfo(zero.dtype)
    return np.fmin(np.fmax(np.rint(x / scale).astype(np.float32) + zero, limits.min), limits.max)


def _clipped(emit: Emitter, value: Value, dtype: str) -> Value:
    """Within the range of an integer type."""
    limits = np.iinfo(dtype)
    return emit.node("min", emit.node("max", value, int(limits.min)), int(limits.max))


def _quantise(emit: Emitter, x: Value, scale: Value, zero: Value) -> Value:
    steps = emit.node("nearbyint", emit.node("Div", emit.convert(x, "float32"), scale))
    clipped = _clipped(emit, steps + emit.convert(zero, "float32"), emit.type_of(zero))
    return emit.convert(emit.convert(clipped, "int32"), emit.type_of(zero))


def _quantise_on_a_cpu(emit: Any, x: Value, scale: Value, zero: Value) -> Value:
    return emit.quantise(x, scale, zero) if np.iinfo(emit.type_of(zero)).bits <= 16 else _quantise(emit, x, scale, zero)


def _numpy_dequantise(x: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "iu":
        return x.astype(np.float32) * scale.astype(np.float32)
    return (x.astype(np.int64) - zero).astype(np.float32) * scale.astype(np.float32)


def _dequantise(emit: Emitter, x: Value, scale: Value, zero: Value) -> Value:
    """float8 has no zero point but zero."""
    if emit.is_float(x):
        return x * scale
    return emit.convert(emit.convert(x, "int32") - emit.convert(zero, "int32"), "float32") * scale


def _numpy_requantise(accumulator: np.ndarray, scale: np.ndarray, zero: np.ndarray) -> np.ndarray:
    # 64 bits of mantissa or more, where the platform has them, make the product exact.
    steps = np.rint(accumulator.astype(np.longdouble) * scale.astype(np.longdouble)).astype(np.float64)
    return np.clip(steps + zero, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)


def _requantise(emit: Emitter, accumulator: Value, scale: Value, zero: Value) -> Value:
    """clip(round(accumulator * scale) + zero) of an int32, with ties to even."""
    steps = emit.node("nearbyint", emit.convert(accumulator, "float64") * emit.convert(scale, "float64"))
    return emit.convert(_clipped(emit, steps + emit.convert(zero, "float64"), emit.type_of(zero)), emit.type_of(zero))


def _requantise_on_a_cpu(emit: Any, *values: Value) -> Value:
    """It needs LLVM's intrinsics, so the CPU's emitter has it."""
    return emit.requantise(*values)


def _requantise_in_fixed_point(emit: Emitter, accumulator: Value, scale: Value, zero: Value) -> Value:
    """A float32 is a 24-bit integer and a shift, so the product fits 64 bits and nothing rounds but the result."""
    bits = emit.let("bits", emit.convert(emit.bits_as(scale, "int32"), "int64"))
    number: Any = partial(emit.constant, like=bits)
    magnitude = (bits & number(0x7FFFFF)) | number(0x800000)
    signed = emit.select(bits < number(0), number(0) - magnitude, magnitude)
    multiplier = emit.convert(emit.convert(signed, "int32"), "int64")
    # Outside these shifts every result is 0, or clips, already.
    exponent = (bits >> number(23)) & number(0xFF)
    shift = emit.let("shift", emit.node("min", emit.node("max", number(150) - exponent, 1), 62))
    product = emit.let("product", emit.convert(accumulator, "int64") * multiplier)
    odd = (product >> shift) & number(1)
    rounded = (product + (number(1) << (shift - number(1))) - number(1) + odd) >> shift
    clipped = _clipped(emit, rounded + emit.convert(zero, "int64"), emit.type_of(zero))
    return emit.convert(emit.convert(clipped, "int32"), emit.type_of(zero))


ENTRIES = (
    # The nodes themselves: Python's operators would fold x * 0 to 0, even where x is NaN.
    Operation("add", np.add, _node("Add"), arity=2, inline=True),
    Operation("subtract", np.subtract, _node("Sub"), arity=2, inline=True),
    Operation("multiply", np.multiply, _node("Mul"), arity=2, inline=True),
    Operation("divide", _numpy_divide, _divide, cost=5, arity=2),
    Operation("maximum", np.maximum, partial(_extreme, "GT"), cost=3, arity=2),
    Operation("minimum", np.minimum, partial(_extreme, "LT"), cost=3, arity=2),
    _chosen("larger", "GT", np.greater, "max"),
    _chosen("smaller", "LT", np.less, "min"),
    Operation("mod", np.mod, _mod, cost=_CALL, arity=2),
    Operation("fmod", np.fmod, _fmod, cost=_CALL, arity=2),
    Operation("floor_divide", np.floor_divide, _floor_divide, cost=10, arity=2),
    *(
        Operation(f"bitwise_{name}", getattr(np, f"bitwise_{name}"), _node(f"bitwise_{name}"), arity=2)
        for name in ("and", "or", "xor")
    ),
    Operation("shift_left", np.left_shift, partial(_shift, True), cost=5, arity=2),
    Operation("shift_right", np.right_shift, partial(_shift, False), cost=5, arity=2),
    Operation("power", _numpy_power, _power, cost=_CALL, arity=2),
    Operation("abs", np.abs, _abs),
    Operation("sqrt", np.sqrt, _node("sqrt"), cost=5),
    Operation("floor", np.floor, _node("floor")),
    Operation("ceil", np.ceil, _node("ceil")),
    Operation("round", np.rint, _node("nearbyint")),
    # Of a value that is known not to be positive, as a softmax's are.
    Operation("exp_nonpositive", np.exp, _node("exp"), cost=12, forms=dict.fromkeys(("cpu", "cuda"), _exp_by_exp2)),
    Operation("expm1", np.expm1, _expm1, cost=_CALL),
    Operation("log1p", np.log1p, _log1p, cost=_CALL),
    Operation("softplus", lambda x: np.logaddexp(x, 0.0), _softplus, cost=2 * _CALL),
    Operation("erf", _numpy_erf, _library("erf"), cost=32, forms={"cpu": exponentials.erf}),
    Operation("exp", np.exp, _node("exp"), cost=22, forms={"cpu": exponentials.exp}),
    Operation("log", np.log, _node("log"), cost=28, forms={"cpu": exponentials.log}),
    *(Operation(name, getattr(np, name), _node(name), cost=_CALL) for name in ("sin", "cos")),
    *(Operation(name, getattr(np, name), _library(name), cost=_CALL) for name in ("tan", "sinh", "cosh")),
    *(
        Operation(f"a{name}", getattr(np, f"arc{name}"), _library(f"a{name}"), cost=_CALL)
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")
    ),
    # To the type that the application states. Evaluating and lowering make the conversion.
    Operation("cast", lambda x: x, lambda emit, x: x, inline=True),
    Operation("where", np.where, _node("Select"), arity=3, result=1),
    Operation("equal", np.equal, _equal, arity=2, result="bool"),
    Operation("less", np.less, _node("LT"), arity=2, result="bool"),
    Operation("less_equal", np.less_equal, _node("LE"), arity=2, result="bool"),
    Operation("not", np.logical_not, _node("Not")),
    Operation("and", np.logical_and, _node("And"), arity=2),
    Operation("or", np.logical_or, _node("Or"), arity=2),
    # These three take a value, a scale and a zero point.
    Operation("quantise", _numpy_quantise, _quantise, cost=10, arity=3, result=2, forms={"cpu": _quantise_on_a_cpu}),
    Operation("dequantise", _numpy_dequantise, _dequantise, cost=4, arity=3, result=1),
    Operation(
        "requantise",
        _numpy_requantise,
        _requantise,
        cost=20,
        arity=3,
        result=2,
        forms={"cpu": _requantise_on_a_cpu, "cuda": _requantise_in_fixed_point},
        inline=True,
    ),
)
