"""Converters for elementwise operators and reductions, with PyTorch's promotion of types."""

import functools
import math
from typing import Any

import numpy as np

from tilescout.graph.algebra import apply, broadcast, cast, reshape, widened
from tilescout.graph.aten.call import Call, converts, unless
from tilescout.graph.tensor import Tensor, constant
from tilescout.ir.dtypes import HALVES, TYPES, is_float, numpy_type
from tilescout.ir.sizes import Size

_UNARY = {
    name.lower(): name
    for name in (
        *("Abs", "Neg", "Relu", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sigmoid", "HardSwish"),
        *("Mish", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    )
}
_ROUNDINGS = {"floor": "floor", "ceil": "ceil", "round.default": "round"}
_BINARY = {"mul": "multiply", "div": "divide", "maximum": "maximum", "minimum": "minimum"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}


def as_type(value: Any, dtype: str) -> Tensor:
    """A tensor, a number or a Size."""
    return cast(value if isinstance(value, Tensor) else constant(value), dtype)


def _operands(dtype: str, *values: Any) -> list[Tensor]:
    """In the result's type. PyTorch keeps a number in float32, which matters if a half cannot come near it."""
    unless(dtype == "bool", "arithmetic on booleans")
    if dtype in HALVES and not all(_suits(each, dtype) for each in values):
        dtype = "float32"
    return [as_type(each, dtype) for each in values]


def _suits(value: Any, half: str) -> bool:
    if isinstance(value, Tensor) and (value.dtype == half or value.rank):
        return True
    if (number := value.scalar if isinstance(value, Tensor) else value) is None or isinstance(number, Size):
        return False
    return math.isclose(float(as_type(number, half).data), number, rel_tol=TYPES[half].epsilon)


@converts(*_UNARY)
def _unary(call: Call, x: Tensor) -> Tensor:
    return call.onnx(_UNARY[call.op], cast(x, call.dtype))


@converts(*_ROUNDINGS)
def _rounding(call: Call, x: Tensor) -> Tensor:
    return apply(call.op, x) if is_float(x.dtype) else x


@converts("rsqrt")
def _rsqrt(call: Call, x: Tensor) -> Tensor:
    return apply("divide", 1, apply("sqrt", widened(cast(x, call.dtype))))


@converts("silu")
def _silu(call: Call, x: Tensor) -> Tensor:
    return apply("silu", x)


@converts("gelu")
def _gelu(call: Call, x: Tensor, approximate: str) -> Tensor:
    return call.onnx("Gelu", x, approximate=approximate)


@converts("leaky_relu")
def _leaky_relu(call: Call, x: Tensor, slope: float) -> Tensor:
    return call.onnx("LeakyRelu", x, alpha=slope)


@converts("elu")
def _elu(call: Call, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = widened(x)
    curve = apply("multiply", apply("expm1", apply("multiply", x, input_scale)), alpha)
    return apply("multiply", apply("where", apply("less", x, 0), curve, x), scale)


@converts("clamp", "hardtanh", "clamp_min")
def _clamp(call: Call, *operands: Any) -> Tensor:
    return call.onnx("Clip", *(None if each is None else as_type(each, call.dtype) for each in operands))


@converts("mul", "div.Tensor", "div.Scalar", "maximum", "minimum")
def _binary(call: Call, first: Any, second: Any) -> Tensor:
    return apply(_BINARY[call.op], *_operands(call.dtype, first, second))


@converts("add", "sub")
def _add(call: Call, first: Any, second: Any, alpha: Any) -> Tensor:
    first, second, alpha = _operands(call.dtype, first, second, alpha)
    return apply("add" if call.op == "add" else "subtract", first, apply("multiply", second, alpha))


@converts("div.Tensor_mode", "div.Scalar_mode", "remainder", "fmod")
def _whole_division(call: Call, x: Any, divisor: Any, rounding: str | None = None) -> Tensor:
    unless(is_float(call.dtype) or isinstance(divisor, Tensor) or not divisor, "any divisor but a whole number")
    x, divisor = _operands(call.dtype, x, divisor)
    if call.op != "div":
        return apply("fmod" if call.op == "fmod" else "mod", x, divisor)
    rounded_up = apply("not", apply("equal", apply("mod", x, divisor), apply("fmod", x, divisor)))
    return apply("subtract", apply("divide", x, divisor), cast(rounded_up, x.dtype) if rounding == "floor" else 0)


@converts("pow")
def _power(call: Call, base: Any, exponent: Any) -> Tensor:
    base, exponent = _operands(call.dtype, base, exponent)
    return apply("sqrt", base) if exponent.scalar == 0.5 and not exponent.rank else call.onnx("Pow", base, exponent)


def _common_type(*values: Any) -> str:
    """The highest kind wins, and within it tensors with axes, then tensors without, and last numbers."""

    def standing(value: Any) -> tuple[int, int, str]:
        if isinstance(value, Tensor):
            return (value.dtype != "bool") + is_float(value.dtype), 1 + bool(value.rank), value.dtype
        return (2, 0, "float32") if isinstance(value, float) else (not isinstance(value, bool), 0, "int64")

    ranked = sorted(map(standing, values))
    types = {dtype for *rank, dtype in ranked if rank == list(ranked[-1][:2])}
    if types == set(HALVES):
        return "float32"
    return functools.reduce(np.promote_types, map(numpy_type, types)).name


@converts(*_COMPARISONS, "ne")
def _compare(call: Call, first: Any, second: Any) -> Tensor:
    dtype = _common_type(first, second)
    operands = [as_type(each, "uint8" if dtype == "bool" else dtype) for each in (first, second)]
    return apply("not", apply("equal", *operands)) if call.op == "ne" else call.onnx(_COMPARISONS[call.op], *operands)


@converts(*(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in _LOGIC))
def _logic(call: Call, *operands: Any) -> Tensor:
    unless(call.dtype != "bool", "logic on the bits of integers")
    return call.onnx(_LOGIC[call.op.partition("_")[2]], *(as_type(each, "bool") for each in operands))


@converts("isnan", "isinf")
def _classify(call: Call, x: Tensor) -> Tensor:
    return call.onnx("IsNaN" if call.op == "isnan" else "IsInf", x if is_float(x.dtype) else cast(x, "float32"))


@converts("where.self")
def _where(call: Call, condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return apply("where", cast(condition, "bool"), cast(first, call.dtype), cast(second, call.dtype))


@converts("_to_copy", "convert_element_type", "clone", "alias", "detach", "lift_fresh_copy")
def _same_values(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x


@converts("copy")
def _copy(call: Call, destination: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return broadcast(source, call.shape)


def _reduced(call: Call, op: str, x: Tensor, axes: Any, **attributes: Any) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    return reshape(call.onnx(op, x, axes=axes if x.rank else None, **attributes), call.shape)


@converts(*_REDUCTIONS, "max.default", "min.default")
def _reduce(call: Call, x: Tensor, *options: Any) -> Tensor:
    axes = next((each for each in options if isinstance(each, list)), None)
    return _reduced(call, _REDUCTIONS.get(call.op) or _REDUCTIONS[f"a{call.op}"], cast(x, call.dtype), axes)


@converts("any")
def _any(call: Call, x: Tensor, axes: Any = None, keepdim: bool = False) -> Tensor:
    return _reduced(call, "ReduceMax", cast(x, "bool"), axes, noop_with_empty_axes=axes == [])


@converts("linalg_vector_norm")
def _norm(call: Call, x: Tensor, order: float, axes: Any, *_: Any) -> Tensor:
    unless(order not in (1, 2), f"a norm of order {order}")
    return _reduced(call, f"ReduceL{order:.0f}", cast(x, call.dtype), axes)


@converts("var.correction")
def _variance(call: Call, x: Tensor, axes: Any, correction: float | None, keepdim: bool) -> Tensor:
    mean = call.onnx("ReduceMean", x := widened(x), axes=axes)
    count = x.size // mean.size - (1 if correction is None else correction)
    squares = _reduced(call, "ReduceSumSquare", apply("subtract", x, mean), axes)
    return apply("divide", squares, apply("relu", as_type(count, x.dtype)))


@converts("argmax", "argmin")
def _index_of_extreme(call: Call, x: Tensor, axis: int | None, keepdim: bool) -> Tensor:
    rows = reshape(x, (x.size,)) if axis is None else x
    return reshape(call.onnx(f"Arg{call.op[-3:].title()}", rows, axis=axis or 0), call.shape)


@converts("max.dim", "min.dim")
def _extreme_and_index(call: Call, x: Tensor, axis: int, keepdim: bool) -> list[Tensor]:
    return [_reduced(call, f"Reduce{call.op.title()}", x, axis), _index_of_extreme(call, x, axis, keepdim)]


@converts("cumsum")
def _cumulative_sum(call: Call, x: Tensor, axis: int, dtype: Any) -> Tensor:
    x = cast(x, call.dtype)
    return constant(np.cumsum(widened(x).data, axis)) if x.known else call.onnx("CumSum", x, axis)
