"""Converters for operators that rearrange elements."""

import itertools
import math

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.node import Node, axis_of, converts
from tilescout.graph.onnx.reader import dtype_of
from tilescout.graph.tensor import Tensor, constant, filled
from tilescout.ir.dtypes import FLOATS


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
        shape[shape.index(-1)] = x.size // max(1, -math.prod(shape))
    return reshape(x, shape)


@converts("Flatten")
def _flatten(node: Node) -> Tensor:
    shape, axis = node[0].shape, node.get("axis", 1)
    return reshape(node[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converts("Squeeze")
def _squeeze(node: Node) -> Tensor:
    x = node[0]
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = {axis_of(axis, x.rank) for axis in node.numbers(1, "axes", ones)}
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
    return algebra.broadcast(node[0], np.broadcast_shapes(node[0].shape, node.numbers(1)))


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
        x = algebra.narrow(x, axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


@converts("Split")
def _split(node: Node) -> list[Tensor]:
    x, count = node[0], len(node.wanted)
    axis = axis_of(node.get("axis", 0), x.rank)
    sizes = [int(size) for size in node.numbers(1, "split", ())]
    if sizes and (sum(sizes), len(sizes)) != (x.shape[axis], count):
        raise ValueError(f"the sizes {sizes} do not split an axis of {x.shape[axis]} into {count} parts")
    sizes = sizes or [-(-x.shape[axis] // count)] * count
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [algebra.narrow(x, axis, range(x.shape[axis])[start:end]) for start, end in edges]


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
        cut_before, cut_after = (max(0, -size) for size in margins)
        added = [max(0, size) for size in margins]
        if mode == "constant":
            before, after = (algebra.broadcast(value, algebra.resized(x.shape, axis, size)) for size in added)
            x = algebra.concat([before, x, after], axis)
            x = algebra.narrow(x, axis, range(cut_before, x.shape[axis] - cut_after))
        elif any(margins):
            x = gather(x, constant(np.pad(np.arange(cut_before, x.shape[axis] - cut_after), added, mode)), axis)
    return x


@converts("CumSum")
def _cumulative_sum(node: Node) -> Tensor:
    x = cast(node[0], "float32" if node[0].dtype in FLOATS else node[0].dtype)
    if not x.size:
        return node[0]
    axis = axis_of(node.numbers(1)[0], x.rank)
    length, backward = x.shape[axis], node.get("reverse")

    def shifted(x: Tensor, distance: int) -> Tensor:
        zeros = filled(algebra.resized(x.shape, axis, distance), 0, x.dtype)
        kept = algebra.narrow(x, axis, range(distance, length) if backward else range(length - distance))
        return algebra.concat([kept, zeros] if backward else [zeros, kept], axis)

    x = shifted(x, 1) if node.get("exclusive") else x
    # Each round doubles the number of terms that an element holds.
    for power in range((length - 1).bit_length()):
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
