"""Converters for the operators that write at indices."""

import math

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import cast, reshape
from tilescout.graph.kernels import computed_by
from tilescout.graph.onnx.converters.indexing import coordinates_of, flat_rows, normalised
from tilescout.graph.onnx.node import Node, converts
from tilescout.graph.tensor import Shape, Tensor, constant, filled
from tilescout.graph.walks import walks
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import Extent, highest
from tilescout.ops.matrix_layout import merged
from tilescout.ops.movement import Scatter

_KINDS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}
# One float32 accumulator stays within about 2e-4 of a sum this long, even if its terms are equal.
_MOST_FLOAT32_UPDATES = 16384


@converts("ScatterElements", "Scatter", "ScatterND")
def _scatter_rows(node: Node) -> Tensor:
    x, updates, (given, shape, rank) = node[0], node[2], coordinates_of(node)
    if updates.shape != shape + x.shape[rank:]:
        raise ValueError(f"its updates have the shape {updates.shape}, and its indices need {shape + x.shape[rank:]}")
    if (reduction := node.get("reduction", "none")) not in _KINDS:
        raise ValueError(f"the reduction {reduction} is unsupported")
    if updates.empty:
        return x
    given = {axis: _unbroadcast(each) for axis, each in given.items()}
    # Exporters spell out an index for every element, where whole rows move together.
    axes, sizes = range(rank), list(shape)
    for side in (0, -1):
        while len(axes) > 1 and 0 <= (own := axes[side] + side * (rank - len(shape))) < len(shape):
            if not _only_counts(x, given, axes[side], sizes, own):
                break
            given.pop(axes[side], None)
            axes, sizes[own] = axes[:-1] if side else axes[1:], 1
    rows = flat_rows(node, given, tuple(sizes), axes)
    if reduction == "add" and x.dtype in FLOATS and highest(_most_updates(node, rows)) > _MOST_FLOAT32_UPDATES:
        x, updates = cast(x, "float64"), cast(updates, "float64")
    return cast(_scatter(_KINDS[reduction], x, rows, updates, math.prod(x.shape[: axes.start])), node[0].dtype)


def _unbroadcast(tensor: Tensor) -> Tensor:
    """With one element along each axis that it is known to repeat along."""
    if tensor.known:
        data = tensor.data
        for axis in range(tensor.rank):
            first = data.take([0], axis)
            data = first if (data == first).all() else data
        return constant(data)
    for source, walk in reversed(list(walks(tensor))):
        if source.size == 1:
            return reshape(source, (1,) * tensor.rank)
        moving = [side if any(run.stride for run in side) else () for side in walk.sides]
        if merged(run for side in moving for run in side) == ((source.size, 1),):
            return reshape(source, [size if side else 1 for size, side in zip(tensor.shape, moving, strict=True)])
    return tensor


def _only_counts(x: Tensor, given: dict[int, Tensor], axis: int, shape: Shape | list[Extent], own: int) -> bool:
    """Whether the indices count through a whole axis of x along their `own`, and are otherwise the same along it."""
    if x.shape[axis] != shape[own] or any(each.shape[own] != 1 for other, each in given.items() if other != axis):
        return False
    if (index := given.get(axis)) is None:
        return True
    along = index.size == index.shape[own] == shape[own]
    return along and index.known and np.array_equal(index.data.reshape(-1), np.arange(index.size))


def _most_updates(node: Node, rows: Tensor) -> Extent:
    """How many updates one element can get."""
    if rows.known:
        return int(np.unique(rows.data, return_counts=True)[1].max(initial=0))
    return rows.size if node.op.endswith("ND") else rows.shape[node.get("axis", 0)]


def _scatter(kind: str | None, x: Tensor, rows: Tensor, updates: Tensor, outer: Extent = 1) -> Tensor:
    if updates.empty:
        return x
    if x.empty:
        raise ValueError("it scatters into an empty tensor")
    data, updates = (algebra.widened(each) if kind else each for each in (x, updates))
    inner, value = updates.size // (outer * rows.size), _unbroadcast(x)
    sizes = {"outer": outer, "extent": x.size // (outer * inner), "inner": inner, "count": rows.size}
    if kind is None and all(each.known for each in (data, rows, updates)):
        values = data.data.reshape(outer, -1, inner).copy()
        values[:, rows.data.reshape(-1)] = updates.data.reshape(outer, -1, inner)
        return constant(values.reshape(x.shape))
    into_zeros = value.scalar == 0 and not any(value.data.tobytes())
    work = Scatter(kind=kind, **sizes, into_zeros=into_zeros, dtype=data.dtype)
    return cast(computed_by(work, x.shape, *[data][into_zeros:], rows, updates), x.dtype)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, kernel = node[0], node.get("kernel_shape")
    strides, pads = node.get("strides", [1] * len(kernel)), node.get("pads", [0] * 2 * len(kernel))
    axes = zip(x.shape[2:], kernel, strides, pads[: len(kernel)], pads[len(kernel) :], strict=True)
    sizes = [(size - 1) * stride + span - before - after for size, span, stride, before, after in axes]
    zeros = filled(node.numbers(2, default=(*x.shape[:2], *sizes)), 0, x.dtype)
    if node[1].shape != x.shape:
        raise ValueError(f"indices of shape {node[1].shape} do not suit data of shape {x.shape}")
    return _scatter(None, zeros, normalised(node, node[1], zeros.size), x)
