"""Converters for operators that rearrange or pick elements."""

import itertools
import math
from typing import Any

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, reshape
from tilescout.graph.node import FLOATS, Declined, Node, axis_of, converts
from tilescout.graph.tensor import Tensor, constant, filled
from tilescout.ops import layers


@converts("Identity")
def _identity(node: Node) -> Tensor:
    return node[0]


@converts("Dropout")
def _dropout(node: Node) -> list[Tensor]:
    if node[2] is not None and (not node[2].known or node[2].scalar):
        raise ValueError("training mode is unsupported")
    return [node[0], filled(node[0].shape, 1, "bool")]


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
    pairs = list(zip(node.numbers(1), node[0].shape, strict=True))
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
    sizes = node.numbers(1, "split") or [-(-x.shape[axis] // count)] * count
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [algebra.narrow(x, axis, range(x.shape[axis])[start:end]) for start, end in edges]


@converts("Concat")
def _concat(node: Node) -> Tensor:
    return algebra.concat(node.inputs, axis_of(node.get("axis", 1), node[0].rank))


@converts("Pad")
def _pad(node: Node) -> Tensor:
    x, pads = node[0], node.numbers(1, "pads")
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


@converts("Gather")
def _gather(node: Node) -> Tensor:
    x, indices = node.inputs
    axis = axis_of(node.get("axis", 0), x.rank)
    node.guard(indices, x.shape[axis])
    return gather(x, indices, axis)


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if indices.rank == 1 and (order := algebra.layout_of(x)):
        return algebra.in_layout(gather(x.inputs[0], indices, order[axis]), order)
    extent, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if x.known and indices.known:
        return constant(np.take(x.data, indices.data, axis))
    if indices.scalar is not None:
        return reshape(algebra.narrow(x, axis, range(indices.scalar % extent, indices.scalar % extent + 1)), shape)
    if not extent and indices.size:
        raise ValueError("it gathers from an empty axis")
    layer = layers.Gather(math.prod(x.shape[:axis]), extent, math.prod(x.shape[axis + 1 :]), indices.size, x.dtype)
    return Tensor("layer", (x, cast(indices, "int64")), shape, x.dtype, {"layer": layer})


@converts("GatherElements", "ScatterElements", "Scatter", "GatherND", "ScatterND")
def _indexed(node: Node) -> Any:
    """Relax's code for these trusts its indices, so they are checked, and brought into range, on their way to it."""
    x, indices = node[0], cast(node[1], "int64")
    if node.op.endswith("ND"):
        first = node.get("batch_dims", 0)
        extents = x.shape[first : first + indices.shape[-1]]
        for place, extent in enumerate(extents):
            node.guard(algebra.narrow(indices, indices.rank - 1, range(place, place + 1)), extent)
        limits = constant(extents, indices.dtype)
    else:
        limits = constant(x.shape[axis_of(node.get("axis", 0), x.rank)], indices.dtype)
        node.guard(indices, limits.scalar)
    forward = apply("where", apply("less", indices, 0), apply("add", indices, limits), indices)
    node.inputs[1] = apply("minimum", apply("maximum", forward, 0), apply("subtract", limits, 1))
    raise Declined
