"""Converters for operators that take indices or coordinates. No value of theirs causes an access out of bounds."""

import functools
import math
from typing import Any

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, narrow, positions, reshape
from tilescout.graph.extents import known_bounds
from tilescout.graph.kernels import computed_by
from tilescout.graph.onnx.converters.arithmetic import is_nan
from tilescout.graph.onnx.converters.relax import through_relax
from tilescout.graph.onnx.node import Declined, Node, axis_of, converts
from tilescout.graph.onnx.reader import onnx
from tilescout.graph.tensor import Shape, Tensor, constant, filled
from tilescout.ir.sizes import Extent, highest, lowest
from tilescout.ops import movement

# A region of interest takes time in proportion to its area, so its corners must lie within this many images.
_REGION_REACH = 16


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
    if x.folded and indices.known:
        return constant(np.take(x.data, indices.data, axis), x.dtype)
    if indices.folded and indices.size == 1 and (lowest(index := indices.data.item()) >= 0 or highest(index) < 0):
        return reshape(algebra.part(x, axis, index + extent * (highest(index) < 0), 1), shape)
    if extent == 0 and not indices.empty:
        raise ValueError("it gathers from an empty axis")
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    work = movement.Gather(outer=outer, extent=extent, inner=inner, count=indices.size, dtype=x.dtype)
    return computed_by(work, shape, x, cast(indices, "int64"))


@converts("GatherElements", "GatherND")
def _gather_rows(node: Node) -> Tensor:
    given, shape, rank = coordinates_of(node)
    rows, row_shape = flat_rows(node, given, shape, range(rank)), node[0].shape[rank:]
    if 0 in row_shape:
        return filled(rows.shape + row_shape, 0, node[0].dtype)
    return gather(reshape(node[0], (node[0].size // math.prod(row_shape), *row_shape)), rows, 0)


def coordinates_of(node: Node) -> tuple[dict[int, Tensor], Shape, int]:
    """A node's indices for each axis of the data that has them, their shape, and the number of axes that it indexes."""
    x, indices = node[0], node[1]
    if node.op.endswith("ND"):
        batch, (*shape, depth) = node.get("batch_dims", 0), indices.shape
        joined = indices.op == "concat" and indices["axis"] == len(shape) and len(indices.inputs) == depth
        parts = indices.inputs if joined else [narrow(indices, len(shape), range(x, x + 1)) for x in range(depth)]
        given, rank = {axis: reshape(each, shape) for axis, each in enumerate(parts, batch)}, batch + depth
    else:
        given, rank, shape = {axis_of(node.get("axis", 0), x.rank): indices}, x.rank, list(indices.shape)
    implicit = [axis for axis in range(rank) if axis not in given]
    uneven = len(shape) != rank and not node.op.endswith("ND")
    if rank > x.rank or uneven or any(highest(x.shape[axis] - shape[axis]) < 0 for axis in implicit):
        raise ValueError(f"indices of shape {indices.shape} do not suit data of shape {x.shape}")
    for axis in implicit:
        node.assume(x.shape[axis] - shape[axis])
    return given, tuple(shape), rank


def flat_rows(node: Node, given: dict[int, Tensor], shape: Shape, axes: range) -> Tensor:
    """The flat index over these axes of the data. Along one that is not given, an index has its own position."""
    sizes = node[0].shape[: axes.stop]
    coordinates = {
        axis: normalised(node, given[axis], sizes[axis]) if axis in given else positions(shape, axis) for axis in axes
    }
    offsets = (apply("multiply", index, math.prod(sizes[axis + 1 :])) for axis, index in coordinates.items())
    return algebra.broadcast(functools.reduce(functools.partial(apply, "add"), offsets), shape)


def normalised(node: Node, indices: Tensor, extent: Extent) -> Tensor:
    """Range-checked indices, with negative ones wrapped."""
    node.guard(indices, extent)
    indices = cast(indices, "int64")
    if known_bounds(indices) and not indices.known:
        return indices
    return apply("where", apply("less", indices, 0), apply("add", indices, extent), indices)


@converts("OneHot")
def _one_hot(node: Node) -> Tensor:
    indices, depth, values = cast(node[0], "int64"), int(node.numbers(1)[0]), reshape(node[2], (2,))
    axis = axis_of(node.get("axis", -1), indices.rank + 1)
    indices = reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if node.opset >= 11:
        indices = apply("where", apply("less", indices, 0), apply("add", indices, depth), indices)
    hot = apply("equal", indices, positions(algebra.resized(indices.shape, axis, depth), axis))
    return apply("where", hot, *(reshape(narrow(values, 0, range(side, side + 1)), ()) for side in (1, 0)))


@converts("RoiAlign")
def _roi_align(node: Node) -> Tensor:
    """Relax checks no bounds in RoiAlign, MaxRoiPool or GridSample, so their operands are clipped first."""
    corners = _corners(node, node[1])
    centred = node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "") == "half_pixel"
    if centred:
        # Relax takes the half pixel off before it scales the corners, and ONNX after.
        corners = apply("add", corners, 0.5 - 0.5 / node.get("spatial_scale", 1.0))
    node.inputs[1:] = corners, _batch_indices(node, node[2])
    (result,) = through_relax(onnx.helper.make_node(node.op, [], [], **node.attributes), node, {"": node.opset})
    if not centred or node.get("sampling_ratio"):
        return result
    # A region with no width or no height has no samples, and Relax divides by their number.
    empty = (apply("less_equal", *(narrow(corners, 1, range(at, at + 1)) for at in ends)) for ends in ((2, 0), (3, 1)))
    return apply("where", reshape(apply("or", *empty), (corners.shape[0], 1, 1, 1)), 0, result)


@converts("MaxRoiPool")
def _roi_pool(node: Node) -> Any:
    images = _batch_indices(node, _clipped(narrow(node[1], 1, range(1)), node[0].shape[0] + 1))
    corners = _corners(node, narrow(node[1], 1, range(1, 5)))
    node.inputs[1] = algebra.concat([cast(images, corners.dtype), corners], 1)
    raise Declined


@converts("GridSample")
def _grid_sample(node: Node) -> Any:
    x = node[0]
    if node.get("padding_mode") == "reflection" and node.get("align_corners"):
        # Relax divides by the distance between an axis's ends. Two equal pixels reflect as one does.
        node.inputs[0] = algebra.broadcast(x, (*x.shape[:2], *(2 if size == 1 else size for size in x.shape[2:])))
    node.inputs[1] = _clipped(node[1], 2**29 // max(1, *node[0].shape[2:]))
    raise Declined


@converts("AffineGrid")
def _affine_grid(node: Node) -> Tensor:
    theta, (images, _, *sizes), aligned = algebra.widened(node[0]), node.numbers(1), node.get("align_corners")
    rank = len(sizes)
    if theta.shape != (images, rank, rank + 1):
        raise ValueError(f"matrices of shape {theta.shape} do not suit {images} images of shape {tuple(sizes)}")
    if aligned and 1 in sizes:
        raise ValueError("with align_corners, an axis of one pixel would have to lie at both -1 and 1")
    columns = (narrow(theta, 2, range(column, column + 1)) for column in range(rank + 1))
    *factors, grid = (reshape(column, (images, *[1] * rank, rank)) for column in columns)
    # The first column is for the last axis.
    for axis, (size, factor) in enumerate(zip(sizes, reversed(factors), strict=True), 1):
        centres = np.linspace(-1, 1, size) if aligned else (2 * np.arange(size) + 1) / size - 1
        places = algebra.along(constant(centres, theta.dtype), axis, rank + 2)
        grid = apply("add", grid, apply("multiply", factor, places))
    return cast(grid, node[0].dtype)


def _batch_indices(node: Node, indices: Tensor) -> Tensor:
    count = node[0].shape[0]
    return apply("minimum", apply("maximum", normalised(node, cast(indices, "int64"), count), 0), count - 1)


def _corners(node: Node, corners: Tensor) -> Tensor:
    reach = math.ceil(_REGION_REACH * max(64, *node[0].shape[2:]) / node.get("spatial_scale", 1.0))
    bounded = _clipped(corners, reach + 1)
    node.guard(cast(bounded, "int64"), reach)
    return bounded


def _clipped(values: Tensor, limit: int) -> Tensor:
    """Floats clipped to ±limit, with the lower limit for a NaN."""
    values = algebra.widened(values)
    return apply("where", is_nan(values), -limit, apply("minimum", apply("maximum", values, -limit), limit))
