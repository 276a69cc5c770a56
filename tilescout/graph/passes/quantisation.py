"""Turn float kernels between QDQ nodes into 8-bit ones. Each rule gives an equal tensor, or None."""

import functools

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape, with_rank
from tilescout.graph.kernels import computed_by, integer_product, kernel, matmul, revised
from tilescout.graph.onnx.converters.products import convolve
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import BYTES, FLOAT8S, FLOATS
from tilescout.ir.sizes import highest
from tilescout.ops import Conv2d, Matmul
from tilescout.ops.contraction import Contraction
from tilescout.ops.pooling import Pool


def integer_kernel(tensor: Tensor) -> Tensor | None:
    """A matmul or a convolution of two dequantised tensors, as an integer one whose result is scaled."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Matmul | Conv2d) or work.dtype != "float32" or len(tensor.inputs) != 2:
        return None
    left, right = map(_dequantised, tensor.inputs)
    if left is None or right is None or left[1].size != 1:
        return None
    (x, x_scale, x_zero), (weight, scale, zero) = left, right
    channels = -1 if isinstance(work, Matmul) else 0
    if any(each.size != with_rank(each, weight.rank).shape[channels] for each in (scale, zero)):
        return None
    if highest(work.terms) * _largest_magnitude(x, x_zero) * _largest_magnitude(weight, zero) > np.iinfo(np.int32).max:
        return None
    fields = {name: value for name, value in work.fields.items() if name != "dtype"}
    product = matmul if isinstance(work, Matmul) else functools.partial(convolve, Conv2d, **fields)
    try:
        accumulator = integer_product(product, x, reshape(x_zero, ()), weight, reshape(zero, (zero.size,)))
    except WorkloadError:  # so long a sum could overflow int32
        return None
    return apply("multiply", cast(accumulator, "float32"), apply("multiply", reshape(scale, (scale.size,)), x_scale))


def float8_kernel(tensor: Tensor) -> Tensor | None:
    """A matmul of two tensors that are dequantised from float8, with a scale for all of each, or for each column."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Matmul) or work.dtype not in FLOATS or len(tensor.inputs) != 2:
        return None
    left, right = (_dequantised(each, FLOAT8S) for each in tensor.inputs)
    if left is None or right is None or left[1].size > 1 or right[1].size != with_rank(right[1], 1).shape[-1]:
        return None
    scaled = work.replace(
        dtype=left[0].dtype, out_dtype=work.out_dtype, scaling="row" if right[1].size > 1 else "tensor"
    )
    scales = {
        each.name: algebra.broadcast(reshape(cast(given, "float32"), (given.size,)), each.shape)
        for each, given in zip(scaled.inputs[2:], (left[1], right[1]), strict=True)
    }
    return kernel(scaled, tensor.shape, a=left[0], b=right[0], **scales)


def pool_of_bytes(tensor: Tensor) -> Tensor | None:
    """A max pool between a dequantisation and its inverse compares the bytes."""
    if tensor.op != "quantise" or not isinstance(work := tensor.inputs[0].attributes.get("work"), Pool):
        return None
    if work.kind != "max" or (x := _restored(tensor.inputs[0].inputs[0], tensor)) is None:
        return None
    return computed_by(work.replace(dtype=x.dtype), tensor.shape, x)


def concat_of_bytes(tensor: Tensor) -> Tensor | None:
    """Likewise, a concatenation copies them."""
    if tensor.op != "quantise" or (joined := tensor.inputs[0]).op != "concat":
        return None
    parts = tuple(x for each in joined.inputs if (x := _restored(each, tensor)))
    whole = len(parts) == len(joined.inputs)
    return Tensor("concat", parts, joined.shape, tensor.dtype, dict(joined.attributes)) if whole else None


def narrow_weights(tensor: Tensor) -> Tensor | None:
    """Weights of seven bits cannot saturate AVX2's fast product of bytes."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Contraction) or not work.quantised or not tensor.inputs[1].known:
        return None
    weights = tensor.inputs[1].data
    return revised(tensor, {"narrow_weights": True}) if weights.min() >= -64 and weights.max() <= 64 else None


def _dequantised(tensor: Tensor, dtypes: tuple[str, ...] = BYTES) -> tuple[Tensor, Tensor, Tensor] | None:
    """The 8-bit tensor, the scale and the zero point that a float tensor was dequantised from."""
    if tensor.op == "dequantise" and tensor.inputs[0].dtype in dtypes:
        return tensor.inputs[0], tensor.inputs[1], tensor.inputs[2]
    if tensor.op in ("reshape", "view") and (found := _dequantised(tensor.inputs[0], dtypes)) and found[1].size == 1:
        x, shape = found[0], tensor.shape
        moved = reshape(x, shape) if tensor.op == "reshape" else algebra.view(x, shape, tensor["picks"])
        return moved, reshape(found[1], ()), reshape(found[2], ())
    return None


def _restored(floats: Tensor, quantisation: Tensor) -> Tensor | None:
    """The bytes that some floats were dequantised from, if this quantisation would give them back."""
    if (found := _dequantised(floats)) is None:
        return None
    x, scale, zero = found
    wanted = quantisation.dtype, *(each.scalar for each in quantisation.inputs[1:])
    inverse = (x.dtype, scale.scalar, zero.scalar) == wanted
    return x if inverse and zero.scalar is not None and (scale.scalar or 0) > 0 else None


def _largest_magnitude(x: Tensor, zero: Tensor) -> int:
    """The largest possible |x - zero|."""
    limits = np.iinfo(x.dtype)
    if not zero.known:
        return limits.max - limits.min
    return max(limits.max - int(zero.data.min()), int(zero.data.max()) - limits.min)
