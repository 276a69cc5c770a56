"""Converters for products, attention, normalisations and pooling."""

import math
from typing import Any

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape, widened
from tilescout.graph.aten.call import Call, converts, unless
from tilescout.graph.kernels import matmul, revised
from tilescout.graph.onnx.converters.attention import attention
from tilescout.graph.tensor import Shape, Tensor, filled
from tilescout.ir.dtypes import FLOATS


@converts("mm.default", "bmm.default")
def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    unless(a.dtype not in FLOATS, f"a product of {a.dtype}")
    if b.known and b.rank == 2 and b.data.T.flags.c_contiguous and not (a.known or b.empty):
        # A linear layer's weight is read as PyTorch stores it.
        return revised(matmul(a, b), {"trans_b": True}, b=algebra.swap_last(b))
    # PyTorch flattens batch and heads, which would hide an attention that is spelt out.
    first, second = a.storage, b.storage
    if a.rank == 3 and (first.shape[-2:], second.shape) == (a.shape[1:], first.shape[:-2] + b.shape[1:]):
        a, b = first, second
    return reshape(matmul(a, b), call.shape)


@converts("addmm.default")
def _addmm(call: Call, bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    if alpha == beta == 1:
        return apply("add", _product(call, a, b), bias)
    return call.onnx("Gemm", a, b, bias, alpha=alpha, beta=beta)


def _each_axis(values: list[int], x: Tensor) -> list[int]:
    return values * (x.rank - 2) if len(values) == 1 else values


@converts("convolution")
def _convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = options
    stride, padding, dilation, extra = (_each_axis(each, x) for each in (stride, padding, dilation, extra))
    window = {"strides": stride, "pads": padding * 2, "dilations": dilation, "output_padding": extra}
    return call.onnx("ConvTranspose" if transposed else "Conv", x, weight, bias, group=groups, **window)


def _pool(call: Call, op: str, x: Tensor, kernel: list[int], stride: list[int], padding: list[int], **more: Any) -> Any:
    x = algebra.with_rank(x, 4)
    kernel, stride, padding = (_each_axis(each, x) for each in (kernel, stride or kernel, padding))
    result = call.onnx(op, x, kernel_shape=kernel, strides=stride, pads=padding * 2, **more)
    return reshape(result, call.shape)


@converts("max_pool2d_with_indices")
def _max_pool(call: Call, x: Tensor, *options: Any) -> list[Tensor]:
    *window, dilation, ceiling = options
    return [_pool(call, "MaxPool", x, *window, dilations=(dilation * 2)[:2], ceil_mode=ceiling)]


@converts("avg_pool2d")
def _average_pool(call: Call, x: Tensor, *options: Any) -> Tensor:
    *window, ceiling, padding_counts, divisor = options
    unless(divisor, "divisor_override")
    return _pool(call, "AveragePool", x, *window, ceil_mode=ceiling, count_include_pad=padding_counts)


@converts("_adaptive_avg_pool2d")
def _adaptive_pool(call: Call, x: Tensor, size: list[int]) -> Tensor:
    kernel, rests = zip(*map(divmod, x.shape[-2:], size), strict=True)
    unless(any(rests), "a size that does not divide the image's")
    return _pool(call, "AveragePool", x, list(kernel), [], [0])


def _or_filled(x: Tensor | None, shape: Shape, value: float, dtype: str) -> Tensor:
    return filled(shape, value, dtype) if x is None else x


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: float) -> Any:
    weight, bias = (_or_filled(each, mean.shape, value, mean.dtype) for each, value in ((weight, 1), (bias, 0)))
    return [call.onnx("BatchNormalization", x, weight, bias, mean, variance, epsilon=rest[-1])]


@converts("native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Shape, weight: Any, bias: Any, epsilon: float) -> list[Tensor]:
    weight = _or_filled(weight, tuple(shape), 1, x.dtype)
    return [call.onnx("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=epsilon)]


@converts("native_group_norm")
def _group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *sizes: Any) -> list[Tensor]:
    *_, groups, epsilon = sizes
    weight, bias = (_or_filled(each, x.shape[1:2], value, x.dtype) for each, value in ((weight, 1), (bias, 0)))
    return [call.onnx("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=epsilon)]


@converts("_softmax", "_safe_softmax", "_log_softmax")
def _softmax(call: Call, x: Tensor, axis: int, _: Any) -> Tensor:
    x = x if x.dtype == call.dtype else widened(x)
    return call.onnx("LogSoftmax" if call.op == "_log_softmax" else "Softmax", x, axis=axis)


_LOWEST_HALF = float(np.finfo(np.float16).min)
# Where the mask, the dropout and `is_causal` are among the arguments after q, k and v. The scale is last.
_ATTENTIONS = {
    "_scaled_dot_product_flash_attention_for_cpu": (2, 0, 1),
    "_scaled_dot_product_flash_attention": (None, 0, 1),
    "_scaled_dot_product_efficient_attention": (0, 2, 3),
    "_scaled_dot_product_cudnn_attention": (0, 2, 3),
}


@converts(*_ATTENTIONS)
def _attention(call: Call, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    mask, dropout, causal = (None if place is None else options[place] for place in _ATTENTIONS[call.op])
    unless(dropout or q.dtype not in FLOATS, "dropout" if dropout else f"attention in {q.dtype}")
    scale = q.shape[-1] ** -0.5 if options[-1] is None else options[-1]
    mask = mask and _plainest(algebra.with_rank(mask, 4), q.dtype)
    if mask and mask.known and mask.dtype == "bool":
        if mask.data.all():
            mask = None
        elif q.shape[2] == k.shape[2] == mask.shape[2] == mask.shape[3] and (mask.data == np.tri(q.shape[2])).all():
            mask, causal = None, True
    if causal and q.shape[2] != k.shape[2]:
        # PyTorch's diagonal starts at the first key, and the workload's ends at the last.
        unless(mask or call.op == "_scaled_dot_product_flash_attention", "this causal mask of unequal lengths")
        keys, queries = algebra.positions(k.shape[2:3], 0), algebra.positions((q.shape[2], 1), 0)
        mask, causal = apply("less_equal", keys, queries), False
    return [attention(q, k, v, mask, scale, causal=causal)]


def _plainest(mask: Tensor, dtype: str) -> Tensor:
    """PyTorch turns a boolean mask into 0 and -inf, and may repeat it for each head."""
    if mask.known:
        mask = algebra.part(mask, 1, 0, 1) if not mask.data.strides[1] else mask
        visible = apply("equal", mask, 0)
        # For cuDNN it is the lowest float16, which hides a key unless the query sees no other.
        hiding = _LOWEST_HALF if visible.data.any(-1).all() else -math.inf
        return visible if (visible.data | (widened(mask).data <= hiding)).all() else cast(mask, dtype)
    if mask.op == "view":
        shape = mask.shape if 1 in (axis for axis, _, _ in mask["picks"]) else algebra.resized(mask.shape, 1, 1)
        return algebra.view(_as_condition(mask.inputs[0], dtype), shape, mask["picks"])
    return reshape(_as_condition(mask.storage, dtype), mask.shape)


def _as_condition(mask: Tensor, dtype: str) -> Tensor:
    values = [each.scalar for each in mask.inputs[1:]]
    if mask.op != "where" or mask.inputs[0].shape != mask.shape or set(values) != {0, -math.inf}:
        return cast(mask, dtype)
    return mask.inputs[0] if values[0] == 0 else apply("not", mask.inputs[0])
