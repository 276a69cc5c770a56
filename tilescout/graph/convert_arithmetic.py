"""Converters for elementwise operators, normalisations and reductions."""

import functools
import math

from tilescout.graph import algebra
from tilescout.graph.algebra import along, apply, cast, reshape
from tilescout.graph.node import FLOATS, Node, axis_of, converts, require
from tilescout.graph.reader import dtype_of
from tilescout.graph.tensor import Tensor, constant
from tilescout.ops import layers

_PLAIN = {
    "Sub": "subtract",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Where": "where",
    **{name: name.lower() for name in ("Abs", "Sqrt", "Exp", "Tanh", "Erf", "Sigmoid", "Relu", "Not", "And", "Or")},
    **{name: name.lower() for name in ("Log", "Sin", "Cos", "Floor", "Ceil", "Round")},
}
_REPEATED = {"Add": "add", "Sum": "add", "Mean": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum"}
_REDUCTIONS = {
    **{f"Reduce{kind.title()}": kind for kind in ("sum", "mean", "max", "min")},
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
}


@converts(*_PLAIN)
def _plain(node: Node) -> Tensor:
    return apply(_PLAIN[node.op], *node.inputs)


@converts(*_REPEATED)
def _repeated(node: Node) -> Tensor:
    # Before opset 7 an attribute could place the second operand anywhere.
    require("axis" not in node.attributes)
    result = functools.reduce(functools.partial(apply, _REPEATED[node.op]), node.inputs)
    return apply("divide", result, len(node.inputs)) if node.op == "Mean" else result


@converts("Greater", "GreaterOrEqual")
def _greater(node: Node) -> Tensor:
    return apply("less" if node.op == "Greater" else "less_equal", node[1], node[0])


@converts("IsNaN")
def _is_nan(node: Node) -> Tensor:
    return apply("not", apply("equal", node[0], node[0]))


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
    return cast(node[0], dtype_of(node.get("to")) if node.op == "Cast" else node[1].dtype)


@converts("Pow")
def _power(node: Node) -> Tensor:
    x, exponent = node.inputs
    if exponent.scalar in (2, 3, 4) and exponent.rank <= x.rank:
        return functools.reduce(functools.partial(apply, "multiply"), [x] * int(exponent.scalar))
    working = x.dtype if x.dtype in FLOATS else "float64"
    return cast(apply("power", cast(x, working), cast(exponent, working)), x.dtype)


@converts("Clip")
def _clip(node: Node) -> Tensor:
    x, (lowest, highest) = node[0], (node[number] or node.get(name) for number, name in ((1, "min"), (2, "max")))
    if lowest is not None:
        x = apply("relu", x) if getattr(lowest, "scalar", lowest) == 0 else apply("maximum", x, lowest)
    return x if highest is None else apply("minimum", x, highest)


@converts("LeakyRelu", "PRelu")
def _leaky_relu(node: Node) -> Tensor:
    x = node[0]
    return apply("where", apply("less", x, 0), apply("multiply", x, node[1] or node.get("alpha", 0.01)), x)


@converts("HardSigmoid", "HardSwish")
def _hard_sigmoid(node: Node) -> Tensor:
    x, swish = node[0], node.op == "HardSwish"
    line = apply("add", apply("multiply", x, node.get("alpha", 1 / 6 if swish else 0.2)), node.get("beta", 0.5))
    gate = apply("minimum", apply("relu", line), 1)
    return apply("multiply", x, gate) if swish else gate


@converts("Gelu")
def _gelu(node: Node) -> Tensor:
    x = node[0]
    if node.get("approximate", "none") == "none":
        return apply("gelu", x)
    cubic = apply("multiply", x, apply("add", apply("multiply", apply("multiply", x, x), 0.044715), 1))
    # (1 + tanh(y)) / 2 is sigmoid(2y).
    return apply("multiply", x, apply("sigmoid", apply("multiply", cubic, 2 * math.sqrt(2 / math.pi))))


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    if node.get("training_mode") or any(node.wanted[1:]):
        raise ValueError("training mode is unsupported")
    x = node[0]
    scale, shift, mean, variance = (cast(along(each, 1, x.rank), "float64") for each in node.inputs[1:])
    factor = apply("divide", scale, apply("sqrt", apply("add", variance, node.get("epsilon", 1e-5))))
    offset = apply("subtract", shift, apply("multiply", mean, factor))
    return apply("add", apply("multiply", x, cast(factor, x.dtype)), cast(offset, x.dtype))


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> list[Tensor]:
    require(node[0].dtype in FLOATS)
    x, epsilon = cast(node[0], "float32"), node.get("epsilon", 1e-5)
    axes = range(axis_of(node.get("axis", -1), x.rank), x.rank)
    result = apply("multiply", layer_norm(x, axes[0], epsilon), cast(node[1], "float32"))
    result = result if node[2] is None else apply("add", result, cast(node[2], "float32"))
    mean = algebra.reduce("mean", x, axes)
    centred = apply("subtract", x, mean)
    variance = algebra.reduce("mean", apply("multiply", centred, centred), axes)
    return [cast(result, node[0].dtype), mean, apply("divide", 1, apply("sqrt", apply("add", variance, epsilon)))]


@converts("InstanceNormalization")
def _instance_normalization(node: Node) -> Tensor:
    require(node[0].dtype in FLOATS)
    x = cast(node[0], "float32")
    scale, shift = (cast(along(each, 1, x.rank), "float32") for each in node.inputs[1:])
    normal = layer_norm(x, 2, node.get("epsilon", 1e-5))
    return cast(apply("add", apply("multiply", normal, scale), shift), node[0].dtype)


def layer_norm(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """With a scale of one and no shift. Those that follow are folded in later."""
    layer = layers.LayerNorm(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]), epsilon)
    scale, shift = (algebra.broadcast(constant(value, "float32"), x.shape[axis:]) for value in (1, 0))
    return Tensor("layer", (x, scale, shift), x.shape, x.dtype, {"layer": layer})


@converts("Softmax")
def _softmax(node: Node) -> Tensor:
    x = node[0]
    require(x.dtype in FLOATS)
    axis = axis_of(node.get("axis", -1 if node.opset >= 13 else 1), x.rank)
    # Before opset 13 it ran over all the axes from `axis` on.
    if node.opset < 13:
        return reshape(softmax(reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))), x.shape)
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return algebra.transpose(softmax(algebra.transpose(x, order)), [order.index(each) for each in range(x.rank)])


def softmax(x: Tensor) -> Tensor:
    """Over the last axis."""
    layer = layers.Softmax(math.prod(x.shape[:-1]), x.shape[-1])
    return cast(Tensor("layer", (cast(x, "float32"),), x.shape, "float32", {"layer": layer}), x.dtype)


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x = node[0]
    given = range(2, x.rank) if node.op.startswith("Global") else node.numbers(1, "axes")
    if not given and node.get("noop_with_empty_axes"):
        return x
    require(x.dtype in FLOATS and x.size)
    axes = {axis_of(axis, x.rank) for axis in given or range(x.rank)}
    result = cast(algebra.reduce(_REDUCTIONS[node.op], cast(x, "float32"), list(axes)), x.dtype)
    kept = [size for axis, size in enumerate(result.shape) if axis not in axes]
    return result if node.get("keepdims", 1) else reshape(result, kept)
