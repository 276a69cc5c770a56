"""A table that is read at some function of the distance between two axes, as T5's buckets are.

Such an index is no sum of positions. But a small stage can look up every distance once, and what it writes is read at
the distance itself, which every form understands.
"""

import itertools
from collections.abc import Sequence

from tilescout.ir.expression import Apply, Expression, Position, apply, rewrite
from tilescout.ops.recognise.indices import Index
from tilescout.ops.recognise.simplify import as_index, simplified
from tilescout.ops.recognise.softmax_product import canonical
from tilescout.ops.recognise.stages import Access, Buffer, Opaque, Stage, at, axes_of
from tilescout.ops.recognise.writer import as_gather


class DistanceTables:
    def __init__(self) -> None:
        # The elementwise stages so far, since an index may be a stage of its own.
        self.stages: dict[Buffer, Stage] = {}
        self.made: dict[Buffer, Opaque] = {}

    def access(self, table: Buffer, subscripts: Sequence[Expression]) -> Access | None:
        """The same element, from a new table by distance. None if the subscripts depend on no such distance."""
        offset = self._inlined(subscripts[0].astype("int32"))
        for subscript, size in zip(subscripts[1:], table.shape[1:], strict=True):
            offset = offset * size + self._inlined(subscript.astype("int32"))
        # The later axis runs forwards, as attention's keys do.
        axes = sorted(axes_of(offset), key=lambda each: each.name)
        for first, second in itertools.combinations(axes, 2):
            distance = Position("distance", first.extent + second.extent - 1)
            moved = at(offset, {second: Index.of(distance) + first - (first.extent - 1)})
            if first not in axes_of(moved := canonical(rewrite(moved, _as_difference))):
                others = [each for each in axes if each not in (first, second)]
                buffer = self._gathered(table, Stage.storing(moved, [*others, distance], "int32"))
                return Access.of(buffer, [*others, Index.of(second) - first + (first.extent - 1)])
        return None

    def _gathered(self, table: Buffer, offsets: Stage) -> Buffer:
        name, constant = f"{table.name}_{offsets.output.name}", table.constant and offsets.output.constant
        buffer = Buffer(name, offsets.output.shape, table.dtype, constant)
        reads = tuple(dict.fromkeys((*offsets.reads, table)))
        reason = f"it looks {table.name} up for each distance, at an index that is no sum of positions"
        self.made[buffer] = Opaque(f"{table.name} by distance", reason, reads, (buffer,), as_gather(offsets, table))
        return buffer

    def _inlined(self, value: Expression) -> Expression:
        def expanded(node: Expression) -> Expression:
            if isinstance(node, Access) and node.buffer in self.stages:
                return self._inlined(self.stages[node.buffer].element(node.indices))
            return simplified(node)

        return rewrite(value, expanded)


def _as_difference(node: Expression) -> Expression:
    """`i < j` as `i - j < 0`, in which what both sides share cancels."""
    match node:
        case Apply("less" | "less_equal" | "equal" as op, (left, right)) if left.dtype == "int32":
            return apply(op, left - right, 0) if as_index(left) and as_index(right) else node
    return node
