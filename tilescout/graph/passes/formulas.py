"""Turn the remaining operations into workloads, with each run of elementwise operations and views as one pass."""

import dataclasses
import math
from typing import Any

from tilescout.graph import algebra
from tilescout.graph.algebra import Picks
from tilescout.graph.kernels import computed_by
from tilescout.graph.tensor import Graph, Shape, Tensor, constant
from tilescout.graph.walks import walks
from tilescout.ir.elementwise import OPERATIONS
from tilescout.ir.expression import Apply, Constant, Expression, Load, Position
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent, highest
from tilescout.ops import Workload, layers, movement
from tilescout.ops.rows import StridedPosition, StridedRead

# A longer formula gains nothing, and takes long to compile.
_MOST_OPERATIONS = 32
# They cost a formula nothing, so each one that needs them has its own.
_FREE = ("view", "positions", "sizes")


def make_layers(graph: Graph, through_reshapes: bool = False) -> None:
    for tensor in graph.order():
        if tensor.op == "sizes" and tensor.size > 1:
            parts = [constant([each], tensor.dtype) for each in tensor.data.flat]
            joined = Tensor("concat", tuple(parts), (tensor.size,), tensor.dtype, {"axis": 0})
            tensor.become(Tensor("reshape", (joined,), tensor.shape, tensor.dtype))
    inline = _inlined(graph)
    made = [(tensor, _layer(tensor, inline, through_reshapes)) for tensor in graph.order()]
    for tensor, layer in made:
        if layer is not None:
            tensor.become(layer)


def _layer(tensor: Tensor, inline: set[Tensor], through_reshapes: bool) -> Tensor | None:
    work: Workload
    if tensor.op == "concat":
        widths = tuple(math.prod(each.shape[tensor["axis"] :]) for each in tensor.inputs)
        work = movement.Concat(rows=math.prod(tensor.shape[: tensor["axis"]]), widths=widths, dtype=tensor.dtype)
    elif tensor.op == "append":
        new, axis = tensor.inputs[0].shape, tensor["axis"]
        rows, entry = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        width, start, pitch = (size * entry for size in (new[axis], tensor["start"], tensor.shape[axis]))
        work = movement.Append(rows=rows, width=width, start=start, pitch=pitch, dtype=tensor.dtype)
    elif tensor.op == "splice":
        *past, (sequences, heads, count, entry), _ = (each.shape for each in tensor.inputs)
        sizes = {"sequences": sequences, "heads": heads, "entry": entry, "count": count, "capacity": tensor.shape[2]}
        length = tensor.attributes.get("length", tensor.shape[2])
        work = movement.Splice(**sizes, past=past[0][2] if past else None, length=length, dtype=tensor.dtype)
    elif tensor.op == "reduce":
        shape, first, end = tensor.inputs[0].shape, tensor["first"], tensor["last"] + 1
        outer, extent, inner = map(math.prod, (shape[:first], shape[first:end], shape[end:]))
        work = layers.Reduce(kind=tensor["kind"], outer=outer, extent=extent, inner=inner, dtype=tensor.dtype)
    elif tensor.op in _FREE or (tensor.op in OPERATIONS and tensor not in inline):
        return _fused(tensor, inline, through_reshapes)
    else:
        return None
    return computed_by(work, tensor.shape, *tensor.inputs)


def _inlined(graph: Graph) -> set[Tensor]:
    """The tensors that a formula computes on the spot instead of loading: every view, and what only it needs."""
    uses = graph.uses()
    inline: set[Tensor] = set()
    operations: dict[Tensor, int] = {}
    for tensor in graph.order():
        if tensor.op in _FREE:
            inline.add(tensor)
        elif tensor.op not in OPERATIONS:
            continue
        operations[tensor] = 1
        for each in tensor.inputs:
            private = uses[each] == 1 and (tensor.op != "view" or uses[tensor] == 1)
            if each.op in OPERATIONS and private and each.size == tensor.size and operations[each] < _MOST_OPERATIONS:
                inline.add(each)
            operations[tensor] += operations[each] if each in inline else 0
    return inline


def _fused(root: Tensor, inline: set[Tensor], through_reshapes: bool) -> Tensor:
    loads: dict[tuple[Tensor, Extent, Shape], StridedRead] = {}
    positions: dict[tuple[Extent, Shape], StridedPosition] = {}

    def load(tensor: Tensor, offset: Extent, strides: Shape) -> Expression:
        read = StridedRead(Operand(f"x{len(loads)}", (tensor.size,), tensor.dtype), strides, offset)
        return loads.setdefault((tensor, offset, strides), read).element

    def position(limit: Extent, offset: Extent, strides: Shape) -> Expression:
        walk = StridedPosition(Position(f"position{len(positions)}", extent=highest(limit)), strides, offset)
        return positions.setdefault((offset, strides), walk).element

    def formula(tensor: Tensor, picks: Picks) -> Expression:
        if (value := tensor.scalar) is not None:
            return Constant(value, tensor.dtype)
        if tensor.op == "sizes":
            return Constant(tensor.data.item(), tensor.dtype)
        if tensor.storage.op == "positions":
            return position(tensor.size, *algebra.strides(tensor.shape, picks, root.rank)).astype(tensor.dtype)
        if tensor is not root and tensor not in inline:
            source, start, steps = _stored(tensor, inline) if through_reshapes else (tensor, 0, None)
            offset, strides = algebra.strides(tensor.shape, picks, root.rank, steps)
            return load(source, start + offset, strides)
        if tensor.op == "view":
            return formula(tensor.inputs[0], algebra.compose(tensor["picks"], picks))
        spread = (algebra.compose(algebra.broadcast_picks(each.shape, tensor.shape), picks) for each in tensor.inputs)
        return Apply(tensor.op, tuple(map(formula, tensor.inputs, spread)), tensor.dtype)

    whole = formula(root, algebra.identity(root.shape))
    inputs = tuple(tensor for tensor, *_ in loads)
    shape, every = _collapsed(root.shape, [*loads.values(), *positions.values()])
    reads, places = every[: len(loads)], every[len(loads) :]
    if type(whole) is Load and inputs[0].size == root.size and reads[0].strides == (1,):
        return Tensor("reshape", inputs, root.shape, root.dtype)
    work = layers.Elementwise(shape=shape, reads=reads, positions=places, value=whole, dtype=root.dtype)
    return computed_by(work, root.shape, *inputs)


def _stored(tensor: Tensor, inline: set[Tensor]) -> tuple[Tensor, Extent, Shape | None]:
    """What to load a tensor from, with its offset and its strides there. That spares a copy of a reshaped view."""
    found: tuple[Tensor, Extent, Shape | None] = tensor, 0, None
    for source, walk in walks(tensor):
        if source not in inline and source.op != "reshape" and walk.strides is not None:
            found = source, walk.offset, walk.strides
    return found


def _collapsed(shape: Shape, reads: list[Any]) -> tuple[Shape, tuple[Any, ...]]:
    """The same walk over the fewest axes, which makes the innermost loop the longest."""
    axes: list[tuple[Extent, list[Extent]]] = []
    for axis, size in enumerate(shape):
        steps = [each.strides[axis] for each in reads]
        if size != 1:
            joins = axes and axes[-1][1] == [step * size for step in steps]
            axes.append((size * axes.pop()[0] if joins else size, steps))
    axes = axes or [(1, [1] * len(reads))]
    moved = (
        dataclasses.replace(each, strides=tuple(steps[number] for _, steps in axes))
        for number, each in enumerate(reads)
    )
    return tuple(size for size, _ in axes), tuple(moved)
