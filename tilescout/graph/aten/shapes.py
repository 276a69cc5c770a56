"""Converters for operators that make, rearrange or pick elements."""

import functools
import itertools
import math
from typing import Any

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, broadcast, cast, part, reshape
from tilescout.graph.aten.arithmetic import as_type
from tilescout.graph.aten.call import Call, converts, unless
from tilescout.graph.extents import broadcast_shapes
from tilescout.graph.onnx.converters.attention import SWAP_HEADS
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.tensor import Tensor, filled
from tilescout.ir.dtypes import is_float
from tilescout.ir.sizes import Extent, maximum, minimum


@converts("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _reshape(call: Call, x: Tensor, *_: Any) -> Tensor:
    return reshape(x, call.shape)


@converts("expand")
def _expand(call: Call, x: Tensor, *_: Any) -> Tensor:
    return broadcast(x, call.shape)


@converts("permute")
def _permute(call: Call, x: Tensor, order: list[int]) -> Tensor:
    axes = tuple(axis % x.rank for axis in order)
    # Heads that are split off a projection stay in its layout, through a rotary embedding and into attention.
    return algebra.in_layout(x, axes) if axes == SWAP_HEADS and x.op == "reshape" else algebra.transpose(x, axes)


def _from_start(index: Extent, length: Extent) -> Extent:
    return maximum(index + length, 0) if index < 0 else index


@converts("slice")
def _slice(call: Call, x: Tensor, axis: int, start: Extent | None, end: Any, step: int) -> Tensor:
    return part(x, axis % x.rank, _from_start(start or 0, x.shape[axis]), call.shape[axis], step)


@converts("select")
def _select(call: Call, x: Tensor, axis: int, index: Extent) -> Tensor:
    return reshape(part(x, axis % x.rank, _from_start(index, x.shape[axis]), 1), call.shape)


@converts("split_with_sizes")
def _split(call: Call, x: Tensor, sizes: list[Extent], axis: int) -> list[Tensor]:
    starts = itertools.accumulate(sizes, initial=0)
    return [part(x, axis % x.rank, start, size) for start, size in zip(starts, sizes, strict=False)]


@converts("flip")
def _flip(call: Call, x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = part(x, axis % x.rank, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@converts("cat")
def _cat(call: Call, parts: list[Tensor], axis: int) -> Tensor:
    parts, axis = [cast(each, call.dtype) for each in parts if not each.empty], axis % len(call.shape)
    if axis == 2 and len(parts) > 1:
        # A cache of keys keeps its own layout, and not that of the new ones.
        parts = [algebra.view(each, each.shape, algebra.identity(each.shape)) for each in parts]
    return algebra.concat(parts, axis)


@converts("slice_scatter")
def _slice_scatter(call: Call, x: Tensor, new: Tensor, axis: int, start: Any, end: Any, step: int) -> Tensor:
    unless(step != 1, "a step")
    axis, length = axis % x.rank, x.shape[axis]
    start = minimum(_from_start(start or 0, length), length)
    end = start + new.shape[axis]
    return _cat(call, [part(x, axis, 0, start), new, part(x, axis, end, length - end)], axis)


@converts("select_scatter")
def _select_scatter(call: Call, x: Tensor, new: Tensor, axis: int, index: Extent) -> Tensor:
    return _slice_scatter(call, x, reshape(new, algebra.resized(x.shape, axis % x.rank, 1)), axis, index, None, 1)


@converts("repeat")
def _repeat(call: Call, x: Tensor, counts: list[Extent]) -> Tensor:
    return call.onnx("Tile", algebra.with_rank(x, len(counts)), counts)


@converts("constant_pad_nd")
def _pad(call: Call, x: Tensor, margins: list[Extent], value: float) -> Tensor:
    axes = [-1 - number for number in range(len(margins) // 2)]
    return call.onnx("Pad", x, margins[::2] + margins[1::2], as_type(value, x.dtype), axes)


@converts("full", "full_like")
def _full(call: Call, like: Any, value: Any, *_: Any) -> Tensor:
    return broadcast(as_type(value, call.dtype), call.shape)


@converts("scalar_tensor")
def _scalar(call: Call, value: Any, *_: Any) -> Tensor:
    return as_type(value, call.dtype)


@converts("empty", "empty_strided", "empty_permuted")
def _empty(call: Call, *_: Any) -> Tensor:
    return filled(call.shape, 0, call.dtype)


@converts("arange.start_step")
def _arange(call: Call, start: Any, end: Any, step: Any, *_: Any) -> Tensor:
    dtype = "float64" if is_float(call.dtype) else "int64"
    steps = apply("multiply", algebra.positions(call.shape, 0, dtype), as_type(step, dtype))
    return apply("add", steps, as_type(start, dtype))


@converts("embedding")
def _embedding(call: Call, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return _index_select(call, table, 0, indices)


@converts("index_select")
def _index_select(call: Call, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return reshape(gather(x, call.guard(indices, x.shape[axis]), axis % x.rank), call.shape)


@converts("gather")
def _gather(call: Call, x: Tensor, axis: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    return call.onnx("GatherElements", x, call.guard(indices, x.shape[axis]), axis=axis)


@converts("index.Tensor", "_unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    unless(any(each.dtype in ("bool", "uint8") for each in given.values()), "a mask as an index")
    given = {axis: call.guard(each, x.shape[axis], wraps=True) for axis, each in given.items()}
    first, shape = min(given), broadcast_shapes(*(each.shape for each in given.values()))
    if max(given) - first >= len(given):
        # Indexed axes that are not neighbours come first in the result.
        x, first = algebra.transpose(x, [*given, *(axis for axis in range(x.rank) if axis not in given)]), 0
    picks = dict(enumerate((algebra.with_rank(each, len(shape)) for each in given.values()), first))
    if len(shape) == len(picks) and all(each.size == each.shape[axis - first] for axis, each in picks.items()):
        # Each runs along an axis of its own, as in a resize, so an image keeps its layout.
        for axis, each in picks.items():
            x = gather(x, broadcast(reshape(each, (each.size,)), (shape[axis - first],)), axis)
        return x
    end = first + len(picks)
    offsets = (
        apply("multiply", apply("mod", each, x.shape[axis]), math.prod(x.shape[axis + 1 : end]))
        for axis, each in picks.items()
    )
    rows = reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))
    return gather(rows, functools.reduce(functools.partial(apply, "add"), offsets), first)
