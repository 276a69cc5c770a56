"""The form "rows": elementwise stages, with the reductions that run along the same rows."""

import dataclasses
import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilescout.ir.dtypes import TYPES, is_float
from tilescout.ir.expression import Expression, Load, Position, apply, replace
from tilescout.ops.recognise.indices import Index, unflatten
from tilescout.ops.recognise.parts import Match
from tilescout.ops.recognise.row_statement import Row, as_statement, with_softmax_shortcuts
from tilescout.ops.recognise.stages import Access, Buffer, Declined, Definition, Stage, accesses, at, axes_of, refined
from tilescout.ops.rows import Reduction, StatedRows

_COMBINE = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
# A window of up to this many terms is written out, and so becomes elementwise.
_LARGEST_WINDOW = 25
# A reduction that uses each element more often than this needs tiles, which rows do not have.
_MOST_REUSE = 64
# A costly value is computed beforehand if it is repeated this many times, among enough elements to repay a launch.
_REPEATS, _ELEMENTS, _COST = 8, 2**14, 5


def match(buffers: Sequence[Buffer], definition: Definition) -> Match:
    """One statement that fills all of the buffers."""
    buffers = sorted(buffers, key=lambda each: -each.size)
    definition = Definition(definition.stages, definition.stored - {*buffers})
    try:
        return _Statement(buffers, definition, fuse=True).match()
    except Declined:
        if any(definition.stages[each].reducer for each in buffers):
            raise
    return _Statement(buffers, definition, fuse=False).match()


class _Statement:
    """Over the axes of the first buffer. Each other one has as many elements, or one for each row."""

    def __init__(self, buffers: Sequence[Buffer], definition: Definition, fuse: bool) -> None:
        self.buffers, self.definition, self.fuse = buffers, definition, fuse
        self.stages: dict[Buffer, Stage] = {}
        # By the reduction's buffer and the offset in it.
        self.reductions: dict[tuple[Buffer, Index], tuple[Reduction, Expression]] = {}
        first = buffers[0]
        axes = definition.stages[first].axes
        finer, (value,) = refined(axes, [self._value(first, list(map(Index.of, axes)))])
        order = [each for axis in axes for each in finer[axis]]
        self.rows, self.column = self._find_rows(value, order)
        rest = [each for each in order if each not in self.rows]
        self.places = (
            dict(zip(rest, unflatten(Index.of(self.column), _extents(rest)), strict=True)) if self.column else {}
        )
        self.offsets = [Index.flat(order, _extents(order)).at(self.places), Index.flat(self.rows, _extents(self.rows))]
        self.first = at(value, self.places)

    def match(self) -> Match:
        sizes = {math.prod(_extents(self.rows)): self.offsets[1], self.buffers[0].size: self.offsets[0]}
        if any(each.size not in sizes for each in self.buffers):
            raise Declined("its outputs differ in size")
        others = [self._value(each, unflatten(sizes[each.size], each.shape)) for each in self.buffers[1:]]
        values = [self._beforehand(self._fused(each)) for each in (self.first, *others)]
        reductions, values = with_softmax_shortcuts([each for each, _ in self.reductions.values()], values)
        if self.column and not reductions:
            raise Declined("its reduction is over several runs")
        outputs = [(each, sizes[each.size], value) for each, value in zip(self.buffers, values, strict=True)]
        statement, reads = as_statement(Row(self.rows, self.column, reductions, outputs))
        if {*reads} & {*self.buffers}:
            raise Declined("it reads its own output elsewhere")
        memory = sum(each.size for each in {*reads, *self.buffers})
        if reads and math.prod(statement.shape) > _MOST_REUSE * memory:
            raise Declined("it uses each element many times, as a contraction does")
        stages = tuple(self.stages.values())
        return Match(StatedRows.of(statement), reads, tuple(self.buffers), stages)

    def _value(self, buffer: Buffer, indices: Sequence[Index]) -> Expression:
        stage = self.definition.inlined(buffer)
        return self._unrolled(Access.of(buffer, indices).value if stage.reducer else stage.element(indices))

    def _unrolled(self, value: Expression) -> Expression:
        """With the small windows that it uses once written out."""
        changes = {}
        for access in accesses(value) if self.fuse else ():
            stage = self.definition.reduction(access)
            if (
                stage
                and stage.length <= _LARGEST_WINDOW
                and _is_window(stage)
                and access.buffer.size >= self.buffers[0].size
            ):
                term, taps = stage.element(access.indices), np.ndindex(*_extents(stage.reduce_axes))
                terms = [at(term, dict(zip(stage.reduce_axes, map(Index.of, tap), strict=True))) for tap in taps]
                changes[access.value] = _started(
                    stage, reduce(lambda a, b: apply(_COMBINE[str(stage.reducer)], a, b), terms)
                )
        return replace(value, changes)

    def _find_rows(self, value: Expression, axes: list[Position]) -> tuple[list[Position], Position | None]:
        """The axes that a reduction varies along, if the others are as long as it is. Otherwise all, and no column."""
        for access in sorted(accesses(value) if self.fuse else (), key=lambda each: -each.buffer.size):
            stage, rows = self.definition.reduction(access), [each for each in axes if each in access.offset.axes]
            if not stage or stage.length == 1 or not _once_each(access, rows):
                continue
            if rows == axes:
                return rows, Position("column", _in_steps(stage)[0].length)
            if math.prod(_extents(rows)) * stage.length == self.buffers[0].size:
                return rows, Position("column", stage.length)
        return axes, None

    def _fused(self, value: Expression) -> Expression:
        """With the result of a reduction along the row in place of each access to one."""
        changes = {}
        for access in accesses(value):
            stage = self.definition.reduction(access)
            if stage and self.column and _once_each(access, self.rows):
                stage, *before = _in_steps(stage)
                if stage.length == self.column.extent:
                    self.stages |= {each.output: each for each in before}
                    changes[access.value] = self._result(stage, access, self.column)
        return replace(value, changes)

    def _result(self, stage: Stage, access: Access, column: Position) -> Expression:
        if (key := (access.buffer, access.offset)) not in self.reductions:
            places = zip(stage.reduce_axes, unflatten(Index.of(column), _extents(stage.reduce_axes)), strict=True)
            term = self._fused(at(stage.element(access.indices), dict(places)))
            if term.dtype == "bool":
                raise Declined("it reduces truth values")
            # TensorIR does not say what a maximum makes of a NaN.
            kind = (
                f"{stage.reducer}_number" if stage.reducer in ("max", "min") and is_float(term.dtype) else stage.reducer
            )
            wide = term.astype("int32") if TYPES[term.dtype].bits < 32 else term
            reduction = Reduction(f"{stage.reducer}{len(self.reductions)}", str(kind), self._beforehand(wide))
            self.reductions[key] = reduction, _started(stage, reduction.result.astype(term.dtype))
        return self.reductions[key][1]

    def _beforehand(self, value: Expression) -> Expression:
        """With a read of a new stage in place of each costly value that is broadcast, such as a table of sines."""
        axes = [*self.rows, *([self.column] if self.column else [])]
        elements, changes = math.prod(_extents(axes)), {}
        for node in value.nodes if elements >= _ELEMENTS else ():
            own = [each for each in axes if each in axes_of(node)]
            storable = node.dtype in ("float32", "float64") and all(type(each) is not Load for each in node.loads)
            if storable and node.cost >= _COST and 1 < math.prod(_extents(own)) <= elements // _REPEATS:
                stage = Stage.storing(node, own, node.dtype)
                changes[node], self.stages[stage.output] = Access.of(stage.output, own), stage
        return replace(value, changes)


def _extents(axes: Sequence[Position]) -> list[int]:
    return [each.extent for each in axes]


def _once_each(access: Access, rows: Sequence[Position]) -> bool:
    """Whether each row has an element of its own, so that none is computed twice."""
    offset = access.offset
    return offset.is_affine and offset.axes == {*rows} and math.prod(_extents(rows)) <= access.buffer.size


def _started(stage: Stage, total: Expression) -> Expression:
    return total if stage.start is None else apply(_COMBINE[str(stage.reducer)], total, stage.start)


def _runs(stage: Stage) -> tuple[tuple[Position, ...], Expression]:
    """The fewest axes that walk a reduction's terms with even strides, and the term over those."""
    column = Position(f"{stage.output.name}.run", stage.length)
    places = zip(stage.reduce_axes, unflatten(Index.of(column), _extents(stage.reduce_axes)), strict=True)
    finer, (term,) = refined([column], [at(stage.value, dict(places))])
    return finer[column], term


def _is_window(stage: Stage) -> bool:
    """Whether its terms are no one run, or overlap its neighbours' as a stencil's do."""
    sliding = any(
        index.axes & {*stage.reduce_axes} and index.axes & {*stage.axes} and stage.length <= 4
        for each in accesses(stage.value)
        for index in each.indices
    )
    return sliding or len(_runs(stage)[0]) != 1


def _in_steps(stage: Stage) -> list[Stage]:
    """A reduction over one run. If there are several, it is of the results of a second stage, over the innermost."""
    runs, term = _runs(stage)
    if len(runs) < 2:
        return [stage]
    *outer, inner = runs
    axes = [*stage.axes, *outer]
    partial = Stage.storing(term, axes, term.dtype)
    buffer = dataclasses.replace(partial.output, name=f"{partial.output.name}_{stage.reducer}")
    if buffer.size > max(each.size for each in (stage.output, *stage.reads)):
        raise Declined("it reduces over a large window")
    along = Position(f"{buffer.name}.k0", inner.extent)
    first = Stage(buffer, at(partial.value, {inner: Index.of(along)}), stage.reducer, (along,))
    return [dataclasses.replace(stage, value=Access.of(buffer, axes), reduce_axes=tuple(outer)), first]
