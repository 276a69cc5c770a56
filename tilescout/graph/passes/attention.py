"""Fuse attention that an exporter wrote as matmuls, masks and a softmax. Each rule gives an equal tensor, or None."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, broadcast, with_rank
from tilescout.graph.kernels import operands_of, revised, unwidened
from tilescout.graph.onnx.converters.attention import SWAP_HEADS, attention
from tilescout.graph.passes.patterns import is_plain_matmul, operand_orders, split_scale
from tilescout.graph.tensor import Tensor, constant
from tilescout.graph.transposes import shortened
from tilescout.ops import Attention
from tilescout.ops.attention.workload import FILL, SOFTCAPS
from tilescout.ops.normalisations import Softmax

_MOST_MASKS = 3


class _MaskStep(NamedTuple):
    """`term` is added to the scores or, if there is a condition, replaces those that are not `visible`."""

    term: Tensor
    visible: Tensor | None = None


class _Scores(NamedTuple):
    product: Tensor
    scale: float
    softcap: float = 0.0
    # In the order in which they apply.
    steps: tuple[_MaskStep, ...] = ()


def fuse_attention(tensor: Tensor) -> Tensor | None:
    """softmax(scale * q @ k + masks) @ v, where a tanh may cap the scaled product."""
    if not is_plain_matmul(tensor) or tensor.rank > 4:
        return None
    weights, v = tensor.inputs
    weights = _without_nan_guard(weights)
    weights = weights.inputs[0] if weights.op == "cast" else weights
    if weights.rank != tensor.rank or (scores := _softmax_input(weights)) is None:
        return None
    found = _masked_product(scores.inputs[0] if scores.op == "cast" else scores, _MOST_MASKS)
    if found is None or tensor.dtype not in (found[0].dtype, "float32") or found[0].shape[:-1] != tensor.shape[:-1]:
        return None
    product, scale, softcap, steps = found
    (q, q_scale), (k, k_scale) = map(split_scale, product.inputs)
    q, k, v = (_widened(x, tensor.dtype) for x in (q, k, unwidened(v)))
    q, k, v = (with_rank(broadcast(x, tensor.shape[:-2] + x.shape[-2:]), 4) for x in (q, algebra.swap_last(k), v))
    fills = any(each.visible is not None for each in steps)
    mask = _combined_mask(steps, tensor.dtype)
    result = attention(q, k, v, mask, scale * q_scale * k_scale, fills=fills, softcap=softcap)
    result.credit(weights.storage.source)
    return result


def without_constant_mask(tensor: Tensor) -> Tensor | None:
    """A mask that hides nothing is dropped, and one that hides just the later keys makes the attention causal."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Attention) or not work.mask or not (mask := operands_of(tensor)["mask"]).known:
        return None
    values = mask.data.reshape(work.mask_shape)
    shown, hidden = (values, ~values) if mask.dtype == "bool" else (values == 0, values.astype(np.float32) <= FILL)
    if shown.all():
        return revised(tensor, {"mask": False, "mask_heads": False})
    earlier = np.tri(work.q_len, work.kv_len, work.kv_len - work.q_len, dtype=bool)
    if work.lengths or work.kv_len < work.q_len or not np.where(earlier, shown, hidden).all():
        return None
    return revised(tensor, {"mask": False, "mask_heads": False, "causal": True})


def token_major_attention(tensor: Tensor) -> Tensor | None:
    """Use the layout blhd, which the projections write, if that saves transposing q, k, v and the result."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Attention) or work.layout != "bhld" or work.lengths:
        return None
    moved = {name: algebra.transpose(x, SWAP_HEADS) for name, x in zip("qkv", tensor.inputs, strict=False)}
    moved = {name: shortened(x) or x for name, x in moved.items()}
    if sum(x.op == "view" for x in moved.values()) > 1:
        return None
    result = revised(tensor, {"layout": "blhd"}, **moved)
    result.shape = tuple(tensor.shape[axis] for axis in SWAP_HEADS)
    return algebra.transpose(result, SWAP_HEADS)


def _widened(x: Tensor, dtype: str) -> Tensor:
    """Cast before it is rearranged, so that attention can still read the heads in place."""
    if x.op == "view" and x.dtype != dtype and x.size == x.inputs[0].size:
        return algebra.view(algebra.cast(x.inputs[0], dtype), x.shape, x["picks"])
    return algebra.cast(x, dtype)


def _softmax_input(weights: Tensor) -> Tensor | None:
    """Also where it is flattened first, as ONNX's version converter writes the Softmax of an old opset."""
    softmax = weights.storage
    if not isinstance(work := softmax.attributes.get("work"), Softmax):
        return None
    if softmax is weights:
        return softmax.inputs[0]
    scores = softmax.inputs[0].storage
    return scores if scores.shape == weights.shape and weights.shape[-1:] == (work.columns,) else None


def _masked_product(scores: Tensor, depth: int) -> _Scores | None:
    """The matmul behind some scores, and what is done to it."""
    product, scale = _unscaled(unwidened(scores))
    if is_plain_matmul(product):
        return _Scores(product, scale)
    if product.op == "tanh" and SOFTCAPS[0] <= scale <= SOFTCAPS[1]:
        capped, inner_scale = _unscaled(product.inputs[0])
        return _Scores(capped, inner_scale * scale, softcap=scale) if is_plain_matmul(capped) else None
    for inner, step in _mask_steps(scores) if depth else ():
        if inner.shape == scores.shape and (found := _masked_product(inner, depth - 1)):
            return found._replace(steps=(*found.steps, step))
    return None


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """Through two constant factors, since a softcap divides what has been scaled."""
    once, outer = split_scale(x)
    twice, inner = split_scale(once)
    return twice, outer * inner


def _mask_steps(scores: Tensor) -> Iterator[tuple[Tensor, _MaskStep]]:
    for inner, bias in operand_orders(scores, "add"):
        yield inner, _MaskStep(bias)
    if scores.op == "where":
        condition, first, second = scores.inputs
        for kept, fill, visible in ((first, second, condition), (second, first, apply("not", condition))):
            if fill.scalar is not None and fill.scalar <= FILL:
                yield kept, _MaskStep(fill, visible)


def _combined_mask(steps: tuple[_MaskStep, ...], dtype: str) -> Tensor | None:
    """A boolean mask if the steps only hide keys, else an additive one: the steps applied to a score of zero."""
    if not steps:
        return None
    conditions = [visible for term, visible in steps if visible is not None and term.scalar == -math.inf]
    if len(conditions) == len(steps):
        return functools.reduce(functools.partial(apply, "and"), conditions)
    mask = constant(0, dtype)
    for given, visible in steps:
        term = algebra.cast(given, dtype)
        mask = apply("add", term, mask) if visible is None else apply("where", visible, mask, term)
    return mask


def _without_nan_guard(weights: Tensor) -> Tensor:
    """PyTorch zeroes the NaN of a row that sees no key. The workload gives zeros there by itself."""
    if weights.op == "where" and weights.inputs[0].op == "not" and weights.inputs[1].scalar == 0:
        test, inner = weights.inputs[0].inputs[0], weights.inputs[2]
        if test.op == "equal" and test.inputs == (inner, inner):
            return inner
    return weights
