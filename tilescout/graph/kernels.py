"""Tensors that are computed by a workload."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilescout.errors import WorkloadError
from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.extents import broadcast_shapes, require_equal_ranges
from tilescout.graph.tensor import Shape, Tensor, constant, filled, is_ranged
from tilescout.ir.dtypes import HALVES
from tilescout.ops import Matmul, Workload
from tilescout.ops.layers import RangedMatmul, RangedSoftmax
from tilescout.ops.normalisations import Normalisation, Softmax

# The product of activations and weights, given further fields of its workload.
ProductFunction = Callable[..., Tensor]


def kernel(work: Workload, shape: Shape, **operands: Tensor) -> Tensor:
    """A workload's result, folded if its operands are constant. Output channels are the last axis of `shape`."""
    inputs = tuple(operands[each.name] for each in work.inputs)
    for tensor, operand in zip(inputs, work.inputs, strict=True):
        if (tensor.size, tensor.dtype) != (operand.size, operand.dtype):
            require_equal_ranges([tensor.size], [operand.size])
            raise ValueError(
                f"{operand.name} is {tensor.dtype}{list(tensor.shape)}, not {operand.dtype}{list(operand.shape)}"
            )
    if all(each.known for each in inputs):
        arrays = {each.name: operands[each.name].data.reshape(each.shape) for each in work.inputs}
        return constant(work.reference(arrays).reshape(shape), work.out_dtype)
    return computed_by(work, shape, *inputs)


def computed_by(work: Workload, shape: Shape, *inputs: Tensor) -> Tensor:
    """A step of the model, even if its inputs are constants."""
    return Tensor("kernel", inputs, shape, work.out_dtype, {"work": work})


def normalised(
    operator: type[Normalisation], x: Tensor, axis: int, dtype: str, epsilon: float | None = None
) -> Tensor | None:
    """Over the axes from `axis` on, with a weight of one and no bias: those that follow are folded in later.

    None if the operator does not take the type or the epsilon.
    """
    x, row = unwidened(x), x.shape[axis:]
    fields = {"rows": math.prod(x.shape[:axis]), "columns": math.prod(row), "dtype": x.dtype, "out_dtype": dtype}
    if operator is Softmax and is_ranged(row):
        operator = RangedSoftmax
    try:
        # ONNX holds a float32, and its shortest spelling is the one that a user's workload has.
        work = operator.create(fields if epsilon is None else fields | {"epsilon": str(np.float32(epsilon))})
    except WorkloadError:
        return None
    return kernel(work, x.shape, x=x, **{name: filled(row, name == "weight", dtype) for name in work.vectors})


def unwidened(x: Tensor) -> Tensor:
    """The half that a float32 was cast from, if it was."""
    return x.inputs[0] if x.op == "cast" and x.dtype == "float32" and x.inputs[0].dtype in HALVES else x


def operands_of(tensor: Tensor) -> dict[str, Tensor]:
    return {operand.name: each for operand, each in zip(tensor["work"].inputs, tensor.inputs, strict=True)}


def revised(tensor: Tensor, fields: dict[str, Any], **operands: Tensor) -> Tensor:
    """A copy of a kernel with some fields and operands replaced."""
    result = kernel(tensor["work"].replace(**fields), tensor.shape, **(operands_of(tensor) | operands))
    result.credit(tensor.source)
    return result


def matmul(a: Tensor, b: Tensor, **fields: Any) -> Tensor:
    """As NumPy's, for operands with at least two axes."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if b.shape[-2] != k:
        require_equal_ranges([k], b.shape[-2:])
        raise ValueError(f"tensors of shapes {a.shape} and {b.shape} cannot be multiplied")
    leading = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if math.prod(b.shape[:-2]) == 1:
        sizes = {"m": math.prod(leading) * m}
    else:
        sizes = {"batch": math.prod(leading), "m": m}
        a, b = algebra.broadcast(a, (*leading, m, k)), algebra.broadcast(b, (*leading, k, n))
    fields = {**sizes, "n": n, "k": k, "dtype": a.dtype, **fields}
    work = RangedMatmul.create(fields) if is_ranged((n, k)) else Matmul.create({"const_b": b.known, **fields})
    if 0 in (k, work.output.size):
        return filled((*leading, m, n), 0, work.out_dtype)
    return kernel(work, (*leading, m, n), a=a, b=b)


def with_vectors(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A vector is a matrix of one row on the left and of one column on the right, and that axis is then dropped."""
    result = product(algebra.with_rank(a, 2), reshape(b, (b.size, 1)) if b.rank == 1 else b)
    *leading, m, n = result.shape
    return reshape(result, (*leading, *[m][: a.rank > 1], *[n][: b.rank > 1]))


def integer_product(product: ProductFunction, x: Tensor, x_zero: Tensor, weight: Tensor, weight_zero: Tensor) -> Tensor:
    """product(x - x_zero, weight - weight_zero) in int32. The zero points broadcast against the result.

    Kernels take int8 weights around zero, and one constant zero point for x. Since the product is bilinear, anything
    else is a correction by products with ones, which fold away where their other operand is constant.
    """
    x_zero, weight_zero = _scalar_if_uniform(cast(x_zero, "int32")), _scalar_if_uniform(cast(weight_zero, "int32"))
    if weight.dtype == "uint8":
        weight = cast(apply("subtract", cast(weight, "int32"), 128), "int8")
        weight_zero = apply("subtract", weight_zero, 128)
    # For a matmul, one row and one column of ones are enough, since the result broadcasts.
    rows, columns = ((1, x.shape[-1]), (x.shape[-1], 1)) if product is matmul else (x.shape, weight.shape)

    def centred(weights: Tensor) -> Tensor:
        if x_zero.scalar is not None:
            return product(x, weights, zero_point=x_zero.scalar)
        excess = apply("multiply", product(filled(rows, 1, x.dtype), weights), x_zero)
        return apply("subtract", product(x, weights), excess)

    if weight_zero.scalar == 0:
        return centred(weight)
    return apply("subtract", centred(weight), apply("multiply", centred(filled(columns, 1, "int8")), weight_zero))


def _scalar_if_uniform(x: Tensor) -> Tensor:
    return constant(x.data.flat[0]) if x.known and x.size and (x.data == x.data.flat[0]).all() else x
