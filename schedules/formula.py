"""An elementwise formula as a TensorIR expression, on scalars or on vectors."""

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np
from tvm import tirx

from tilescout.intrinsics.vector import Expression, Let, constant_like, convert, lanes_of, splat
from tilescout.ops.layers import Formula

Functions = Mapping[str, Callable[..., Expression]]
HALVES = ("float16", "bfloat16")
# How each kind of reduction combines two values, and what it starts from.
REDUCTIONS: dict[str, tuple[Callable[[Expression, Expression], Expression], float]] = {
    "sum": (operator.add, 0.0),
    "mean": (operator.add, 0.0),
    "max": (tirx.max, -math.inf),
    "min": (tirx.min, math.inf),
}


def working_type(dtype: str) -> str:
    """Halves are computed as float32, and rounded when they are stored or cast to."""
    return "float32" if dtype in HALVES else dtype


def _is_float(value: Expression) -> bool:
    return "float" in str(value.ty.dtype)


def _divide(first: Expression, second: Expression) -> Expression:
    if _is_float(first):
        return first / second
    # x86 traps on a division by zero, and on the lowest integer over -1.
    zero, one = constant_like(0, second), constant_like(1, second)
    quotient = tirx.truncdiv(first, tirx.Select(tirx.LE(tirx.max(second, zero - second), one), one, second))
    if str(first.ty.dtype).startswith("u"):
        return tirx.truncdiv(first, tirx.max(second, one))
    return tirx.Select(tirx.EQ(second, zero - one), zero - first, quotient)


def _keeping_nan(pick: Callable[..., Expression]) -> Callable[..., Expression]:
    """TVM's max and min give their second operand when either is NaN."""

    def choose(first: Expression, second: Expression) -> Expression:
        chosen = pick(second, first)
        return tirx.Select(tirx.isnan(second), second, chosen) if _is_float(first) else chosen

    return choose


_FUNCTIONS: Functions = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "maximum": _keeping_nan(tirx.max),
    "minimum": _keeping_nan(tirx.min),
    "power": tirx.power,
    "abs": lambda x: tirx.abs(x) if _is_float(x) else tirx.Select(x < constant_like(0, x), constant_like(0, x) - x, x),
    "sqrt": tirx.sqrt,
    "exp": tirx.exp,
    "log": tirx.log,
    "sin": tirx.sin,
    "cos": tirx.cos,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": tirx.nearbyint,
    "tanh": tirx.tanh,
    "erf": tirx.erf,
    "sigmoid": lambda x: constant_like(1, x) / (constant_like(1, x) + tirx.exp(constant_like(0, x) - x)),
    "relu": lambda x: tirx.max(constant_like(0, x), x),
    "gelu": lambda x: x * 0.5 * (1 + tirx.erf(x * math.sqrt(0.5))),
    "where": tirx.Select,
    "equal": tirx.EQ,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "not": tirx.Not,
    "and": tirx.And,
    "or": tirx.Or,
    "dequantise": lambda x, scale, zero: convert(convert(x, "int32") - convert(zero, "int32"), "float32") * scale,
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
    if op != "cast":
        return functions[op](*values)
    if dtype == "bool":
        return tirx.Not(tirx.EQ(values[0], constant_like(0, values[0])))
    value = values[0]
    if parts[0][1] == "bool":
        value = tirx.Select(value, splat(1, lanes, "int32"), splat(0, lanes, "int32"))
    value = convert(value, working_type(dtype))
    if dtype in HALVES:
        return functions.get("round_to", lambda x, half: convert(convert(x, half), "float32"))(value, dtype)
    return value


def _quantise(x: Expression, scale: Expression, zero: Expression, dtype: str) -> Expression:
    limits = np.iinfo(dtype)
    lowest, highest = (splat(float(each), lanes_of(x)) for each in (limits.min, limits.max))
    shifted = tirx.nearbyint(convert(x, "float32") / scale) + convert(zero, "float32")
    return convert(convert(tirx.min(tirx.max(shifted, lowest), highest), "int32"), dtype)


def clamped(given: Expression, extent: int) -> Expression:
    """An index that may count from the end, or be out of range, as one that is safe to use."""
    forward = tirx.Select(given < 0, given + extent, given)
    return tirx.min(tirx.max(forward, constant_like(0, given)), constant_like(extent - 1, given))
