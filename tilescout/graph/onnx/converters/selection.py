"""Converters for TopK and NonMaxSuppression, the lengths of whose results the data may decide."""

import math

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, cast, narrow, part, reshape
from tilescout.graph.extents import require_equal_ranges
from tilescout.graph.kernels import kernel
from tilescout.graph.onnx.converters.indexing import gather
from tilescout.graph.onnx.node import Node, axis_of, converts
from tilescout.graph.tensor import Tensor, constant, filled
from tilescout.ir.sizes import Extent, lowest, maximum, minimum
from tilescout.ops.selection import NonMaxSuppression, TopK


@converts("TopK")
def _top_k(node: Node) -> list[Tensor]:
    axis = axis_of(node.get("axis", -1), node[0].rank)
    extent, order = node[0].shape[axis], [*(each for each in range(node[0].rank) if each != axis), axis]
    count = node.get("k") if node[1] is None else _size(node, node[1], "k", extent)
    if node[1] is not None and node[1].storage.op == "input":
        node.graph.usual_values[node[1].storage] = max(1, lowest(extent) // 2)
    node.assume(count, "a k that is not negative")
    node.assume(extent - count, f"k, which is {count}, to be at most {extent}")
    x = algebra.transpose(node[0], order)
    rows, shape = math.prod(x.shape[:-1]), (*x.shape[:-1], count)
    if 0 in shape:
        results = [filled(shape, 0, x.dtype), filled(shape, 0, "int64")]
    else:
        wide = algebra.widened(x)
        work = TopK(rows=rows, extent=extent, count=count, descending=bool(node.get("largest", 1)), dtype=wide.dtype)
        indices = kernel(work, shape, x=wide)
        starts = apply("multiply", algebra.positions((rows, 1), 0), extent)
        places = indices if rows == 1 else reshape(apply("add", reshape(indices, (rows, count)), starts), shape)
        results = [gather(reshape(x, (x.size,)), places, 0), indices]
    return [algebra.transpose(each, [order.index(axis) for axis in range(x.rank)]) for each in results]


def _size(node: Node, value: Tensor, what: str, most: Extent) -> Extent:
    value = reshape(value, (1,))
    return value.data.tolist()[0] if value.folded else node.measure(value, what, most)


@converts("NonMaxSuppression")
def _non_max_suppression(node: Node) -> Tensor:
    boxes, scores, limit = node[0], node[1], _scalar(node[2], "int64")
    thresholds = [_scalar(node[number], "float32") for number in (3, 4)]
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        require_equal_ranges(boxes.shape, scores.shape[::2])
        raise ValueError(f"boxes of shape {boxes.shape} do not suit scores of shape {scores.shape}")
    if thresholds[0].known and not 0 <= thresholds[0].scalar <= 1:
        raise ValueError(f"its iou_threshold is {thresholds[0].scalar}, and must be from 0 to 1")
    # Boxes that do not meet never suppress each other.
    thresholds[0] = apply("maximum", thresholds[0], 0)
    images, classes, count = scores.shape
    most = minimum(maximum(limit.data.tolist()[0], 0), count) if limit.folded else count
    if scores.empty or most == 0:
        return filled((0, 3), 0, "int64")
    if node.get("center_point_box"):
        # With a negative side a box overlaps nothing, as in ONNX Runtime.
        centre, half = narrow(boxes, 2, range(2)), apply("multiply", apply("relu", narrow(boxes, 2, range(2, 4))), 0.5)
        boxes = algebra.concat([apply("subtract", centre, half), apply("add", centre, half)], 2)
    sizes = {"images": images, "classes": classes, "boxes": count, "most": most}
    work = NonMaxSuppression(**sizes, pruned=node[4] is not None and not node[4].empty, dtype=scores.dtype)
    found = kernel(
        work, work.output.shape, boxes=boxes, scores=scores, thresholds=algebra.concat(thresholds, 0), limit=limit
    )
    kept = _size(node, narrow(found, 0, range(1)), "kept", work.rows * most)
    return reshape(part(found, 0, 1, 3 * kept), (kept, 3))


def _scalar(given: Tensor | None, dtype: str) -> Tensor:
    return constant([0], dtype) if given is None or given.empty else cast(reshape(given, (1,)), dtype)
