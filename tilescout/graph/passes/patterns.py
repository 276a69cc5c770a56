"""Recognise what exporters spell out in small operators. Each rule gives an equal tensor, or None."""

import dataclasses
import math
from collections import Counter

from tilescout.graph import algebra
from tilescout.graph.kernels import computed_by, revised, unwidened
from tilescout.graph.tensor import Tensor
from tilescout.ir.dtypes import FLOATS
from tilescout.ops import Conv2d, Matmul
from tilescout.ops.layers import RangedMatmul
from tilescout.ops.pooling import Pool


def transposed_operand(tensor: Tensor) -> Tensor | None:
    """A matmul reads the transpose of its second operand in place."""
    if not is_plain_matmul(tensor) or tensor.inputs[1].op != "view" or isinstance(tensor["work"], RangedMatmul):
        return None
    stored = algebra.swap_last(tensor.inputs[1])
    return None if stored.op == "view" else revised(tensor, {"trans_b": True}, b=stored)


def padded_convolution(tensor: Tensor) -> Tensor | None:
    """Zeros that are joined to the sides of a channels-last image are the convolution's own padding."""
    work = tensor.attributes.get("work")
    if not isinstance(work, Conv2d) or work.dtype not in FLOATS or tensor.inputs[0].shape != work.inputs[0].shape:
        return None
    x, pad = tensor.inputs[0], list(work.pad)
    x = x.inputs[0] if x.op == "cast" else x
    while x.op == "concat" and (axis := x["axis"]) in (1, 2):
        images = [place for place, each in enumerate(x.inputs) if not each.known or each.data.any()]
        if len(images) != 1:
            break
        pad[axis - 1] += sum(each.shape[axis] for each in x.inputs[: images[0]])
        pad[axis + 1] += sum(each.shape[axis] for each in x.inputs[images[0] + 1 :])
        x = x.inputs[images[0]]
    fields = {"h": x.shape[1], "w": x.shape[2], "pad": pad}
    return None if tuple(pad) == work.pad else revised(tensor, fields, x=algebra.cast(x, work.dtype))


def reduction_of_halves(uses: Counter[Tensor], tensor: Tensor) -> Tensor | None:
    """A pool or a mean between a widening and its inverse converts as it reads and writes."""
    if tensor.op != "cast" or uses[wide := tensor.inputs[0]] > 1 or len(wide.inputs) != 1 or wide.dtype != "float32":
        return None
    if (x := unwidened(wide.inputs[0])).dtype != tensor.dtype:
        return None
    if isinstance(work := wide.attributes.get("work"), Pool):
        return computed_by(work.replace(dtype=x.dtype), tensor.shape, x)
    return dataclasses.replace(wide, inputs=(x,), dtype=x.dtype) if wide.op == "reduce" else None


def is_plain_matmul(tensor: Tensor) -> bool:
    """Whether it is a float a @ b with no epilogue, and b is not a weight."""
    work = tensor.attributes.get("work")
    product = isinstance(work, Matmul | RangedMatmul)
    return product and tensor["work"].dtype in FLOATS and tensor["work"].fields.keys() <= {"batch", *"mnk", "dtype"}


def operand_orders(tensor: Tensor, op: str) -> list[tuple[Tensor, ...]]:
    """The operands of a commutative operation, in both orders."""
    return [tensor.inputs, tensor.inputs[::-1]] if tensor.op == op else []


def split_scale(tensor: Tensor) -> tuple[Tensor, float]:
    """(x, factor) for a tensor that is x times a constant scalar, else (tensor, 1)."""
    for x, factor in operand_orders(tensor, "multiply") + operand_orders(tensor, "divide")[:1]:
        if factor.scalar and math.isfinite(factor.scalar) and x.shape == tensor.shape:
            return x, factor.scalar if tensor.op == "multiply" else 1 / factor.scalar
    return tensor, 1.0
