"""Each operator as PyTorch's users write it, on whichever device the tensors are."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tilescout.ir.dtypes import BYTES, TYPES, is_extension
from tilescout.ir.elementwise import ACTIVATIONS
from tilescout.ir.spellings import offered_by, spelt_with
from tilescout.measure.timing import Call
from tilescout.ops import Attention, Conv2d, Conv2dTranspose, Matmul, Workload
from tilescout.ops.attention.scoring import PRODUCT
from tilescout.ops.contraction import Contraction
from tilescout.ops.normalisations import Norm, Normalisation
from tilescout.peers import Unsupported
from tilescout.peers.activations import interpret


def as_torch(array: np.ndarray) -> Any:
    if is_extension(name := array.dtype.name):
        return torch.from_numpy(array.view(f"int{TYPES[name].bits}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def torch_call(work: Workload, tensors: dict[str, Any]) -> Call:
    if work.dtype != work.out_dtype or work.dtype in BYTES:
        raise Unsupported("it has no public kernel for these types")
    if isinstance(work, Attention):
        return _attention(work, tensors)
    if isinstance(work, Normalisation):
        return _normalisation(work, tensors)
    if isinstance(work, Matmul):
        return with_epilogue(work, _matmul(work, tensors), tensors)
    if isinstance(work, Conv2d | Conv2dTranspose):
        return with_epilogue(work, _convolution(work, tensors), tensors)
    raise Unsupported(f"it has no {work.op}")


def with_epilogue(work: Contraction, biased: Any, tensors: dict[str, Any]) -> Call:
    activate = _activation(work.act)

    def call() -> Any:
        result = biased()
        if work.residual:
            result += tensors["residual"]
        return activate(result)

    return call if work.residual or work.act != "none" else biased


def _activation(name: str) -> Callable[[Any], Any]:
    if name == "none":
        return lambda x: x
    if name in offered_by("torch"):
        function, options = ACTIVATIONS[name].libraries["torch"]
        return functools.partial(getattr(functional, function), **options)
    expression = spelt_with(name, ())

    def call(op: str, *operands: Any) -> Any:
        return getattr(torch, op)(*map(torch.as_tensor, operands))

    return lambda x: interpret(expression, x, call)


def _matmul(work: Matmul, tensors: dict[str, Any]) -> Call:
    a, b = tensors["a"], tensors["b"].mT if work.trans_b else tensors["b"]
    out = torch.empty(work.output.shape, dtype=a.dtype, device=a.device)
    if work.bias:
        return functools.partial(torch.addmm if work.batch is None else torch.baddbmm, tensors["bias"], a, b, out=out)
    return functools.partial(torch.matmul, a, b, out=out)


def _convolution(work: Conv2d | Conv2dTranspose, tensors: dict[str, Any]) -> Call:
    x, weight = tensors["x"], tensors["weight"]
    if work.layout == "nhwc":
        x, weight = x.permute(0, 3, 1, 2), weight.contiguous(memory_format=torch.channels_last)
    top, left, bottom, right = work.pad
    if (top, left) != (bottom, right):
        raise Unsupported("its padding is the same on both sides")
    options = {"stride": work.stride, "padding": (top, left), "dilation": work.dilation, "groups": work.groups}
    function = functional.conv2d
    if isinstance(work, Conv2dTranspose):
        function = functools.partial(functional.conv_transpose2d, output_padding=work.output_pad)
    convolve = functools.partial(function, x, weight, tensors.get("bias"), **options)
    return convolve if work.layout == "nchw" else lambda: convolve().permute(0, 2, 3, 1)


def _normalisation(work: Normalisation, tensors: dict[str, Any]) -> Call:
    if not hasattr(functional, work.op):
        raise Unsupported(f"it has no {work.op}")
    options = {"normalized_shape": (work.columns,), "eps": work.epsilon} if isinstance(work, Norm) else {"dim": -1}
    vectors = {name: tensors[name] for name in work.vectors}
    return functools.partial(getattr(functional, work.op), tensors["x"], **vectors, **options)


def _attention(work: Attention, tensors: dict[str, Any]) -> Call:
    if work.lengths or work.page:
        raise Unsupported("it has no growing or paged cache")
    if work.score != PRODUCT or work.scoring != Attention.scoring:
        raise Unsupported("it has no softcap, or other change to the scores")
    order, mask = work.in_layout(0, 1, 2, 3), tensors.get("mask")
    q, k, v = (tensors[name].permute(order) for name in "qkv")
    causal = work.causal and work.q_len > 1
    if work.window and not work.mask:
        band = q.new_ones((work.q_len, work.kv_len)).tril(work.kv_len - work.q_len)
        mask, causal = band.triu(work.kv_len - work.q_len - work.window + 1).bool(), False
    elif work.window:
        raise Unsupported("it takes a window as its one mask")
    if causal and (work.mask or work.q_len != work.kv_len):
        raise Unsupported("its causal mask is aligned the other way, and excludes any other")
    attend = functools.partial(
        functional.scaled_dot_product_attention, attn_mask=mask, is_causal=causal, scale=work.scale
    )
    call = functools.partial(attend, q, k, v, enable_gqa=work.group > 1)
    return call if work.layout == "bhld" else lambda: call().permute(order)
