"""Compute only the tokens that are read. A classifier reads one, so its last block needs the others just as keys."""

import math
from typing import NamedTuple

from tilescout.graph.algebra import apply, narrow, reshape
from tilescout.graph.kernels import operands_of, revised
from tilescout.graph.tensor import Graph, Tensor
from tilescout.graph.walks import walks
from tilescout.ir.dtypes import FLOAT8S
from tilescout.ir.elementwise import OPERATIONS
from tilescout.ops import Attention, Matmul
from tilescout.ops.matrix_layout import merged
from tilescout.ops.normalisations import Normalisation


class _Rows(NamedTuple):
    """Some rows of each sequence, in a tensor that is seen as [sequences, length, width]."""

    sequences: int
    length: int
    kept: range

    def width(self, tensor: Tensor) -> int:
        return tensor.size // (self.sequences * self.length)

    def sliced(self, tensor: Tensor) -> Tensor:
        return narrow(reshape(tensor, (self.sequences, self.length, self.width(tensor))), 1, self.kept)


def drop_dead_rows(graph: Graph) -> None:
    order = graph.order()
    wanted: dict[Tensor, set[_Rows | None]] = {tensor: set() for tensor in order} | {x: {None} for x in graph.roots}
    cut: dict[Tensor, _Rows] = {}
    slices: dict[Tensor, _Rows] = {}
    for tensor in reversed(order):
        rows, *others = wanted[tensor]
        by_rows = _inputs_by_rows(tensor, rows) if rows and not others else []
        if rows and any(by_rows):
            cut[tensor] = rows
        elif rows := _rows_read(tensor):
            slices[tensor], by_rows = rows, [True]
        for position, each in enumerate(tensor.inputs):
            wanted[each].add(rows if any(by_rows) and by_rows[position] else None)
    shortened: dict[Tensor, Tensor] = {}
    for tensor in order:
        if tensor in cut:
            shortened[tensor] = _recomputed(tensor, cut[tensor], shortened)
            shortened[tensor].credit(tensor.source)
        elif tensor in slices and tensor.inputs[0] in cut:
            tensor.become(Tensor("reshape", (shortened[tensor.inputs[0]],), tensor.shape, tensor.dtype))


def _rows_read(tensor: Tensor) -> _Rows | None:
    """Those that a view takes, if it is a slice along the axis before the last."""
    if tensor.op != "view" or (source := tensor.inputs[0]).rank < 2 or not 0 < tensor.size < source.size:
        return None
    (_, walk), sequences, (length, width) = next(walks(tensor)), math.prod(source.shape[:-2]), source.shape[-2:]
    (start, within), count = divmod(walk.offset, width), tensor.size // (sequences * width)
    runs = merged(run for side in walk.sides for run in side)
    if within or start + count > length or runs != merged([(sequences, length * width), (count * width, 1)]):
        return None
    return _Rows(sequences, length, range(start, start + count))


def _inputs_by_rows(tensor: Tensor, rows: _Rows) -> list[bool]:
    """Which inputs have a row for each of the tensor's. It is empty if a row needs other rows."""
    work, width = tensor.attributes.get("work"), rows.width(tensor)
    if tensor.op == "reshape":
        return [True]
    if tensor.op in OPERATIONS and tensor.shape[-1] == width:
        whole = [each.shape == tensor.shape for each in tensor.inputs]
        along_rows = (each.size in (1, *each.shape[-1:]) or each.shape == tensor.shape for each in tensor.inputs)
        return whole if all(along_rows) else []
    if type(work) is Matmul and (work.batch, work.n) == (None, width) and work.const_b and work.dtype not in FLOAT8S:
        return [each.name in ("a", "residual") for each in work.inputs]
    if isinstance(work, Normalisation) and work.columns == width:
        return [each.name not in work.vectors for each in work.inputs]
    if type(work) is Attention and (work.layout, work.batch, work.q_len) == ("blhd", rows.sequences, rows.length):
        return [] if work.causal or work.window or work.lengths else [each.name == "q" for each in work.inputs]
    return []


def _recomputed(tensor: Tensor, rows: _Rows, shortened: dict[Tensor, Tensor]) -> Tensor:
    pairs = zip(tensor.inputs, _inputs_by_rows(tensor, rows), strict=True)
    inputs = [(shortened.get(x) or rows.sliced(x)) if by_rows else x for x, by_rows in pairs]
    shape = rows.sequences, len(rows.kept), rows.width(tensor)
    if tensor.op == "reshape":
        return inputs[0]
    if tensor.op in OPERATIONS:
        flat = (each if each.shape == shape else reshape(each, each.shape[-1:]) for each in inputs)
        return apply(tensor.op, *flat, dtype=tensor.dtype)
    work = tensor["work"]
    operands = dict(zip(operands_of(tensor), inputs, strict=True))
    fields = {"m" if isinstance(work, Matmul) else "rows": rows.sequences * len(rows.kept)}
    if isinstance(work, Attention):
        fields = {"q_len": len(rows.kept)}
        if work.mask:
            operands["mask"] = narrow(reshape(operands["mask"], work.mask_shape), 2, rows.kept)
    return revised(Tensor("kernel", tensor.inputs, shape, tensor.dtype, tensor.attributes), fields, **operands)
