"""Find the transpose that a chain of views and reshapes amounts to."""

import math

from tilescout.graph import algebra
from tilescout.graph.algebra import reshape
from tilescout.graph.tensor import Shape, Tensor
from tilescout.graph.walks import Walk, walks


def shortened(tensor: Tensor) -> Tensor | None:
    """A chain of transposes and reshapes as one transpose, or as none."""
    for source, walk in reversed(list(walks(tensor))):
        if source.size != tensor.size or walk.offset != 0 or tensor.empty:
            continue
        if walk == Walk.dense(tensor.shape):
            return Tensor("reshape", (source.storage,), tensor.shape, tensor.dtype)
        if source is not tensor.inputs[0] and (stored := _storage_order(tensor.shape, walk)):
            order = tuple(map(stored.index, range(tensor.rank)))
            return algebra.transpose(reshape(source, [tensor.shape[axis] for axis in stored]), order)
    return None


def carried(tensor: Tensor) -> Tensor:
    """The same values, with a transpose marked as a layout, so that the next operation works on what is stored."""
    short = shortened(tensor) or tensor
    return algebra.in_layout(short.inputs[0], order) if (order := transposed_by(short)) else tensor


def transposed_by(tensor: Tensor) -> tuple[int, ...] | None:
    """The order of the axes, if the tensor is a transpose and no more."""
    if tensor.op != "view" or tensor.size != (source := tensor.inputs[0]).size or tensor.rank != source.rank:
        return None
    if set(tensor["picks"]) != set(algebra.identity(tensor.shape)):
        return None
    order = tuple(map(tensor["picks"].index, algebra.identity(tensor.shape)))
    return order if tensor.shape == tuple(source.shape[axis] for axis in order) else None


def _storage_order(shape: Shape, walk: Walk) -> tuple[int, ...] | None:
    """The axes from the outermost in memory, if the walk is a transpose. Axes of one element go first."""
    if walk.strides is None:
        return None
    by_stride = {stride: axis for axis, stride in enumerate(walk.strides) if shape[axis] != 1}
    inner: list[int] = []
    while (axis := by_stride.pop(math.prod(shape[each] for each in inner), None)) is not None:
        inner.insert(0, axis)
    order = (*(axis for axis, size in enumerate(shape) if size == 1), *inner)
    return order if len(order) == len(shape) else None
