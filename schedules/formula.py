"""An elementwise formula as a TensorIR expression, on scalars or on vectors."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from tvm import tirx

from tilescout.ir.vectors import Expression, Let, constant_like, convert, element_type, lanes_of, shuffle, splat
from tilescout.ops.layers import Formula

Functions = Mapping[str, Callable[..., Expression]]
HALVES = ("float16", "bfloat16")
# Below this size exp(x) - 1 cancels, and this many terms of its series are exact to each type.
_EXPM1_REACH = 0.35
_EXPM1_TERMS = {"float32": 7, "float64": 14}


def working_type(dtype: str) -> str:
    """Halves are computed as float32, and rounded when they are stored or cast to."""
    return "float32" if dtype in HALVES else dtype


def _is_float(value: Expression) -> bool:
    return "float" in element_type(value)


def _is_signed(value: Expression) -> bool:
    return element_type(value).startswith("int")


def _equals(value: Expression, number: int) -> Expression:
    return tirx.EQ(value, constant_like(number, value))


def _negative(value: Expression) -> Expression:
    return tirx.LT(value, constant_like(0, value))


def _negated(value: Expression) -> Expression:
    return tirx.Sub(constant_like(0, value), value)


def _as_number(truth: Expression) -> Expression:
    return tirx.Select(truth, splat(1, lanes_of(truth), "int32"), splat(0, lanes_of(truth), "int32"))


def _library(name: str, *values: Expression) -> Expression:
    """A function of the C library or of CUDA's, a lane at a time. TVM's own forms overflow and cancel."""
    dtype, lanes = element_type(values[0]), lanes_of(values[0])
    call = partial(tirx.call_pure_extern, dtype, name if dtype == "float64" else f"{name}f")
    if lanes == 1:
        return call(*values)
    return shuffle([call(*(shuffle([each], [lane]) for each in values)) for lane in range(lanes)], range(lanes))


def _equal(first: Expression, second: Expression) -> Expression:
    return tirx.EQ(_as_number(first), _as_number(second)) if element_type(first) == "bool" else tirx.EQ(first, second)


def _safe_divisor(divisor: Expression) -> Expression:
    """One in place of 0 and -1: x86 traps on a division by zero, and on the lowest integer over -1."""
    traps = tirx.Or(_equals(divisor, 0), _equals(divisor, -1)) if _is_signed(divisor) else _equals(divisor, 0)
    return tirx.Select(traps, constant_like(1, divisor), divisor)


def _divide(first: Expression, second: Expression) -> Expression:
    """Integers round toward zero, and give 0 over 0."""
    if _is_float(first):
        return tirx.Div(first, second)
    quotient = tirx.Div(first, _safe_divisor(second))
    if _is_signed(first):
        quotient = tirx.Select(_equals(second, -1), _negated(first), quotient)
    return tirx.Select(_equals(second, 0), constant_like(0, first), quotient)


def _fmod(first: Expression, second: Expression) -> Expression:
    """With the sign of the first."""
    return _library("fmod", first, second) if _is_float(first) else tirx.Mod(first, _safe_divisor(second))


def _mod(let: Let, first: Expression, second: Expression) -> Expression:
    """With the sign of the second."""
    rest, zero = let("rest", _fmod(first, second)), constant_like(0, first)
    if element_type(first).startswith("u"):
        return rest
    moved = tirx.Select(_equal(_negative(rest), _negative(second)), rest, rest + second)
    return tirx.Select(_equals(rest, 0), _library("copysign", zero, second) if _is_float(first) else zero, moved)


def _shift(left: bool, value: Expression, count: Expression) -> Expression:
    """A count that is negative or too large shifts every bit out. The hardware would take it modulo the width."""
    last, zero = constant_like(value.ty.dtype.bits - 1, value), constant_like(0, value)
    inside = tirx.And(tirx.LE(zero, count), tirx.LE(count, last))
    count = tirx.Select(inside, count, last)
    shifted = value << count if left else value >> count
    return shifted if _is_signed(value) and not left else tirx.Select(inside, shifted, zero)


def _power(let: Let, base: Expression, exponent: Expression) -> Expression:
    """Integers by repeated squaring, since float64 holds only 53 of their bits."""
    if _is_float(base):
        return _library("pow", base, exponent)
    result = one = constant_like(1, base)
    square = base
    for bit in range(base.ty.dtype.bits):
        taken = _equals((exponent >> constant_like(bit, exponent)) & one, 1)
        result, square = let("power", tirx.Select(taken, result * square, result)), let("square", square * square)
    fraction = tirx.And(_negative(exponent), tirx.Not(_equals(_abs(base), 1)))
    return tirx.Select(fraction, constant_like(0, base), result) if _is_signed(base) else result


def _extreme(beats: Callable[..., Expression], first: Expression, second: Expression) -> Expression:
    """NaN if either is. TVM's max and min drop a NaN, and differently on each target."""
    chosen = tirx.Select(beats(second, first), second, first)
    return tirx.Select(tirx.EQ(second, second), chosen, second) if _is_float(first) else chosen


def _abs(x: Expression) -> Expression:
    if _is_float(x):
        return tirx.abs(x)
    return tirx.Select(_negative(x), _negated(x), x) if _is_signed(x) else x


def _relu(x: Expression) -> Expression:
    return tirx.Select(_negative(x), constant_like(0, x), x)


def _expm1(let: Let, x: Expression) -> Expression:
    series = one = constant_like(1, x)
    for term in range(_EXPM1_TERMS[element_type(x)], 1, -1):
        series = one + series * (x * constant_like(1 / term, x))
    return tirx.Select(tirx.abs(x) < constant_like(_EXPM1_REACH, x), x * series, let("exp", tirx.exp(x)) - one)


def _log1p(let: Let, x: Expression) -> Expression:
    """The logarithm of the rounded sum, scaled by what the rounding did to x."""
    one = constant_like(1, x)
    rounded = let("rounded", one + x)
    correction = tirx.Select(x < one, tirx.Div(x, rounded - one), one)
    return tirx.Select(tirx.EQ(rounded, one), x, tirx.log(rounded) * correction)


def _gelu(x: Expression) -> Expression:
    # The bound keeps -inf from meeting a factor of zero.
    x = maximum(x, constant_like(-40, x))
    return x * constant_like(0.5, x) * _library("erfc", x * constant_like(-math.sqrt(0.5), x))


maximum, minimum = partial(_extreme, tirx.GT), partial(_extreme, tirx.LT)
_FUNCTIONS: Functions = {
    # The nodes themselves: Python's operators would fold x * 0 to 0, even where x is NaN.
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": _divide,
    "fmod": _fmod,
    "shift_left": partial(_shift, True),
    "shift_right": partial(_shift, False),
    "maximum": maximum,
    "minimum": minimum,
    "abs": _abs,
    "sqrt": tirx.sqrt,
    "exp": tirx.exp,
    "log": tirx.log,
    "sin": tirx.sin,
    "cos": tirx.cos,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": tirx.nearbyint,
    **{name: partial(_library, name) for name in ("tan", "asin", "acos", "atan", "erf")},
    **{name: partial(_library, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "sigmoid": lambda x: constant_like(1, x) / (constant_like(1, x) + tirx.exp(_negated(x))),
    "relu": _relu,
    "gelu": _gelu,
    "where": tirx.Select,
    "equal": _equal,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "not": tirx.Not,
    "and": tirx.And,
    "or": tirx.Or,
    "dequantise": lambda x, scale, zero: convert(convert(x, "int32") - convert(zero, "int32"), "float32") * scale,
}
# These name their steps, and so take `let` first.
_IN_STEPS: Functions = {
    "mod": _mod,
    "power": _power,
    "expm1": _expm1,
    "log1p": _log1p,
    "softplus": lambda let, x: _relu(x) + _log1p(let, let("decay", tirx.exp(_negated(tirx.abs(x))))),
}


def expression(
    formula: Formula, load: Callable[[int], Expression], let: Let, lanes: int = 1, faster: Functions | None = None
) -> Expression:
    """`load` gives an input in its working type. `faster` replaces functions of float32, and "round_to" a half."""
    op, dtype, *parts = formula
    if op == "load":
        return load(parts[0])
    if op == "constant":
        number = float(parts[0]) if "float" in dtype else int(parts[0])
        return splat(tirx.const(bool(number) if dtype == "bool" else number, working_type(dtype)), lanes)
    values = [expression(part, load, let, lanes, faster) for part in parts]
    values = [
        value if part[0] == "constant" or part[1] == "bool" else let(op, value)
        for part, value in zip(parts, values, strict=True)
    ]
    functions = {**_FUNCTIONS, **(faster if faster and working_type(dtype) == "float32" else {})}
    if op == "quantise":
        return _quantise(values[0], values[1], values[2], dtype)
    if op in _IN_STEPS:
        return _IN_STEPS[op](let, *values)
    if op != "cast":
        return functions[op](*values)
    if dtype == "bool":
        return tirx.Not(tirx.EQ(values[0], constant_like(0, values[0])))
    value = convert(_as_number(values[0]) if parts[0][1] == "bool" else values[0], working_type(dtype))
    if dtype in HALVES:
        return functions.get("round_to", lambda x, half: convert(convert(x, half), "float32"))(value, dtype)
    return value


def _quantise(x: Expression, scale: Expression, zero: Expression, dtype: str) -> Expression:
    limits = np.iinfo(dtype)
    lowest, highest = (splat(float(each), lanes_of(x)) for each in (limits.min, limits.max))
    shifted = tirx.nearbyint(tirx.Div(convert(x, "float32"), scale)) + convert(zero, "float32")
    return convert(convert(tirx.min(tirx.max(shifted, lowest), highest), "int32"), dtype)


def clamped(given: Expression, extent: int) -> Expression:
    """An index that may count from the end, or be out of range, as one that is safe to use."""
    forward = tirx.Select(given < 0, given + extent, given)
    return tirx.min(tirx.max(forward, constant_like(0, given)), constant_like(extent - 1, given))
