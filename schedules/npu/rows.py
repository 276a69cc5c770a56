"""Any row statement on the vector units. A core takes a block of rows into L1, and makes every pass over it there."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics import npu
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import numpy_type, working_type
from tilescout.ir.expression import Expression, Load, replace
from tilescout.ir.reducers import REDUCERS
from tilescout.ops import stages as definitions
from tilescout.ops.normalisations import Normalisation
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, RowWorkload, StridedPosition, StridedRead
from tilescout.schedules.npu.family import NpuProgram, beyond_one_block
from tilescout.schedules.npu.stages import Stage, Stages, compute, reduction_axis, spatial_axes
from tilescout.schedules.npu.tiling import map_to_cores

_BLOCKS = (1, 2, 4, 8, 16, 32, 64, 128)
# With this many blocks for each core, most loads and stores overlap the arithmetic.
_WAVES = 4
# A longer sum is taken in parts. One float32 total of 12,000 values near 1,000 has lost their halves.
_LONGEST_SUM = 4096


@register
class NpuRows(Family[RowWorkload, Npu]):
    """A core has `block` rows at a time, in buffers of `depth` slots. With `row_in=dram`, which fits any length, each
    pass streams through the whole grid instead.
    """

    name = "rows"
    op = "rows"
    target = "npu"

    def knobs(self, work: RowWorkload, target: Npu) -> Ranges:
        statement = work.statement
        if not math.prod(statement.shape):
            raise ScheduleError("there is nothing to compute.")
        if not statement.reductions:
            return {"row_in": ["dram"]}
        return {
            "row_in": ["l1", "dram"],
            "block": [each for each in _BLOCKS if each <= statement.rows],
            "depth": [1, 2],
        }

    def default(self, work: RowWorkload, target: Npu) -> Knobs:
        statement = work.statement
        room = target.l1_bytes // 2 // max(1, _row_bytes(statement, 2))
        if not statement.reductions or not room:
            return {"row_in": "dram"}
        most = min(room, ceil_div(statement.rows, _WAVES * target.cores))
        return {"row_in": "l1", "block": max(each for each in _BLOCKS if each <= most), "depth": 2}

    def check(self, work: RowWorkload, target: Npu, knobs: Knobs) -> None:
        if knobs["row_in"] == "l1":
            target.require_room("l1", knobs["block"] * _row_bytes(work.statement, knobs["depth"]))

    def priority(self, work: RowWorkload, target: Npu) -> float:
        return 1

    def sample(self, work: RowWorkload, target: Npu, knobs: Knobs) -> RowWorkload:
        """Only a built-in operator has a field for its rows. Any other statement runs whole."""
        fewer = beyond_one_block(work.statement.rows, knobs.get("block", 1))
        return work.replace(rows=fewer) if isinstance(work, Normalisation) else work

    def schedule(self, work: RowWorkload, target: Npu, knobs: Knobs) -> Program:
        stages = _RowStages(work, in_l1=knobs["row_in"] == "l1")
        schedule = stages.schedule()
        if knobs["row_in"] == "l1":
            blocks, nests = ceil_div(work.statement.rows, knobs["block"]), []
            waves = ceil_div(blocks, target.cores)
            for name, stage in stages.items():
                block = schedule.get_sblock(name)
                nests.append(
                    schedule.split(schedule.get_loops(block)[0], [ceil_div(blocks, waves), waves, knobs["block"]])[1]
                )
                if not any(map(stage.buffer.same_as, stages.parameters.values())):
                    schedule.set_scope(block, 0, npu.L1)
                if name in stages.loads:
                    schedule.annotate(block, npu.DEPTH, knobs["depth"])
            schedule.merge(*nests)
            map_to_cores(schedule, schedule.get_loops(schedule.get_sblock(next(iter(stages))))[:1])
        return NpuProgram(schedule.mod, schedule=schedule, family=self, knobs=knobs)


def _row_bytes(statement: RowStatement, depth: int) -> int:
    loads = sum(numpy_type(each.operand.dtype).itemsize for each in statement.reads if _is_kept(each)) * depth
    terms = numpy_type(statement.reused_term.dtype).itemsize if statement.reused_term else 0
    parts = sum(count for each in statement.reductions if (count := _parts(statement, each)) > 1)
    return (loads + terms) * statement.columns + 8 * (len(statement.reductions) + parts)


def _parts(statement: RowStatement, reduction: Reduction) -> int:
    return ceil_div(statement.columns, _LONGEST_SUM) if reduction.kind == "sum" else 1


def _is_kept(read: StridedRead) -> bool:
    """Whether it differs in every element. Any other is read once for a block, by the pass that needs it."""
    return bool(read.strides[-1]) and (any(read.strides[:-1]) or len(read.strides) == 1)


class _RowStages(Stages):
    """The statement as stages over a row and a column, so that a block of rows is a range of one loop."""

    def __init__(self, work: RowWorkload, in_l1: bool) -> None:
        super().__init__(work)
        self.clear()
        self.statement = statement = work.statement
        self.parameters = dict(zip((each.name for each in statement.operands), self._definition.params, strict=True))
        self.loads: list[str] = []
        self._kept: dict[Expression, Any] = {}
        shape = (statement.rows, statement.columns)
        for read in filter(_is_kept, statement.reads) if in_l1 else ():
            self.loads.append(name := f"load_{read.operand.name}")
            self[name] = compute(name, shape, lambda row, column, read=read: self._element(read, row, column))
            self._kept[read.element] = self[name].buffer
        for reduction in statement.reductions:
            if in_l1 and reduction.term == statement.reused_term and "terms" not in self:
                self["terms"] = compute("terms", shape, lambda *at, term=reduction.term: self._value(term, *at))
                self._kept[reduction.term] = self["terms"].buffer
            self.update(self._reduction(reduction))
            self._kept[reduction.result] = self[reduction.name].buffer
        for output in statement.outputs:
            self[f"store_{output.operand.name}"] = self._output(output)

    def _reduction(self, reduction: Reduction) -> dict[str, Stage]:
        reducer, dtype, name = REDUCERS[reduction.kind], reduction.result.dtype, reduction.name
        rows, columns, count = self.statement.rows, self.statement.columns, _parts(self.statement, reduction)
        identity, length = tirx.const(reducer.identity(dtype), dtype), ceil_div(columns, count)

        def stage(name: str, shape: tuple[int, ...], terms: int, term: Callable[..., Any]) -> Stage:
            axes, totals = [*spatial_axes(shape), reduction_axis(terms)], tirx.decl_buffer(shape, dtype, name)
            *at, index = (each.var for each in axes)
            value = reducer.combine(definitions.EMITTER, totals[tuple(at)], term(*at, index))
            return Stage(axes, totals, at, value, identity)

        def in_part(row: Any, part: Any, index: Any) -> Any:
            value = self._value(reduction.term, row, column := part * length + index)
            return tirx.if_then_else(column < columns, value, identity) if columns % count else value

        if count == 1:
            return {name: stage(name, (rows,), columns, lambda *at: self._value(reduction.term, *at))}
        parts = stage(f"{name}_parts", (rows, count), length, in_part)
        return {f"{name}_parts": parts, name: stage(name, (rows,), count, lambda *at: parts.buffer[at])}

    def _output(self, output: RowOutput) -> Stage:
        statement = self.statement
        axes = spatial_axes([statement.rows, statement.columns][: 1 if output.per_row else 2])
        row, column = [*(each.var for each in axes), 0][:2]
        offset = row if output.per_row else row * statement.columns + column
        if output.strides:
            offset = StridedRead(output.operand, output.strides).offset_of(self._position(row, column))
        indices = definitions.unflatten(offset, output.operand.shape)
        value = self._value(output.value, row, column).astype(output.operand.dtype)
        return Stage(axes, self.parameters[output.operand.name], indices, value)

    def _value(self, expression: Expression, row: Any, column: Any) -> Any:
        kept = {Load(f"kept {number}", each.dtype): each for number, each in enumerate(self._kept)}

        def load(name: str) -> Any:
            if name in self.statement.walks:
                value = self._element(self.statement.walks[name], row, column)
            else:
                (buffer,) = (self._kept[each] for key, each in kept.items() if key.name == name)
                value = buffer[(row, column)[: len(buffer.ty.shape)]]
            return value.astype(working_type(definitions.EMITTER.type_of(value)))

        return definitions.EMITTER.lower(replace(expression, {each: key for key, each in kept.items()}), load)

    def _element(self, walk: StridedRead | StridedPosition, row: Any, column: Any) -> Any:
        offset = walk.offset_of(self._position(row, column))
        if isinstance(walk, StridedPosition):
            return tirx.Cast("int32", offset)
        inside = tirx.max(tirx.min(offset, walk.operand.size - 1), 0) if walk.clamped else offset
        return self.parameters[walk.operand.name][tuple(definitions.unflatten(inside, walk.operand.shape))]

    def _position(self, row: Any, column: Any) -> list[Any]:
        return [*definitions.unflatten(row, self.statement.shape[:-1]), column]
