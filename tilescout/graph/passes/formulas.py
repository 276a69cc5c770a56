"""Turn the remaining operations into workloads, with each run of elementwise operations and views as one pass."""

import dataclasses
import math

from tilescout.graph import algebra
from tilescout.graph.algebra import Picks
from tilescout.graph.kernels import computed_by
from tilescout.graph.tensor import Graph, Shape, Tensor
from tilescout.ir.elementwise import OPERATIONS
from tilescout.ir.expression import Apply, Constant, Expression, Load
from tilescout.ir.operand import Operand
from tilescout.ops import Workload, layers
from tilescout.ops.rows import StridedRead

# A longer formula gains nothing, and takes long to compile.
_MOST_OPERATIONS = 32


def make_layers(graph: Graph) -> None:
    inline = _inlined(graph)
    made = [(tensor, _layer(tensor, inline)) for tensor in graph.order()]
    for tensor, layer in made:
        if layer is not None:
            tensor.become(layer)


def _layer(tensor: Tensor, inline: set[Tensor]) -> Tensor | None:
    work: Workload
    if tensor.op == "concat":
        rows = math.prod(tensor.shape[: tensor["axis"]])
        work = layers.Concat(rows=rows, widths=tuple(each.size // rows for each in tensor.inputs), dtype=tensor.dtype)
    elif tensor.op == "reduce":
        shape, first, end = tensor.inputs[0].shape, tensor["first"], tensor["last"] + 1
        outer, extent, inner = map(math.prod, (shape[:first], shape[first:end], shape[end:]))
        work = layers.Reduce(kind=tensor["kind"], outer=outer, extent=extent, inner=inner, dtype=tensor.dtype)
    elif tensor.op == "view" or (tensor.op in OPERATIONS and tensor not in inline):
        return _fused(tensor, inline)
    else:
        return None
    return computed_by(work, tensor.shape, *tensor.inputs)


def _inlined(graph: Graph) -> set[Tensor]:
    """The tensors that a formula computes on the spot instead of loading: every view, and what only it needs."""
    uses = graph.uses()
    inline: set[Tensor] = set()
    operations: dict[Tensor, int] = {}
    for tensor in graph.order():
        if tensor.op == "view":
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


def _fused(root: Tensor, inline: set[Tensor]) -> Tensor:
    loads: dict[tuple[Tensor, int, Shape], StridedRead] = {}

    def formula(tensor: Tensor, picks: Picks) -> Expression:
        if (value := tensor.scalar) is not None:
            return Constant(value, tensor.dtype)
        if tensor is not root and tensor not in inline:
            offset, strides = algebra.strides(tensor.shape, picks, root.rank)
            read = StridedRead(Operand(f"x{len(loads)}", (tensor.size,), tensor.dtype), strides, offset)
            return loads.setdefault((tensor, offset, strides), read).element
        if tensor.op == "view":
            return formula(tensor.inputs[0], algebra.compose(tensor["picks"], picks))
        spread = (algebra.compose(algebra.broadcast_picks(each.shape, tensor.shape), picks) for each in tensor.inputs)
        return Apply(tensor.op, tuple(map(formula, tensor.inputs, spread)), tensor.dtype)

    whole = formula(root, algebra.identity(root.shape))
    inputs = tuple(tensor for tensor, *_ in loads)
    shape, reads = _collapsed(root.shape, list(loads.values()))
    if isinstance(whole, Load) and inputs[0].size == root.size and reads[0].strides == (1,):
        return Tensor("reshape", inputs, root.shape, root.dtype)
    return computed_by(layers.Elementwise(shape=shape, reads=reads, value=whole, dtype=root.dtype), root.shape, *inputs)


def _collapsed(shape: Shape, reads: list[StridedRead]) -> tuple[Shape, tuple[StridedRead, ...]]:
    """The same walk over the fewest axes, which makes the innermost loop the longest."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        steps = [each.strides[axis] for each in reads]
        if size > 1:
            joins = axes and axes[-1][1] == [step * size for step in steps]
            axes.append((size * axes.pop()[0] if joins else size, steps))
    axes = axes or [(1, [1] * len(reads))]
    walks = (
        dataclasses.replace(each, strides=tuple(steps[number] for _, steps in axes))
        for number, each in enumerate(reads)
    )
    return tuple(size for size, _ in axes), tuple(walks)
