"""Tensors of codes: small integers that may share a byte, with a scale and a zero point for each block of an axis."""

from typing import Any

import ml_dtypes

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.kernels import kernel
from tilescout.graph.tensor import Tensor, constant, filled
from tilescout.ops import Matmul
from tilescout.ops.weight_formats import WeightFormat

# The operation that dequantises constants by `block` along `axis`. It waits for a matmul to take its codes as they are.
BY_BLOCK = "dequantise_blocks"


def unpacked(stored: Tensor, bits: int, length: int) -> Tensor:
    """The first codes of each row of unsigned bytes, a byte each."""
    if bits < 8:
        shifted = apply("shift_right", reshape(stored, (*stored.shape, 1)), constant(range(0, 8, bits), "uint8"))
        stored = reshape(apply("bitwise_and", shifted, 2**bits - 1), (*stored.shape[:-1], stored.shape[-1] * 8 // bits))
    return algebra.narrow(stored, stored.rank - 1, range(length))


def moved(codes: Tensor, by: int, dtype: str) -> Tensor:
    return cast(apply("add", cast(codes, "int16"), by), dtype) if by else cast(codes, dtype)


def spread(factor: Tensor, axis: int, block: int, length: int) -> Tensor:
    """Each block's value for every element of the block."""
    if factor.size == 1:
        return reshape(factor, ())
    before, blocks, after = factor.shape[:axis], factor.shape[axis], factor.shape[axis + 1 :]
    block = min(block, length)
    repeated = algebra.broadcast(reshape(factor, (*before, blocks, 1, *after)), (*before, blocks, block, *after))
    return algebra.narrow(reshape(repeated, (*before, blocks * block, *after)), axis, range(length))


def by_block(op: str, x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int) -> Tensor:
    """`op` is "quantise" or "dequantise"."""
    return apply(op, x, *(spread(each, axis, block, x.shape[axis]) for each in (scale, zero)))


def coded_matmul(
    a: Tensor, form: WeightFormat, b: Tensor, scales: Tensor, zeros: Tensor | None, **fields: Any
) -> Tensor:
    """`a` times weights whose operands are as the workload has them. `a` may have any leading axes."""
    (*leading, k), n = a.shape, b.shape[0]
    given = {"a": a, "b": b, "scales": cast(scales, a.dtype)}
    if zeros is not None and not (zeros.known and (zeros.data == form.zero_point).all()):
        given["zeros"] = zeros
    sizes = {"m": a.size // k, "n": n, "k": k, "dtype": a.dtype}
    work = Matmul.create(fields | sizes | {"weights": form.name, "weight_zeros": "zeros" in given})
    return kernel(work, (*leading, n), **given) if work.output.size else filled((*leading, n), 0, work.out_dtype)


def to_float8(x: Tensor, dtype: str, saturates: bool) -> Tensor:
    x, largest = cast(x, "float32"), float(ml_dtypes.finfo(dtype).max)
    return cast(apply("minimum", apply("maximum", x, -largest), largest) if saturates else x, dtype)
