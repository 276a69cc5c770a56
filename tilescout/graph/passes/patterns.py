"""Recognise what exporters spell out in small operators. Each rule gives an equal tensor, or None."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.graph import algebra
from tilescout.graph.algebra import apply, broadcast, cast, reshape, with_rank
from tilescout.graph.kernels import integer_product, matmul, revised
from tilescout.graph.onnx.converters.attention import SWAP_HEADS, attention
from tilescout.graph.onnx.converters.products import convolve
from tilescout.graph.onnx.converters.reductions import layer_norm
from tilescout.graph.onnx.node import FLOATS
from tilescout.graph.tensor import Tensor, constant
from tilescout.ops import Attention, Conv2d, Matmul, layers
from tilescout.ops.attention import FILL
from tilescout.ops.contraction import Contraction

_MOST_MASKS = 3


class _Masking(NamedTuple):
    """`term` is added to the scores or, if there is a condition, replaces those that are not `visible`."""

    term: Tensor
    visible: Tensor | None = None


def gelu(tensor: Tensor) -> Tensor | None:
    """x * (1 + erf(x / sqrt(2))) / 2, with the half anywhere."""
    if tensor.dtype not in FLOATS:
        return None
    product, outside = _scaled(tensor)
    for value, rest in _operands(product, "multiply"):
        gate, inside = _scaled(rest)
        for curve, one in _operands(gate, "add"):
            if curve.op == "erf" and one.scalar == 1:
                x, slope = _scaled(curve.inputs[0])
                same, before = (value, 1.0) if value is x else _scaled(value)
                if same is x and _near(slope, math.sqrt(0.5)) and _near(outside * inside * before, 0.5):
                    return apply("gelu", x)
    return None


def normalisation(tensor: Tensor) -> Tensor | None:
    """(x - mean) / sqrt(variance + epsilon) over the last axis."""
    if tensor.op != "divide" or tensor.inputs[0].op != "subtract" or tensor.inputs[1].op != "sqrt":
        return None
    centred, deviation = tensor.inputs
    x, mean = centred.inputs
    for variance, epsilon in _operands(deviation.inputs[0], "add"):
        square = _averaged(variance)
        squared = square is not None and square.op == "multiply" and square.inputs == (centred, centred)
        if squared and _averaged(mean) is x and epsilon.scalar is not None:
            return layer_norm(x, x.rank - 1, epsilon.scalar)
    return None


def spelt_attention(tensor: Tensor) -> Tensor | None:
    """softmax(scale * q @ k + masks) @ v."""
    if not _is_matmul(tensor) or tensor.rank > 4:
        return None
    weights, v = tensor.inputs
    weights = _without_nan_guard(weights)
    weights = weights.inputs[0] if weights.op == "cast" else weights
    if not isinstance(weights.attributes.get("layer"), layers.Softmax) or weights.rank != tensor.rank:
        return None
    scores = weights.inputs[0]
    found = _masked_product(scores.inputs[0] if scores.op == "cast" else scores, _MOST_MASKS)
    if found is None or found[0].dtype != tensor.dtype or found[0].shape[:-1] != tensor.shape[:-1]:
        return None
    product, scale, maskings = found
    (q, q_scale), (k, k_scale) = map(_scaled, product.inputs)
    q, k, v = (with_rank(broadcast(x, tensor.shape[:-2] + x.shape[-2:]), 4) for x in (q, algebra.swap_last(k), v))
    fills = any(each.visible is not None for each in maskings)
    result = attention(q, k, v, _one_mask(maskings, tensor.dtype), scale * q_scale * k_scale, fills=fills)
    result.credit(weights.source)
    return result


def quantised_product(tensor: Tensor) -> Tensor | None:
    """A matmul or a convolution of two dequantised tensors is an integer one, scaled."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Matmul | Conv2d) or work.dtype != "float32" or len(tensor.inputs) != 2:
        return None
    left, right = map(_dequantised, tensor.inputs)
    if left is None or right is None or left[1].size > 1:
        return None
    (x, x_scale, x_zero), (weight, scale, zero) = left, right
    channels = -1 if isinstance(work, Matmul) else 0
    if any(each.size != with_rank(each, weight.rank).shape[channels] for each in (scale, zero)):
        return None
    if work.terms * _reach(x, x_zero) * _reach(weight, zero) > np.iinfo(np.int32).max:
        return None
    fields = {name: value for name, value in work.fields.items() if name != "dtype"}
    product = matmul if isinstance(work, Matmul) else functools.partial(convolve, Conv2d, **fields)
    try:
        sums = integer_product(product, x, reshape(x_zero, ()), weight, reshape(zero, (zero.size,)))
    except WorkloadError:  # so long a sum could overflow int32
        return None
    return apply("multiply", cast(sums, "float32"), apply("multiply", reshape(scale, (scale.size,)), x_scale))


def tokens_first(tensor: Tensor) -> Tensor | None:
    """Attention can read heads where the projections left them, which saves transposing q, k, v and its result."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Attention) or work.layout != "bhld":
        return None
    # Where each head has become a sequence, the tensors' axes are not the workload's.
    if [each.shape for each in tensor.inputs[:3]] != [each.shape for each in work.inputs[:3]]:
        return None
    moved = {name: algebra.transpose(x, SWAP_HEADS) for name, x in zip("qkv", tensor.inputs, strict=False)}
    if sum(x.op == "view" for x in moved.values()) > 1:
        return None
    result = revised(tensor, {"layout": "blhd"}, **moved)
    result.shape = tuple(tensor.shape[axis] for axis in SWAP_HEADS)
    return algebra.transpose(result, SWAP_HEADS)


def transposed_operand(tensor: Tensor) -> Tensor | None:
    """A matmul reads the transpose of its second operand in place."""
    if not _is_matmul(tensor) or tensor.inputs[1].op != "view":
        return None
    stored = algebra.swap_last(tensor.inputs[1])
    return None if stored.op == "view" else revised(tensor, {"trans_b": True}, b=stored)


def narrow_weights(tensor: Tensor) -> Tensor | None:
    """Weights of seven bits cannot saturate AVX2's fast product of bytes."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Contraction) or not work.quantised or not tensor.inputs[1].known:
        return None
    weights = tensor.inputs[1].data
    return revised(tensor, {"narrow_weights": True}) if weights.min() >= -64 and weights.max() <= 64 else None


def _dequantised(tensor: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The bytes, the scale and the zero point behind a tensor."""
    if tensor.op == "dequantise" and tensor.inputs[0].dtype in ("int8", "uint8"):
        return tensor.inputs[0], tensor.inputs[1], tensor.inputs[2]
    if tensor.op in ("reshape", "view") and (found := _dequantised(tensor.inputs[0])) and found[1].size == 1:
        x, shape = found[0], tensor.shape
        moved = reshape(x, shape) if tensor.op == "reshape" else algebra.view(x, shape, tensor["picks"])
        return moved, reshape(found[1], ()), reshape(found[2], ())
    return None


def _reach(x: Tensor, zero: Tensor) -> int:
    """How far a byte can be from its zero point."""
    limits = np.iinfo(x.dtype)
    if not zero.known:
        return limits.max - limits.min
    return max(limits.max - int(zero.data.min()), int(zero.data.max()) - limits.min)


def _masked_product(scores: Tensor, most: int) -> tuple[Tensor, float, list[_Masking]] | None:
    """The matmul behind some scores, its scale, and the steps that mask it, in order."""
    product, scale = _scaled(scores)
    if _is_matmul(product):
        return product, scale, []
    for inner, masking in _maskings(scores) if most else ():
        if inner.shape == scores.shape and (found := _masked_product(inner, most - 1)):
            return found[0], found[1], [*found[2], masking]
    return None


def _maskings(scores: Tensor) -> Iterator[tuple[Tensor, _Masking]]:
    for inner, bias in _operands(scores, "add"):
        yield inner, _Masking(bias)
    if scores.op == "where":
        condition, first, second = scores.inputs
        for kept, fill, visible in ((first, second, condition), (second, first, apply("not", condition))):
            if fill.scalar is not None and fill.scalar <= FILL:
                yield kept, _Masking(fill, visible)


def _one_mask(maskings: list[_Masking], dtype: str) -> Tensor | None:
    """A boolean mask if the steps only hide keys, else what they make of a score of zero."""
    if not maskings:
        return None
    conditions = [visible for term, visible in maskings if visible is not None and term.scalar == -math.inf]
    if len(conditions) == len(maskings):
        return functools.reduce(functools.partial(apply, "and"), conditions)
    mask = constant(0, dtype)
    for term, visible in maskings:
        mask = apply("add", term, mask) if visible is None else apply("where", visible, mask, term)
    return mask


def _without_nan_guard(weights: Tensor) -> Tensor:
    """PyTorch zeroes the NaN of a row that sees no key. The workload gives zeros there by itself."""
    if weights.op == "where" and weights.inputs[0].op == "not" and weights.inputs[1].scalar == 0:
        test, inner = weights.inputs[0].inputs[0], weights.inputs[2]
        if test.op == "equal" and test.inputs == (inner, inner):
            return inner
    return weights


def _is_matmul(tensor: Tensor) -> bool:
    """Whether it is a @ b and nothing more, of floats, and b is no weight."""
    work = tensor.attributes.get("work")
    return isinstance(work, Matmul) and work.dtype in FLOATS and work.fields.keys() <= {"batch", *"mnk", "dtype"}


def _operands(tensor: Tensor, op: str) -> list[tuple[Tensor, ...]]:
    """The operands of a commutative operation, in both orders."""
    return [tensor.inputs, tensor.inputs[::-1]] if tensor.op == op else []


def _scaled(tensor: Tensor) -> tuple[Tensor, float]:
    """A tensor as another one times a number."""
    for x, factor in _operands(tensor, "multiply") + _operands(tensor, "divide")[:1]:
        if factor.scalar and math.isfinite(factor.scalar) and x.shape == tensor.shape:
            return x, factor.scalar if tensor.op == "multiply" else 1 / factor.scalar
    return tensor, 1.0


def _averaged(tensor: Tensor) -> Tensor | None:
    last = tensor.rank - 1
    found = tensor.op == "reduce" and tensor.attributes == {"kind": "mean", "first": last, "last": last}
    return tensor.inputs[0] if found else None


def _near(value: float, wanted: float) -> bool:
    return math.isclose(value, wanted, rel_tol=1e-6)
