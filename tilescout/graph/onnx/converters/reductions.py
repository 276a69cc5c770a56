"""Converters for reductions, softmaxes and normalisations.

ONNX defines many of these by formulas that overflow or cancel, so they are written out here in stable forms. Halves
are computed in float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilescout.graph import algebra
from tilescout.graph.algebra import along, apply, cast, reduce, reshape, widened
from tilescout.graph.kernels import normalised
from tilescout.graph.onnx.converters.arithmetic import is_nan
from tilescout.graph.onnx.node import Node, axis_of, converts
from tilescout.graph.tensor import Tensor, filled
from tilescout.ir.dtypes import TYPES, is_float
from tilescout.ops.normalisations import LayerNorm, RmsNorm, Softmax

Axes = Sequence[int]


def _floats(x: Tensor) -> Tensor:
    return widened(x) if is_float(x.dtype) else cast(x, "float64")


def _extreme(kind: str, x: Tensor, axes: Axes) -> Tensor:
    result = reduce(kind, widened(x), axes)
    # Of no elements it is the limit of x's own type.
    return filled(result.shape, TYPES[x.dtype].limits[kind == "min"], x.dtype) if x.empty else result


def _mean(x: Tensor, axes: Axes) -> Tensor:
    """The sum of integers may overflow where their mean does not. The mean is rounded towards zero."""
    if is_float(x.dtype):
        return reduce("mean", widened(x), axes)
    count = math.prod(x.shape[axis] for axis in axes)
    if TYPES[x.dtype].bits < 64:
        return apply("divide", reduce("sum", cast(x, "int64"), axes), count)
    quotient, rest = (reduce("sum", apply(op, x, count), axes) for op in ("divide", "fmod"))
    quotient, rest = apply("add", quotient, apply("divide", rest, count)), apply("fmod", rest, count)
    # A remainder of the other sign takes the mean a fraction nearer to zero.
    up, down = (
        cast(apply("and", apply("less", negative, 0), apply("less", 0, positive)), x.dtype)
        for negative, positive in ((quotient, rest), (rest, quotient))
    )
    return apply("subtract", apply("add", quotient, up), down)


def _norm(x: Tensor, axes: Axes, order: float = 2) -> Tensor:
    if order == 2 and axes:
        return reduce("norm", _floats(x), axes)
    if order == 1 or not axes:
        return reduce("sum", apply("abs", widened(x)), axes)
    powers = apply("power", apply("abs", cast(x, "float64")), order)
    return apply("power", reduce("sum", powers, axes), 1 / order)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    row_max = reduce("max", x := _floats(x), axes)
    shift = apply("where", apply("less", apply("abs", row_max), math.inf), row_max, 0)
    return apply("add", apply("log", reduce("sum", apply("exp", apply("subtract", x, shift)), axes)), shift)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: reduce("sum", widened(x), axes),
    "ReduceProd": lambda x, axes: reduce("prod", widened(x), axes),
    "ReduceSumSquare": lambda x, axes: reduce("sum", apply("multiply", *[widened(x)] * 2), axes),
    "ReduceLogSum": lambda x, axes: apply("log", reduce("sum", _floats(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceL1": partial(_norm, order=1),
    "ReduceL2": _norm,
    "ReduceMin": partial(_extreme, "min"),
    **dict.fromkeys(("ReduceMax", "GlobalMaxPool"), partial(_extreme, "max")),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), _mean),
}


@converts(*_REDUCTIONS)
def _reduce(node: Node) -> Tensor:
    x = node[0]
    given = range(2, x.rank) if node.op.startswith("Global") else node.numbers(1, "axes")
    given = given or (() if node.get("noop_with_empty_axes") else range(x.rank))
    axes = sorted({axis_of(axis, x.rank) for axis in given})
    return _kept(node, cast(_REDUCTIONS[node.op](x, axes), x.dtype), axes)


@converts("GlobalLpPool")
def _global_lp_pool(node: Node) -> Tensor:
    return cast(_norm(node[0], range(2, node[0].rank), node.get("p", 2)), node[0].dtype)


@converts("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Tensor:
    axis = axis_of(node.get("axis", 0), node[0].rank)
    index = _index_of(node.op[3:].lower(), node[0], axis, node.get("select_last_index"))
    return _kept(node, cast(index, "int64"), [axis])


def _index_of(kind: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where the max or the min is. A NaN counts as either."""
    if not x.shape[axis]:
        raise ValueError(f"an empty axis has no {kind}imum")
    x = widened(x)
    found = apply("equal", x, reduce(kind, x, [axis]))
    found = apply("or", found, is_nan(x)) if is_float(x.dtype) else found
    indices = apply("where", found, algebra.positions(x.shape, axis, "int32"), 0 if last else x.shape[axis])
    return reduce("max" if last else "min", indices, [axis])


def _kept(node: Node, result: Tensor, axes: Axes) -> Tensor:
    kept = [size for axis, size in enumerate(result.shape) if axis not in axes]
    return result if node.get("keepdims", 1) else reshape(result, kept)


def softmax(x: Tensor) -> Tensor:
    """Over the last axis. A row of nothing but -inf gives zeros."""
    if result := normalised(Softmax, x, x.rank - 1, x.dtype):
        return result
    row_max = apply("maximum", reduce("max", x, [x.rank - 1]), -math.nextafter(math.inf, 0))
    weights = apply("exp", apply("subtract", x, row_max))
    return apply("divide", weights, apply("maximum", reduce("sum", weights, [x.rank - 1]), 1))


def _softmax(x: Tensor, axis: int) -> Tensor:
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return algebra.transpose(softmax(algebra.transpose(x, order)), [order.index(each) for each in range(x.rank)])


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The maximum's own weight of 1 stays out of the sum, which would otherwise round the small weights away."""
    x = widened(x)
    row_max = reduce("max", x, [axis])
    below = apply("subtract", x, row_max)
    at_max = cast(apply("equal", below, 0), x.dtype)
    rest = reduce("sum", apply("subtract", apply("exp", below), at_max), [axis])
    ties = apply("subtract", reduce("sum", at_max, [axis]), 1)
    return apply("subtract", below, apply("log1p", apply("add", rest, ties)))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return apply("equal", algebra.positions(x.shape, axis, "int32"), _index_of("max", x, axis))


_ALONG_AN_AXIS = {"Softmax": _softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}


@converts(*_ALONG_AN_AXIS)
def _along_an_axis(node: Node) -> Tensor:
    x = node[0]
    axis = axis_of(node.get("axis", -1 if node.opset >= 13 else 1), x.rank)
    # Before opset 13 they ran over all the axes from `axis` on.
    rows = x if node.opset >= 13 else reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return x if x.empty else reshape(cast(_ALONG_AN_AXIS[node.op](rows, axis), x.dtype), x.shape)


@converts("BatchNormalization")
def _batch_norm(node: Node) -> Tensor:
    if node.get("training_mode") or any(node.wanted[1:]):
        raise ValueError("training mode is unsupported")
    x = node[0]
    # Before opset 9 each pixel could have statistics of its own.
    shape = along(node[1], 1, x.rank).shape if node.get("spatial", 1) else x.shape[1:]
    scale, shift, mean, variance = (cast(reshape(each, shape), "float64") for each in node.inputs[1:])
    factor = apply("divide", scale, apply("sqrt", apply("add", variance, node.get("epsilon", 1e-5))))
    offset = apply("subtract", shift, apply("multiply", mean, factor))
    return cast(_affine(widened(x), factor, offset), x.dtype)


@converts("LayerNormalization")
def _layer_normalization(node: Node) -> list[Tensor]:
    x, epsilon = widened(node[0]), node.get("epsilon", 1e-5)
    axes = range(axis_of(node.get("axis", -1), x.rank), x.rank)
    result = _affine(layer_norm(x, axes[0], epsilon), node[1], node[2])
    mean, _, variance = _moments(x, axes)
    factor = apply("divide", 1, apply("sqrt", apply("add", variance, epsilon)))
    return [cast(result, node[0].dtype), cast(mean, "float32"), cast(factor, "float32")]


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(node: Node) -> list[Tensor]:
    x, epsilon = widened(node[0]), node.get("epsilon", 1e-5)
    axes = range(axis_of(node.get("axis", -1), x.rank), x.rank)
    root = apply("sqrt", apply("add", reduce("mean", apply("multiply", x, x), axes), epsilon))
    normal = normalised(RmsNorm, x, axes[0], x.dtype, epsilon) or apply("divide", x, root)
    weight = widened(node[1])
    return [
        cast(_affine(cast(normal, weight.dtype), weight, None), node[1].dtype),
        cast(apply("divide", 1, root), "float32"),
    ]


@converts("InstanceNormalization", "GroupNormalization")
def _group_normalization(node: Node) -> Tensor:
    x = widened(node[0])
    if x.empty:
        return node[0]
    (images, channels, *_), groups = x.shape, node.get("num_groups", x.shape[1])
    grouped = reshape(x, (images, groups, channels // groups, math.prod(x.shape[2:])))
    # Before opset 21 the scale and the shift had a value for each group, and not for each channel.
    count = node[1].size
    spread = (algebra.broadcast(reshape(each, (count, 1)), (count, channels // count)) for each in node.inputs[1:])
    scale, shift = (along(each, 1, x.rank) for each in spread)
    normal = reshape(layer_norm(grouped, 2, node.get("epsilon", 1e-5)), x.shape)
    return cast(_affine(normal, scale, shift), node[0].dtype)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(node: Node) -> Tensor:
    x = widened(node[0])
    _, centred, variance = _moments(x, [axis_of(axis, x.rank) for axis in node.get("axes", (0, 2, 3)) or range(x.rank)])
    deviation = apply("add", apply("sqrt", variance), node.get("epsilon", 1e-9))
    return cast(apply("divide", centred, deviation), node[0].dtype)


@converts("LpNormalization")
def _lp_normalization(node: Node) -> Tensor:
    x = widened(node[0])
    norm = _norm(x, [axis_of(node.get("axis", -1), x.rank)], node.get("p", 2))
    return cast(apply("divide", x, apply("where", apply("equal", norm, 0), 1, norm)), node[0].dtype)


def layer_norm(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """With a weight of one and no bias."""
    if result := normalised(LayerNorm, x, axis, x.dtype, epsilon):
        return result
    _, centred, variance = _moments(x, range(axis, x.rank))
    return apply("divide", centred, apply("sqrt", apply("add", variance, epsilon)))


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, x less it, and the variance."""
    mean = reduce("mean", x, axes)
    centred = apply("subtract", x, mean)
    return mean, centred, reduce("mean", apply("multiply", centred, centred), axes)


def _affine(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    scaled = apply("multiply", x, cast(scale, x.dtype))
    return scaled if shift is None else apply("add", scaled, cast(shift, x.dtype))
