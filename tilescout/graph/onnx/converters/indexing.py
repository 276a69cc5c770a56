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
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import Extent, highest, lowest
from tilescout.ops import layers

_SCATTER_KINDS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}
# A region of interest takes time in proportion to its area, so its corners must lie within this many images.
_REGION_REACH = 16
# One float32 accumulator stays within about 2e-4 of a sum this long, even if its terms are equal.
_MOST_FLOAT32_UPDATES = 16384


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
    work = layers.Gather(outer=outer, extent=extent, inner=inner, count=indices.size, dtype=x.dtype)
    return computed_by(work, shape, x, cast(indices, "int64"))


@converts("GatherElements", "GatherND")
def _gather_rows(node: Node) -> Tensor:
    rows, row_shape = _rows(node)
    if 0 in row_shape:
        return filled(rows.shape + row_shape, 0, node[0].dtype)
    return gather(reshape(node[0], (node[0].size // math.prod(row_shape), *row_shape)), rows, 0)


@converts("ScatterElements", "Scatter", "ScatterND")
def _scatter_rows(node: Node) -> Tensor:
    rows, row_shape = _rows(node)
    if node[2].shape != rows.shape + row_shape:
        raise ValueError(f"its updates have the shape {node[2].shape}, and its indices need {rows.shape + row_shape}")
    if (reduction := node.get("reduction", "none")) not in _SCATTER_KINDS:
        raise ValueError(f"the reduction {reduction} is unsupported")
    x, updates = node[0], node[2]
    if reduction == "add" and x.dtype in FLOATS and highest(_most_updates(node, rows)) > _MOST_FLOAT32_UPDATES:
        x, updates = cast(x, "float64"), cast(updates, "float64")
    return cast(_scatter(_SCATTER_KINDS[reduction], x, rows, updates), node[0].dtype)


def _most_updates(node: Node, rows: Tensor) -> Extent:
    """How many updates one element can get."""
    if rows.known:
        return int(np.unique(rows.data, return_counts=True)[1].max(initial=0))
    return rows.size if node.op.endswith("ND") else rows.shape[node.get("axis", 0)]


def _rows(node: Node) -> tuple[Tensor, Shape]:
    """View the data as a list of rows. Returns the flat index of each row that the node selects, and a row's shape."""
    x, indices = node[0], node[1]
    if node.op.endswith("ND"):
        batch, (*shape, depth) = node.get("batch_dims", 0), indices.shape
        parts = (reshape(narrow(indices, len(shape), range(part, part + 1)), shape) for part in range(depth))
        given, rank = dict(enumerate(parts, batch)), batch + depth
    else:
        given, rank, shape = {axis_of(node.get("axis", 0), x.rank): indices}, x.rank, list(indices.shape)
    implicit = [axis for axis in range(rank) if axis not in given]
    uneven = len(shape) != rank and not node.op.endswith("ND")
    if rank > x.rank or uneven or any(highest(x.shape[axis] - shape[axis]) < 0 for axis in implicit):
        raise ValueError(f"indices of shape {indices.shape} do not suit data of shape {x.shape}")
    for axis in implicit:
        node.assume(x.shape[axis] - shape[axis])
    coordinates = {axis: positions(tuple(shape), axis) for axis in implicit}
    coordinates |= {axis: _normalised(node, each, x.shape[axis]) for axis, each in given.items()}
    offsets = (apply("multiply", index, math.prod(x.shape[axis + 1 : rank])) for axis, index in coordinates.items())
    return algebra.broadcast(functools.reduce(functools.partial(apply, "add"), offsets), shape), x.shape[rank:]


def _scatter(kind: str | None, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    if updates.empty:
        return x
    if x.empty:
        raise ValueError("it scatters into an empty tensor")
    data, updates = (algebra.widened(each) if kind else each for each in (x, updates))
    inner = updates.size // rows.size
    work = layers.Scatter(kind=kind, extent=x.size // inner, inner=inner, count=rows.size, dtype=data.dtype)
    result = computed_by(work, x.shape, data, rows, updates)
    if kind is None and all(each.known for each in result.inputs):
        values = data.data.reshape(-1, inner).copy()
        values[rows.data.reshape(-1)] = updates.data.reshape(-1, inner)
        return constant(values.reshape(x.shape))
    return cast(result, x.dtype)


def _normalised(node: Node, indices: Tensor, extent: Extent) -> Tensor:
    """Range-checked indices, with negative ones wrapped."""
    node.guard(indices, extent)
    indices = cast(indices, "int64")
    if known_bounds(indices) and not indices.known:
        return indices
    return apply("where", apply("less", indices, 0), apply("add", indices, extent), indices)


@converts("MaxUnpool")
def _max_unpool(node: Node) -> Tensor:
    x, kernel = node[0], node.get("kernel_shape")
    strides, pads = node.get("strides", [1] * len(kernel)), node.get("pads", [0] * 2 * len(kernel))
    axes = zip(x.shape[2:], kernel, strides, pads[: len(kernel)], pads[len(kernel) :], strict=True)
    sizes = [(size - 1) * stride + span - before - after for size, span, stride, before, after in axes]
    zeros = filled(node.numbers(2, default=(*x.shape[:2], *sizes)), 0, x.dtype)
    if node[1].shape != x.shape:
        raise ValueError(f"indices of shape {node[1].shape} do not suit data of shape {x.shape}")
    return _scatter(None, zeros, _normalised(node, node[1], zeros.size), x)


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
    return apply("minimum", apply("maximum", _normalised(node, cast(indices, "int64"), count), 0), count - 1)


def _corners(node: Node, corners: Tensor) -> Tensor:
    reach = math.ceil(_REGION_REACH * max(64, *node[0].shape[2:]) / node.get("spatial_scale", 1.0))
    bounded = _clipped(corners, reach + 1)
    node.guard(cast(bounded, "int64"), reach)
    return bounded


def _clipped(values: Tensor, limit: int) -> Tensor:
    """Floats clipped to ±limit, with the lower limit for a NaN."""
    values = algebra.widened(values)
    return apply("where", is_nan(values), -limit, apply("minimum", apply("maximum", values, -limit), limit))
