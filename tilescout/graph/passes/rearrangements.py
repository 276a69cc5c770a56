"""Remove copies: exporters spell one movement of data as several transposes, reshapes, slices and concatenations."""

import numpy as np

from tilescout.graph import algebra
from tilescout.graph.algebra import apply, in_layout, reshape
from tilescout.graph.kernels import computed_by
from tilescout.graph.tensor import Graph, Tensor, constant, is_ranged
from tilescout.graph.transposes import transposed_by
from tilescout.ir.elementwise import OPERATIONS
from tilescout.ops.movement import Gather

_MOVES = ("view", "reshape", "concat")
# A gather of shorter rows is slower than the copies that it replaces.
_SHORTEST_ROW = 16
# Following each element of a larger tensor would take long.
_MOST_FOLLOWED = 1 << 24


def sunk(tensor: Tensor) -> Tensor | None:
    """An operation on tensors that are transposed alike, as the transpose of that operation."""
    if tensor.op not in (*OPERATIONS, "reduce"):
        return None
    whole = [each for each in tensor.inputs if not each.known and (tensor.op == "reduce" or each.size == tensor.size)]
    orders = {transposed_by(each) for each in whole}
    if len(orders) != 1 or not (order := orders.pop()) or len(order) != tensor.rank:
        return None
    inputs = [in_layout(each.inputs[0], order) if each in whole else each for each in tensor.inputs]
    if tensor.op == "reduce":
        return algebra.reduce(tensor["kind"], inputs[0], range(tensor["first"], tensor["last"] + 1))
    return apply(tensor.op, *inputs, dtype=tensor.dtype)


def gather_rows(graph: Graph) -> None:
    """What takes several copies and only reorders one tensor's rows, as a shifted window does, takes one gather."""
    origins: dict[Tensor, Tensor] = {}
    copies: dict[Tensor, int] = {}
    order = graph.order()
    for tensor in order:
        sources = {origins.get(each, each) for each in tensor.inputs}
        if tensor.op in _MOVES and len(sources) == 1 and not is_ranged((tensor.size, tensor.inputs[0].size)):
            origins[tensor] = sources.pop()
            copies[tensor] = (tensor.op != "reshape") + max(copies.get(each, 0) for each in tensor.inputs)
    needed = {*graph.roots, *(each for tensor in order if tensor not in origins for each in tensor.inputs)}
    gathers = [(each, _gathered(each, origins[each])) for each in order if each in needed and copies.get(each, 0) > 1]
    for tensor, gather in gathers:
        if gather is not None:
            tensor.become(gather)


def _gathered(tensor: Tensor, source: Tensor) -> Tensor | None:
    if not 0 < max(tensor.size, source.size) <= _MOST_FOLLOWED or tensor.empty:
        return None
    places = _places(tensor, {source: constant(np.arange(source.size, dtype=np.int32).reshape(source.shape))})
    if places is None:
        return None
    starts = np.flatnonzero(np.diff(flat := places.data.reshape(-1), prepend=-2) != 1)
    row = int(np.gcd.reduce(np.r_[tensor.size, source.size, starts, flat[starts]]))
    if row == tensor.size == source.size:
        return Tensor("reshape", (source,), tensor.shape, tensor.dtype)
    if row < _SHORTEST_ROW:
        return None
    work = Gather(outer=1, extent=source.size // row, inner=row, count=tensor.size // row, dtype=tensor.dtype)
    return computed_by(work, tensor.shape, source, constant(flat[::row] // row, "int64"))


def _places(tensor: Tensor, found: dict[Tensor, Tensor]) -> Tensor | None:
    """Where each element comes from: the same moves, made on a constant that counts the source's elements."""
    if tensor not in found:
        inputs = list(filter(None, (_places(each, found) for each in tensor.inputs)))
        if len(inputs) < len(tensor.inputs) or is_ranged(tensor.shape):
            return None
        if tensor.op == "concat":
            found[tensor] = algebra.concat(inputs, tensor["axis"])
        elif tensor.op == "view":
            found[tensor] = algebra.view(inputs[0], tensor.shape, tensor["picks"])
        else:
            found[tensor] = reshape(inputs[0], tensor.shape)
    return found[tensor] if found[tensor].known else None
