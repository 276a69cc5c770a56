"""Converters for elementwise operators."""

import functools
import math

from tilescout.graph import algebra
from tilescout.graph.algebra import along, apply, cast
from tilescout.graph.codes import to_float8
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.onnx.reader import dtype_of
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOAT8S, FLOATS, is_float, is_integer

_PLAIN = {
    "Sub": "subtract",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Where": "where",
    **{name: name.lower() for name in ("Abs", "Relu", "Not", "And", "Or")},
}
_OF_FLOATS = (
    *("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Sigmoid", "Softplus", "HardSwish", "Floor", "Ceil", "Round"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_REPEATED = {"Add": "add", "Sum": "add", "Mean": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}


@converts(*_PLAIN)
def _plain(node: Node) -> Tensor:
    return apply(_PLAIN[node.op], *node.inputs)


@converts(*_OF_FLOATS)
def _of_floats(node: Node) -> Tensor:
    return cast(apply(node.op.lower(), _as_float(node[0], "float32")), node[0].dtype)


@converts("Shrink")
def _shrink(node: Node) -> Tensor:
    x, bias, edge = _as_float(node[0], "float64"), node.get("bias", 0), node.get("lambd", 0.5)
    above = apply("where", apply("less", edge, x), apply("subtract", x, bias), 0)
    return cast(apply("where", apply("less", x, -edge), apply("add", x, bias), above), node[0].dtype)


def _as_float(x: Tensor, dtype: str) -> Tensor:
    return x if is_float(x.dtype) else cast(x, dtype)


@converts(*_REPEATED)
def _repeated(node: Node) -> Tensor:
    inputs = map(algebra.widened, node.inputs) if node.op == "Mean" else node.inputs
    result = functools.reduce(functools.partial(apply, _REPEATED[node.op]), inputs)
    return cast(apply("divide", result, len(node.inputs)), node[0].dtype) if node.op == "Mean" else result


@converts("Mod")
def _mod(node: Node) -> Tensor:
    return apply("fmod" if node.get("fmod") else "mod", *node.inputs)


@converts("BitShift")
def _shift(node: Node) -> Tensor:
    return apply({"LEFT": "shift_left", "RIGHT": "shift_right"}[node.get("direction")], *node.inputs)


@converts("Xor")
def _xor(node: Node) -> Tensor:
    return apply("not", apply("equal", *node.inputs))


@converts("Sign")
def _sign(node: Node) -> Tensor:
    x = node[0]
    rest = x if x.dtype.startswith("u") else apply("where", apply("less", x, 0), -1, x)
    return apply("minimum", apply("ceil", rest) if is_float(x.dtype) else rest, 1)


@converts("Greater", "GreaterOrEqual")
def _greater(node: Node) -> Tensor:
    return apply("less" if node.op == "Greater" else "less_equal", node[1], node[0])


@converts("IsNaN")
def _is_nan(node: Node) -> Tensor:
    return is_nan(node[0])


def is_nan(x: Tensor) -> Tensor:
    return apply("not", apply("equal", x, x))


@converts("IsInf")
def _is_infinite(node: Node) -> Tensor:
    # Nothing equals NaN, which therefore stands for a side that is not asked about.
    sides = (("detect_negative", -math.inf), ("detect_positive", math.inf))
    return apply("or", *(apply("equal", node[0], value if node.get(name, 1) else math.nan) for name, value in sides))


@converts("Neg")
def _negate(node: Node) -> Tensor:
    return apply("multiply", node[0], -1)


@converts("Reciprocal")
def _reciprocal(node: Node) -> Tensor:
    return apply("divide", 1, node[0])


@converts("Cast", "CastLike")
def _cast(node: Node) -> Tensor:
    dtype = dtype_of(node.get("to")) if node.op == "Cast" else node[1].dtype
    return to_float8(node[0], dtype, node.get("saturate", 1)) if dtype in FLOAT8S else cast(node[0], dtype)


@converts("Pow")
def _power(node: Node) -> Tensor:
    x, exponent = node.inputs
    if exponent.scalar in (2, 3, 4) and exponent.rank <= x.rank:
        return functools.reduce(functools.partial(apply, "multiply"), [x] * int(exponent.scalar))
    whole = is_integer(exponent.dtype) or float(exponent.scalar or 0.5).is_integer()
    if is_integer(x.dtype) and whole:
        working = x.dtype if x.dtype == exponent.dtype else "int64"
    else:
        # float32 would round a large whole exponent, and with it the sign of a negative base's power.
        narrow = is_float(exponent.dtype) or abs(exponent.scalar or math.inf) <= 2**24
        working = "float32" if narrow and x.dtype in FLOATS and exponent.dtype != "float64" else "float64"
    return cast(apply("power", cast(x, working), cast(exponent, working)), x.dtype)


@converts("Clip")
def _clip(node: Node) -> Tensor:
    x, (lowest, highest) = node[0], (node[number] or node.get(name) for number, name in ((1, "min"), (2, "max")))
    if lowest is not None:
        x = apply("relu", x) if getattr(lowest, "scalar", lowest) == 0 else apply("maximum", x, lowest)
    return x if highest is None else apply("minimum", x, highest)


@converts("LeakyRelu", "PRelu")
def _leaky_relu(node: Node) -> Tensor:
    x, slope = node[0], node[1] or node.get("alpha", 0.01)
    # Before opset 7 a vector of slopes ran along the channels.
    if node.op == "PRelu" and node.opset < 7 and slope.shape == x.shape[1:2]:
        slope = along(slope, 1, x.rank)
    return apply("where", apply("less", x, 0), apply("multiply", x, slope), x)


@converts("Elu", "Selu", "Celu")
def _elu(node: Node) -> Tensor:
    x, selu = node[0], node.op == "Selu"
    alpha, gamma = node.get("alpha", 1.6732632423543772 if selu else 1), node.get("gamma", 1.0507009873554805)
    curve = apply("multiply", apply("expm1", apply("divide", x, alpha) if node.op == "Celu" else x), alpha)
    return apply("multiply", apply("where", apply("less", x, 0), curve, x), gamma if selu else 1)


@converts("Mish")
def _mish(node: Node) -> Tensor:
    return apply("multiply", node[0], apply("tanh", apply("softplus", node[0])))


@converts("HardSigmoid")
def _hard_sigmoid(node: Node) -> Tensor:
    line = apply("add", apply("multiply", node[0], node.get("alpha", 0.2)), node.get("beta", 0.5))
    return apply("minimum", apply("relu", line), 1)


@converts("Gelu")
def _gelu(node: Node) -> Tensor:
    return apply("gelu" if node.get("approximate", "none") == "none" else "gelu_tanh", node[0])
