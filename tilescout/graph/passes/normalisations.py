"""Recognise norms and softmaxes that are spelt out in small operators, and fold what follows one into it.

Exporters cast between halves and float32 at any step, so the patterns look through those casts.
"""

import math

import numpy as np

from tilescout.graph.algebra import apply, broadcast, cast, reshape
from tilescout.graph.kernels import normalised, operands_of, revised, unwidened
from tilescout.graph.passes.patterns import operand_orders, split_scale
from tilescout.graph.tensor import Tensor, is_ranged
from tilescout.ir.dtypes import FLOATS
from tilescout.ops.normalisations import LayerNorm, RmsNorm, Softmax

_FLOATS = (*FLOATS, "float64")


def spelt_norm(tensor: Tensor) -> Tensor | None:
    """y / sqrt(mean(y * y) + epsilon) over the last axes. It is a LayerNorm of x if y is x - mean(x)."""
    # PyTorch's older exporter takes a norm of halves through float64.
    for y, radicand in _over_roots(tensor.inputs[0] if _is_from_doubles(tensor) else tensor):
        with_epsilon = [(each, epsilon.scalar) for each, epsilon in operand_orders(radicand, "add")]
        for variance, epsilon in [*with_epsilon, (radicand, 0.0)]:
            square, axis = _reduced(variance, "mean")
            if epsilon is None or square is None or square.op != "multiply" or square.shape != tensor.shape:
                continue
            if all(_bare(each) is _bare(y) for each in square.inputs):
                x = _less_its_own(y, "mean", axis)
                source = x or (_bare(y) if y.dtype == "float64" else y)
                return normalised(LayerNorm if x else RmsNorm, source, axis, tensor.dtype, epsilon)
    return None


def spelt_softmax(tensor: Tensor) -> Tensor | None:
    """exp(y) / sum(exp(y)) over the last axis, where y is usually x - max(x)."""
    for numerator, divisor in _quotients(tensor):
        terms, axis = _reduced(divisor, "sum")
        if terms is _bare(numerator) and terms.op == "exp" and terms.shape == tensor.shape and axis == tensor.rank - 1:
            y = terms.inputs[0]
            return normalised(Softmax, _less_its_own(y, "max", axis) or y, axis, tensor.dtype)
    return None


def absorbed(producer: Tensor, tensor: Tensor, other: Tensor | None) -> Tensor | None:
    """A cast, or a product or sum with `other`, of a normalisation as that normalisation with other operands."""
    vectors = {name: operands_of(producer)[name] for name in producer["work"].vectors}
    if tensor.op == "cast" and producer.dtype == "float32" and tensor.dtype in FLOATS:
        narrow = {name: found for name, each in vectors.items() if (found := _exactly(each, tensor.dtype))}
        return revised(producer, {"out_dtype": tensor.dtype}, **narrow) if len(narrow) == len(vectors) else None
    if other is None or {"multiply": "weight", "add": "bias"}.get(tensor.op) not in vectors:
        return None
    shape = vectors["weight"].shape
    if other.size != 1 and (other.size, other.shape[-len(shape) :]) != (math.prod(shape), shape):
        return None
    operand = broadcast(reshape(other, shape if other.size != 1 else ()), shape)
    if tensor.op == "add":
        changed = {"bias": operand if _is_all(vectors["bias"], 0) else apply("add", vectors["bias"], operand)}
    else:
        scaled = {name: each for name, each in vectors.items() if name == "weight" or not _is_all(each, 0)}
        changed = {name: operand if _is_all(x, 1) else apply("multiply", x, operand) for name, x in scaled.items()}
    # A factor distributes over a sum only while the terms stay finite: inf - inf is NaN.
    finite = all(not each.known or np.isfinite(each.data).all() for each in changed.values())
    return revised(producer, {}, **changed) if finite else None


def _bare(tensor: Tensor) -> Tensor:
    while tensor.op == "cast" and tensor.dtype in _FLOATS and tensor.inputs[0].dtype in _FLOATS:
        tensor = tensor.inputs[0]
    return tensor


def _is_from_doubles(tensor: Tensor) -> bool:
    return tensor.op == "cast" and tensor.inputs[0].dtype == "float64"


def _quotients(tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each way to read a float tensor as a / b, or as a * (1 / b)."""
    if tensor.dtype not in _FLOATS:
        return []
    pairs = [(each, _bare(factor)) for each, factor in operand_orders(tensor, "multiply")]
    found = [(each, x.inputs[1]) for each, x in pairs if x.op == "divide" and x.inputs[0].scalar == 1]
    return [(a, _bare(b)) for a, b in (*found, *operand_orders(tensor, "divide")[:1])]


def _over_roots(tensor: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each way to read a float tensor as a / sqrt(b), or as a * b**-0.5."""
    found = [(each, root.inputs[0]) for each, root in _quotients(tensor) if root.op == "sqrt"]
    for each, factor in operand_orders(tensor, "multiply") if tensor.dtype in _FLOATS else ():
        if (power := _bare(factor)).op == "power" and power.inputs[1].scalar == -0.5:
            found.append((each, power.inputs[0]))
    return [(a, _bare(b)) for a, b in found]


def _reduced(tensor: Tensor, kind: str) -> tuple[Tensor | None, int]:
    """The operand and the first axis, if it is this reduction over the last axes. A mean may be a scaled sum."""
    total, factor = split_scale(_bare(tensor))
    total = _bare(total)
    if total.op != "reduce" or total["last"] != total.rank - 1 or total.dtype not in _FLOATS:
        return None, 0
    x, axis = total.inputs[0], total["first"]
    scaled_sum = (total["kind"], kind) == ("sum", "mean") and not is_ranged(x.shape[axis:])
    averages = scaled_sum and math.isclose(factor * math.prod(x.shape[axis:]), 1, rel_tol=1e-6)
    return (_bare(x), axis) if averages or (total["kind"], factor) == (kind, 1) else (None, 0)


def _less_its_own(tensor: Tensor, kind: str, axis: int) -> Tensor | None:
    """The x of x - mean(x), or of another reduction of x."""
    if (difference := _bare(tensor)).op != "subtract":
        return None
    x, statistic = difference.inputs
    own = _reduced(statistic, kind) == (_bare(x), axis) and x.shape == tensor.shape
    return (_bare(x) if x.dtype == "float64" else x) if own else None


def _exactly(vector: Tensor, dtype: str) -> Tensor | None:
    """In a narrower type, if that loses nothing."""
    if vector.known:
        narrow = cast(vector, dtype)
        return narrow if np.array_equal(narrow.data.astype(np.float32), vector.data) else None
    return unwidened(vector) if unwidened(vector).dtype == dtype else None


def _is_all(tensor: Tensor, value: float) -> bool:
    return tensor.known and bool((tensor.data == value).all())
