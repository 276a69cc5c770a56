"""Converters for operators that rearrange elements."""

import itertools
import math

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.extents import Unequal, broadcast_shapes, require_equal_ranges
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.node import Node, axis_of, converts, require
from tilescout.graph.onnx.reader import dtype_of
from tilescout.graph.tensor import Tensor, constant, filled, is_ranged
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import Extent, Size, SizeError, highest, lowest, maximum, minimum, symbols_of


@converts("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@converts("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    if node[2] is not None and (not node[2].known or node[2].scalar):
        raise ValueError("training mode is unsupported")
    return [node[0], filled(node[0].shape, 1, "bool" if node.opset >= 10 else node[0].dtype)]


@converts("Shape")
def _shape(node: Node) -> Tensor:
    return constant(node[0].shape[node.get("start") : node.get("end")], "int64")


@converts("Size")
def _size(node: Node) -> Tensor:
    return constant(node[0].size, "int64")


@converts("ConstantOfShape")
def _constant_of_shape(node: Node) -> Tensor:
    value = node.get("value", np.zeros(1, np.float32))
    return filled(node.numbers(0), value.item(), value.dtype.name)


@converts("Reshape")
def _reshape(node: Node) -> Tensor:
    x, copies = node[0], not node.get("allowzero")
    shape = [x.shape[axis] if copies and size == 0 else size for axis, size in enumerate(node.numbers(1, "shape"))]
    if -1 in shape:
        rest = -math.prod(shape)
        shape[shape.index(-1)] = x.size // (rest if isinstance(rest, Size) else max(1, rest))
    for size in filter(symbols_of, shape):
        node.assume(size)
    return reshape(x, shape)


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    shape, axis = node[0].shape, node.get("axis", 1)
    return reshape(node[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x = node[0]
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if (axes := node.numbers(1, "axes")) is None and any(isinstance(n, Size) and lowest(n) < 2 for n in x.shape):
        raise SizeError("it has no `axes`, so its rank depends on whether a size is 1")
    dropped = {axis_of(axis, x.rank) for axis in (ones if axes is None else axes)}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(node: Node) -> Tensor:
    shape, axes = list(node[0].shape), node.numbers(1, "axes")
    for axis in sorted([axis_of(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return reshape(node[0], shape)


@converts("Transpose")
def _transpose(node: Node) -> Tensor:
    return algebra.transpose(node[0], node.get("perm", range(node[0].rank)[::-1]))


@converts("Expand")
def _expand(node: Node) -> Tensor:
    return algebra.broadcast(node[0], broadcast_shapes(node[0].shape, node.numbers(1)))


@converts("Tile")
def _tile(node: Node) -> Tensor:
    repeats, rank = node.numbers(1), node[0].rank
    if node.opset < 6:
        # It had one count, and an axis.
        repeats = algebra.resized((1,) * rank, axis_of(int(node.numbers(2)[0]), rank), int(repeats[0]))
    if len(repeats) != rank:
        raise ValueError(f"it has {len(repeats)} repeats for {rank} axes")
    pairs = list(zip(repeats, node[0].shape, strict=True))
    spaced = reshape(node[0], [each for _, size in pairs for each in (1, size)])
    return reshape(algebra.broadcast(spaced, list(itertools.chain(*pairs))), list(map(math.prod, pairs)))


@converts("SpaceToDepth")
def _space_to_depth(node: Node) -> Tensor:
    (images, channels, height, width), block = node[0].shape, node.get("blocksize")
    blocks = reshape(node[0], (images, channels, height // block, block, width // block, block))
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return reshape(algebra.transpose(blocks, order), (images, channels * block**2, height // block, width // block))


@converts("Slice")
def _slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.numbers(1, "starts"), node.numbers(2, "ends")
    axes, steps = node.numbers(3, "axes", range(len(starts))), node.numbers(4, "steps", [1] * len(starts))
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(given, x.rank)
        if is_ranged((x.shape[axis], start, end)):
            x = algebra.part(x, axis, *_ranged_slice(node, x.shape[axis], start, end, step), step)
        else:
            x = algebra.narrow(x, axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


def _ranged_slice(node: Node, length: Extent, start: Extent, end: Extent, step: int) -> tuple[Extent, Extent]:
    """The first index and the count."""

    def assumed(margin: Extent) -> bool:
        # The range of one dimension can say that a slice fits, but not the ranges of several.
        if fits := node.slices_fit and len(symbols_of(margin)) > 1 and highest(margin) >= 0:
            node.assume(margin)
        return fits

    def at_most(size: Extent, limit: Extent) -> Extent:
        return size if assumed(limit - size) else minimum(size, limit)

    def inside(index: Extent, least: int, most: Extent) -> Extent:
        if lowest(index) < 0 <= highest(index):
            if not node.slices_fit:
                raise Unequal(index, abs(index))
            node.assume(index)
            return at_most(index, most)
        return length - at_most(-index, length - least) if highest(index) < 0 else at_most(index, most)

    if step < 0:
        first = minimum(inside(start, 0, length - 1), length - 1)
        return first, _count(first - inside(end, -1, length - 1), -step)
    first, last = inside(start, 0, length), inside(end, 0, length)
    if step == 1 and assumed(last - first):
        return first, last - first
    return first, _count(last - first, step)


def _count(distance: Extent, step: int) -> Extent:
    return maximum(distance // step if distance % step == 0 else (distance + step - 1) // step, 0)


@converts("Range")
def _range(node: Node) -> Tensor:
    require(not all(each.known for each in node.inputs) and all(each.folded for each in node.inputs))
    (start,), (limit,), (step,) = map(node.numbers, range(3))
    count = _count(limit - start if step > 0 else start - limit, abs(step))
    steps = algebra.positions((count,), 0, node[0].dtype)
    return apply("add", apply("multiply", steps, step), start)


@converts("Split")
def _split(node: Node) -> list[Tensor]:
    x, count = node[0], len(node.wanted)
    axis = axis_of(node.get("axis", 0), x.rank)
    sizes = [size if isinstance(size, Size) else int(size) for size in node.numbers(1, "split", ())]
    if sizes and (sum(sizes), len(sizes)) != (x.shape[axis], count):
        require_equal_ranges([sum(sizes)], [x.shape[axis]])
        raise ValueError(f"the sizes {sizes} do not split an axis of {x.shape[axis]} into {count} parts")
    sizes = sizes or [_count(x.shape[axis], count)] * count
    edges = itertools.pairwise(minimum(edge, x.shape[axis]) for edge in itertools.accumulate(sizes, initial=0))
    return [algebra.part(x, axis, start, end - start) for start, end in edges]


@converts("Concat")
def _concat(node: Node) -> Tensor:
    return algebra.concat(node.inputs, axis_of(node.get("axis", 1), node[0].rank))


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x, pads = node[0], node.numbers(1, "pads" if node.opset > 1 else "paddings")
    mode = node.get("mode", "constant")
    value = constant(node.get("value", 0), x.dtype) if node[2] is None else reshape(node[2], ())
    axes = [axis_of(axis, x.rank) for axis in node.numbers(3, default=range(x.rank))]
    for axis, *margins in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        # A negative margin crops.
        cut_before, cut_after = (maximum(0, -size) for size in margins)
        added = [maximum(0, size) for size in margins]
        if mode == "constant":
            before, after = (algebra.broadcast(value, algebra.resized(x.shape, axis, size)) for size in added)
            x = algebra.concat([before, x, after], axis)
            node.assume(count := x.shape[axis] - cut_before - cut_after, "to crop no more than there is")
            x = algebra.part(x, axis, cut_before, maximum(count, 0))
        elif any(margins):
            x = gather(x, constant(np.pad(np.arange(cut_before, x.shape[axis] - cut_after), added, mode)), axis)
    return x


@converts("CumSum")
def _cumulative_sum(node: Node) -> Tensor:
    x = cast(node[0], "float32" if node[0].dtype in FLOATS else node[0].dtype)
    if x.empty:
        return node[0]
    axis = axis_of(node.numbers(1)[0], x.rank)
    length, backward = x.shape[axis], node.get("reverse")

    def shifted(x: Tensor, distance: int) -> Tensor:
        gap = minimum(distance, length)
        zeros = filled(algebra.resized(x.shape, axis, gap), 0, x.dtype)
        kept = algebra.part(x, axis, gap if backward else 0, length - gap)
        return algebra.concat([kept, zeros] if backward else [zeros, kept], axis)

    x = shifted(x, 1) if node.get("exclusive") else x
    # Each round doubles the number of terms that an element holds.
    for power in range((highest(length) - 1).bit_length()):
        x = apply("add", x, shifted(x, 2**power))
    return cast(x, node[0].dtype)


@converts("Trilu")
def _triangle(node: Node) -> Tensor:
    x = node[0]
    diagonals = apply("subtract", *(algebra.positions(x.shape, x.rank - back) for back in (1, 2)))
    edge = constant(0) if node[1] is None else reshape(node[1], ())
    return apply("where", apply("less_equal", *(edge, diagonals)[:: 1 if node.get("upper", 1) else -1]), x, 0)


@converts("EyeLike")
def _eye_like(node: Node) -> Tensor:
    dtype = dtype_of(node.get("dtype")) if node.get("dtype") else node[0].dtype
    rows, columns = node[0].shape
    return cast(constant(np.eye(rows, columns, node.get("k", 0), bool)), dtype)
