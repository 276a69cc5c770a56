"""Constructors that simplify as they build: constants fold, views compose, and layout changes sink.

A convolution gives its channels-last result behind a view marked `layout`. Whatever can work in either layout moves
that view from its input to its output, where the next convolution's own transpose cancels it.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilescout.graph.extents import broadcast_shapes, folded_sizes, require_equal_ranges
from tilescout.graph.tensor import Shape, Tensor, constant, filled, is_ranged
from tilescout.ir.dtypes import converted, is_float
from tilescout.ir.elementwise import operation, result_type
from tilescout.ir.operand import strided_view
from tilescout.ir.sizes import Extent, Size, highest
from tilescout.ops.layers import Reduce

# For each axis of a view's source: the axis of the view that walks it (None to stay put), the start and the step.
Picks = tuple[tuple[int | None, Extent, int], ...]


_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


def apply(op: str, *operands: Tensor | float, dtype: str | None = None) -> Tensor:
    """An elementwise operation. A Python number takes the type of the last tensor."""
    like = [each for each in operands if isinstance(each, Tensor)][-1]
    inputs = tuple(each if isinstance(each, Tensor) else constant(each, like.dtype) for each in operands)
    dtype = dtype or result_type(op, *(each.dtype for each in inputs))
    shape = broadcast_shapes(*(each.shape for each in inputs))
    if op in _NEUTRAL and inputs[1].scalar == _NEUTRAL[op] and inputs[0].shape == shape:
        return inputs[0]
    if op == inputs[0].op == "not":
        return inputs[0].inputs[0]
    if order := next((layout_of(each) for each in inputs if each.shape == shape and layout_of(each)), None):
        inner = (each if each.size == 1 and not each.rank else stored_in(each, order) for each in inputs)
        return in_layout(apply(op, *inner, dtype=dtype), order)
    result = Tensor(op, inputs, shape, dtype)
    # Quantised weights stay as they are until the kernels that read them are known.
    return result if op == "dequantise" else fold(result)


def fold(tensor: Tensor) -> Tensor:
    """An elementwise operation on constants as a constant."""
    if not all(each.known for each in tensor.inputs):
        return folded_sizes(tensor) if all(each.folded for each in tensor.inputs) else tensor
    with np.errstate(all="ignore"):
        values = operation(tensor.op).numpy(*(_without_repeats(each.data) for each in tensor.inputs))
        result = converted(np.asarray(values), tensor.dtype)
    return constant(result if result.shape == tensor.shape else np.broadcast_to(result, tensor.shape))


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """With one element along each axis that it is broadcast along, so that folding it takes no memory."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)


def reshape(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    shape = tuple(size if isinstance(size, Size) else int(size) for size in shape)
    if math.prod(shape) != x.size or any(highest(size) < 0 for size in shape):
        require_equal_ranges([x.size], [math.prod(shape)])
        raise ValueError(f"a tensor of shape {x.shape} cannot take the shape {shape}")
    if shape == x.shape:
        return x
    if x.folded and not is_ranged(shape):
        return constant(x.data.reshape(shape), x.dtype)
    return x.storage if x.storage.shape == shape else Tensor("reshape", (x.storage,), shape, x.dtype)


def view(x: Tensor, shape: Shape, picks: Picks) -> Tensor:
    if x.op == "view":
        x, picks = x.inputs[0], compose(x["picks"], picks)
    if 0 in shape:
        return filled(shape, 0, x.dtype)
    fixed = not is_ranged((*shape, *(start for _, start, _ in picks)))
    if x.known and fixed:
        data = _without_repeats(x.data)
        kept = tuple(pick if size > 1 else (None, 0, 0) for pick, size in zip(picks, data.shape, strict=True))
        offset, steps = strides(data.shape, kept, len(shape))
        return constant(strided_view(data, shape, steps, offset))
    if x.folded and fixed:
        offset, steps = strides(x.shape, picks, len(shape))
        return constant(x.data.take(strided_view(np.arange(x.size), shape, steps, offset)), x.dtype)
    if shape == x.shape and picks == identity(shape):
        return x
    return Tensor("view", (x,), shape, x.dtype, {"picks": picks})


def identity(shape: Shape) -> Picks:
    return tuple((axis, 0, 1) for axis in range(len(shape)))


def compose(inner: Picks, outer: Picks) -> Picks:
    """The picks of a view of a view."""
    return tuple(
        (None, start, 0) if axis is None else (outer[axis][0], start + step * outer[axis][1], step * outer[axis][2])
        for axis, start, step in inner
    )


def strides(source: Shape, picks: Picks, rank: int, given: Shape | None = None) -> tuple[Extent, Shape]:
    """Where a view starts in its source, and how far each of its axes moves. The source is dense, or has `given`."""
    offset, steps = 0, [0] * rank
    for source_axis, (axis, start, step) in enumerate(picks):
        stride = given[source_axis] if given else math.prod(source[source_axis + 1 :])
        offset += start * stride
        if axis is not None:
            steps[axis] += step * stride
    return offset, tuple(steps)


def broadcast_picks(source: Shape, shape: Shape) -> Picks:
    extra = len(shape) - len(source)
    return tuple(
        (axis + extra, 0, 1) if size == shape[axis + extra] else (None, 0, 0) for axis, size in enumerate(source)
    )


def broadcast(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    shape = tuple(shape)
    if broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"a tensor of shape {x.shape} does not broadcast to {shape}")
    return reshape(x, shape) if x.size == math.prod(shape) else view(x, shape, broadcast_picks(x.shape, shape))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{list(order)} is not an order of {x.rank} axes")
    if x.op == "dequantise" and x.inputs[0].known:
        return apply(x.op, *(transpose(with_rank(each, x.rank), order) for each in x.inputs), dtype=x.dtype)
    picks = tuple((list(order).index(axis), 0, 1) for axis in range(x.rank))
    return view(x, tuple(x.shape[axis] for axis in order), picks)


def swap_last(x: Tensor) -> Tensor:
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def narrow(x: Tensor, axis: int, kept: range) -> Tensor:
    """A slice along one axis."""
    return part(x, axis, kept.start, len(kept), kept.step)


def part(x: Tensor, axis: int, start: Extent, count: Extent, step: int = 1) -> Tensor:
    """The same, where the start or the count may be read at call time."""
    if count == x.shape[axis] and (step == 1 or count in (0, 1)):
        return x
    if x.op == "concat" and x["axis"] == axis and step == 1 and is_ranged(x.shape):
        starts = itertools.accumulate((each.shape[axis] for each in x.inputs), initial=0)
        for first, each in zip(starts, x.inputs, strict=False):
            if (first, each.shape[axis]) == (start, count):
                return each
    if order := layout_of(x):
        return in_layout(part(x.inputs[0], order[axis], start, count, step), order)
    picks = tuple((each, start, step) if each == axis else (each, 0, 1) for each in range(x.rank))
    return view(x, resized(x.shape, axis, count), picks)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len({(resized(each.shape, axis, 0), each.dtype) for each in parts}) > 1:
        for each in parts:
            require_equal_ranges(resized(parts[0].shape, axis, 0), resized(each.shape, axis, 0))
        raise ValueError(f"tensors of shapes {[each.shape for each in parts]} do not join along axis {axis}")
    parts = [each for each in parts if not each.empty] or parts
    if len(parts) == 1:
        return parts[0]
    if all(each.folded for each in parts):
        return constant(np.concatenate([each.data for each in parts], axis), parts[0].dtype)
    if order := next(filter(None, map(layout_of, parts)), None):
        return in_layout(concat([stored_in(each, order) for each in parts], order[axis]), order)
    shape = resized(parts[0].shape, axis, sum(each.shape[axis] for each in parts))
    return Tensor("concat", tuple(parts), shape, parts[0].dtype, {"axis": axis})


def padded(x: Tensor, axis: int, length: Extent) -> Tensor:
    """With zeros after the end of an axis, up to this length."""
    return concat([x, filled(resized(x.shape, axis, length - x.shape[axis]), 0, x.dtype)], axis)


def reduce(kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """One of `Reduce`'s kinds over some axes, which stay with one element each. The type has 32 or 64 bits."""
    if x.known:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        extent = math.prod(x.shape[axis] for axis in axes)
        work = Reduce(kind=kind, outer=1, extent=extent, inner=math.prod(shape), dtype=x.dtype)
        with np.errstate(all="ignore"):
            return constant(work.reference({"x": np.moveaxis(x.data, axes, range(len(axes)))}).reshape(shape), x.dtype)
    if x.folded and kind in ("sum", "prod"):
        return constant(getattr(np, kind)(x.data, tuple(axes), keepdims=True), x.dtype)
    if order := layout_of(x):
        return in_layout(reduce(kind, x.inputs[0], [order[axis] for axis in axes]), order)
    remaining = sorted(axes)
    while remaining:
        # Neighbouring axes are one axis in memory.
        first = last = remaining.pop()
        while remaining and remaining[-1] == first - 1:
            first = remaining.pop()
        shape = (*x.shape[:first], *[1] * (last + 1 - first), *x.shape[last + 1 :])
        x = Tensor("reduce", (x,), shape, x.dtype, {"kind": kind, "first": first, "last": last})
    return x


def widened(x: Tensor) -> Tensor:
    """In a type that a reduction takes, and that holds every value."""
    if is_float(x.dtype):
        return cast(x, "float64" if x.dtype == "float64" else "float32")
    return x if x.dtype.endswith(("32", "64")) else cast(x, "int32")


def positions(shape: Shape, axis: int, dtype: str = "int64") -> Tensor:
    """Each element's index along one axis, shaped to broadcast."""
    length = shape[axis]
    row = Tensor("positions", (), (length,), dtype) if isinstance(length, Size) else constant(np.arange(length), dtype)
    own = (length, *[1] * (len(shape) - 1 - axis))
    return view(row, own, identity(row.shape))


def channels_last(x: Tensor) -> Tensor:
    return transpose(x, (0, *range(2, x.rank), 1))


def channels_first(x: Tensor) -> Tensor:
    return in_layout(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def in_layout(stored: Tensor, order: Shape) -> Tensor:
    """A transpose that later operations carry along instead of computing."""
    if stored.known:
        return transpose(stored, order)
    picks = tuple((order.index(axis), 0, 1) for axis in range(stored.rank))
    shape = tuple(stored.shape[axis] for axis in order)
    return Tensor("view", (stored,), shape, stored.dtype, {"picks": picks, "layout": order})


def layout_of(x: Tensor) -> Shape | None:
    return x.attributes.get("layout") if x.op == "view" else None


def with_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A scalar, or a vector shaped to broadcast along one axis."""
    return reshape(x, () if x.size == 1 else (x.size, *[1] * (rank - 1 - axis)))


def resized(shape: Shape, axis: int, size: Extent) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def stored_in(x: Tensor, order: Shape) -> Tensor:
    """What `in_layout` would turn into x."""
    if layout_of(x) == order:
        return x.inputs[0]
    return transpose(with_rank(x, len(order)), [order.index(axis) for axis in range(len(order))])
