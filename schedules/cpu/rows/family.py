"""The family that schedules any row statement on a CPU. A row comes from memory once, and stays in the cache."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial, reduce

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.elementary import CpuEmitter, to_working_type
from tilescout.intrinsics.cpu.vector import narrow, prefetch, reduce_lanes
from tilescout.ir.builder import Index, ceil_div, known, larger, smaller
from tilescout.ir.dtypes import FLOAT8S, NARROW_FLOATS, working_type
from tilescout.ir.emitter import Value
from tilescout.ir.expression import Expression
from tilescout.ir.sizes import Extent, highest, is_extent
from tilescout.ir.vectors import constant, convert, lanes_of, shuffle, splat
from tilescout.ops.rows import Reduction, RowStatement, RowWorkload, StridedPosition
from tilescout.schedules.cpu.matrix import along_row
from tilescout.schedules.cpu.tasks import each_item_with, each_thread_count, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer, index, module
from tilescout.schedules.reduction import COMBINE, RUN, RowValues, identity, in_runs

# An element that passes through the caches costs as much as this many multiply-adds.
ELEMENT_COST = 16
# An addition takes four cycles, so this many separate accumulators keep a core busy.
ACCUMULATORS = 4
# A long row with no reduction is cut into runs of this many elements, so that threads can share it.
_RUN = 4096
# The float32s in a cache line.
_TILE = 16


@register
class CpuRows(Family[RowWorkload, Cpu]):
    """`threads` share the rows. A reduction has `accumulators` vectors. With `prefetch`, the next row is fetched
    during the second pass over this one, when memory would be idle.
    """

    name = "rows"
    op = "rows"
    target = "cpu"
    takes_ranges = True

    def knobs(self, work: RowWorkload, target: Cpu) -> Ranges:
        statement = work.statement
        along = bool(statement.reductions) and not _runs_across(statement)
        return {
            "threads": range(1, target.threads + 1),
            "accumulators": [1, 2, 4, 8] if along else [1],
            "prefetch": [0, 1] if along and len(statement.passes) > 1 and statement.rows > 1 else [0],
        }

    def default(self, work: RowWorkload, target: Cpu) -> Knobs:
        return {"threads": useful_threads(target.threads, _operations(work.statement)), "accumulators": ACCUMULATORS}

    def features(self, work: RowWorkload, target: Cpu, knobs: Knobs) -> dict[str, float]:
        return {
            "l2_share": work.bytes / knobs["threads"] / target.l2_bytes,
            "steps_in_a_row": work.statement.columns / (knobs["accumulators"] * target.lanes),
        }

    def priority(self, work: RowWorkload, target: Cpu) -> float:
        return 1

    def schedule(self, work: RowWorkload, target: Cpu, knobs: Knobs) -> Program:
        statement = work.statement
        kernel = _RowLoops(statement, target, knobs)
        if not statement.reductions:
            kernel.write_elementwise()
        elif _runs_across(statement):
            kernel.write_across_rows()
        elif highest(statement.rows):
            kernel.write_along_rows()
        return Program(module(main=kernel.writer), {"scratch_bytes": kernel.writer.scratch_bytes})


def _operations(statement: RowStatement) -> Extent:
    counted = statement.operands if statement.reductions else [statement.outputs[0].operand]
    return ELEMENT_COST * sum(each.size for each in counted)


def _runs_across(statement: RowStatement) -> bool:
    """Whether a vector's lanes should be neighbouring rows, since a row's own elements are far apart."""
    strided = any(each.strides[-1] not in (0, 1) for each in statement.reads)
    per_row = len(statement.shape) > 1 and all(each.per_row for each in statement.outputs)
    return (strided and per_row) or any(each.strides for each in statement.outputs)


def _transposed_axis(statement: RowStatement) -> int | None:
    """The axis along which an operand is dense, if a row takes each of its elements from another cache line."""
    far = (each.strides for each in statement.reads if highest(abs(each.strides[-1])) >= _TILE and 1 in each.strides)
    return next((strides.index(1) for strides in far), None)


class _RowLoops:
    def __init__(self, statement: RowStatement, target: Cpu, knobs: Knobs) -> None:
        self.statement, self.knobs, self.lanes, self.writer = statement, knobs, target.lanes, Writer()
        self.emitter = CpuEmitter(lambda name, value: self.writer.variable(name, value).value)
        self.arrays = {each.name: self.writer.parameter(each) for each in statement.operands}
        self.walks = statement.walks
        # Of the row that is being written: its number, where each operand's part starts, and its own values.
        self.row: Index = 0
        self.starts: dict[str, Index] = {}
        self.values = RowValues(self.emitter)
        # The lanes that each row has, if a vector holds several rows.
        self.row_lanes = 0

    def write_elementwise(self) -> None:
        statement, (*outer, columns) = self.statement, self.statement.shape
        doubles = any(node.dtype == "float64" for each in statement.outputs for node in each.value.nodes)
        lanes = 1 if doubles else self.lanes

        def store(first: Index, column: Index, count: int) -> None:
            for output in statement.outputs:
                value = self.values.lower(output.value, partial(self._load, first + column, count), count)
                self._store(output.operand.name, self.row * columns + first + column, value)

        if outer and known(columns) and 1 < columns < lanes <= highest(outer[-1]) * columns and lanes % columns == 0:
            return self._write_short_rows(partial(store, 0, 0))
        if (axis := _transposed_axis(statement)) is not None and highest(columns) >= lanes:
            return self._write_tiles(axis, lanes, store)
        for (*position, run), _ in self._each([*outer, ceil_div(columns, _RUN)]):
            self._enter(position)
            for length in self.writer.any_lengths(run, columns, _RUN):
                along_row(self.writer, length, lanes, partial(store, run * _RUN))

    def _write_short_rows(self, store: Callable[[int], None]) -> None:
        """A vector holds several whole rows, such as RoPE's pairs."""
        *outer, rows, columns = self.statement.shape
        self.row_lanes = columns

        def several(position: list[Index], first: Index, row: Index, count: int) -> None:
            self._enter([*position, first + row])
            store(count * columns)

        for (*position, run), _ in self._each([*outer, ceil_div(rows, _RUN)]):
            for length in self.writer.any_lengths(run, rows, _RUN):
                along_row(self.writer, length, self.lanes // columns, partial(several, position, run * _RUN))

    def _write_tiles(self, axis: int, lanes: int, store: Callable[[Index, Index, int], None]) -> None:
        """A vector of each of several rows in turn, so that a gathered cache line is used up before it is evicted."""
        *outer, columns = self.statement.shape

        def down(position: list[Index], height: Index, first: Index, column: Index, count: int) -> None:
            for row in self.writer.loop("tile_row", height):
                self._enter([*position[:axis], position[axis] * _TILE + row, *position[axis + 1 :]])
                store(first, column, count)

        outer_tiles, run_length = [*outer[:axis], ceil_div(outer[axis], _TILE), *outer[axis + 1 :]], _RUN // _TILE
        for (*position, run), _ in self._each([*outer_tiles, ceil_div(columns, run_length)]):
            for height in self.writer.any_lengths(position[axis], outer[axis], _TILE):
                for length in self.writer.any_lengths(run, columns, run_length):
                    along_row(self.writer, length, lanes, partial(down, position, height, run * run_length))

    def write_along_rows(self) -> None:
        for position, terms in self._each(self.statement.shape[:-1], self._scratch_for_terms):
            self._enter(position)
            kept = self._place_for_terms(terms)
            for number, reduction in enumerate(self.statement.reductions):
                last = reduction is self.statement.reductions[-1]
                self.values.known[reduction.name] = self._reduce(reduction, number, kept if last else None)
            self._write_elements(kept)
            self._write_row_outputs(1)

    def write_across_rows(self) -> None:
        *outer, rows, _ = self.statement.shape
        for (*position, vector), _ in self._each([*outer, ceil_div(rows, self.lanes)]):
            for valid in self.writer.lengths(vector, rows, self.lanes):
                self._enter([*position, vector * self.lanes], self.lanes)
                for reduction in self.statement.reductions:
                    self.values.known[reduction.name] = self._reduce_across(reduction, valid)
                self._write_elements_across([*position, vector * self.lanes], valid)
                self._write_row_outputs(self.lanes, valid)

    def _each(
        self, extents: tuple[int, ...] | list[int], setup: Callable[[], Array | None] = lambda: None
    ) -> Iterator[tuple[list[Index], Array | None]]:
        axes = {f"axis{axis}": size for axis, size in enumerate(extents)} or {"only": 1}
        for threads in each_thread_count(self.writer, self.knobs["threads"], _operations(self.statement)):
            for position, state in each_item_with(self.writer, threads, setup, **axes):
                yield position[: len(extents)], state

    def _enter(self, position: list[Index], lanes: int = 1) -> None:
        outer = self.statement.shape[:-1]
        self.row = self.writer.let("row", sum(each * math.prod(outer[at + 1 :]) for at, each in enumerate(position)))
        self.starts = {name: self.writer.let("start", each.offset_of(position)) for name, each in self.walks.items()}
        self.values = RowValues(self.emitter, lanes)

    def _scratch_for_terms(self) -> Array | None:
        """Reused terms wait in the output, unless its type is another or there are several."""
        term, outputs = self.statement.reused_term, self.statement.outputs
        if term is None or [each.operand.dtype for each in outputs] == [working_type(term.dtype)]:
            return None
        return self.writer.scratch("terms", self.statement.columns, working_type(term.dtype))

    def _place_for_terms(self, scratch: Array | None) -> tuple[Array, Index] | None:
        if self.statement.reused_term is None:
            return None
        out = self.arrays[self.statement.outputs[0].operand.name]
        return (scratch, 0) if scratch else (out, self.row * self.statement.columns)

    def _reduce(self, reduction: Reduction, number: int, kept: tuple[Array, Index] | None) -> Value:
        expression = self.values.hoist(reduction.term)

        def term(column: Index, count: int) -> Value:
            self._prefetch(number, column, count)
            value = self.emitter.hold("term", self.values.lower(expression, partial(self._load, column, count), count))
            if kept:
                kept[0].store(kept[1] + column, value)
            return value

        columns, accumulators = self.statement.columns, self.knobs["accumulators"]
        return fold(self.writer, reduction.kind, columns, self.lanes, term, reduction.result.dtype, accumulators)

    def _reduce_across(self, reduction: Reduction, valid: int) -> Value:
        expression, start = (
            self.values.hoist(reduction.term),
            identity(reduction.kind, reduction.result.dtype, self.lanes),
        )

        def down(first: Index, count: int) -> list[Value]:
            accumulator = self.writer.variable("accumulator", start)
            for step in self.writer.loop("step", count):
                load = partial(self._load, first + step, self.lanes, valid=valid, axis=-2)
                term = self.emitter.hold("term", self.values.lower(expression, load, self.lanes))
                accumulator.set(COMBINE[reduction.kind](accumulator.value, term))
            return [accumulator.value]

        (total,) = in_runs(self.writer, reduction.kind, self.statement.columns, down, [start])
        return total

    def _write_elements(self, kept: tuple[Array, Index] | None) -> None:
        statement, columns = self.statement, self.statement.columns
        outputs: dict[str, Expression] = {
            each.operand.name: self.values.hoist(each.value, statement.reused_term)
            for each in statement.outputs
            if not each.per_row
        }

        def store(column: Index, lanes: int, valid: int | None = None) -> None:
            def load(name: str) -> Value:
                if kept and name == "term":
                    return kept[0].load(kept[1] + column, lanes, valid)
                return self._load(column, lanes, name, valid)

            self._prefetch(len(statement.reductions), column, lanes)
            for name, expression in outputs.items():
                self._store(name, self.row * columns + column, self.values.lower(expression, load, lanes), valid)

        if kept:
            # Vectors must not overlap, since a result may replace its term.
            for column, count in self.writer.pieces("column", columns, self.lanes):
                store(column, self.lanes, count)
        elif outputs:
            along_row(self.writer, columns, self.lanes, store)

    def _write_elements_across(self, position: list[Index], valid: int) -> None:
        outputs = [(each, self.values.hoist(each.value)) for each in self.statement.outputs if each.strides]
        for column in self.writer.loop("column", self.statement.columns) if outputs else ():
            load = partial(self._load, column, self.lanes, valid=valid, axis=-2)
            for output, expression in outputs:
                offset = sum(map(operator.mul, [*position, column], output.strides or ()))
                self._store(output.operand.name, offset, self.values.lower(expression, load, self.lanes), valid)

    def _write_row_outputs(self, lanes: int, valid: int | None = None) -> None:
        load = partial(self._load, 0, lanes, valid=valid, axis=-2 if lanes > 1 else -1)
        for output in self.statement.outputs:
            if output.per_row:
                self._store(output.operand.name, self.row, self.values.lower(output.value, load, lanes), valid)

    def _prefetch(self, number: int, column: Index, lanes: int) -> None:
        for read in self.statement.reads if self.knobs["prefetch"] and number == 1 and lanes > 1 else ():
            if read.strides[-1] == 1 and read.strides[-2] != 0 and not read.clamped:
                name = read.operand.name
                self.writer.evaluate(prefetch(self.arrays[name].address(self.starts[name] + read.strides[-2] + column)))

    def _load(self, column: Index, lanes: int, name: str, valid: int | None = None, axis: int = -1) -> Value:
        """Elements of an operand that are neighbours along `axis`, in their working type."""
        walk, run = self.walks[name], self.row_lanes or lanes
        offset, row_stride = self.starts[name] + column * walk.strides[-1], sum(walk.strides[-2:-1])
        steps = [lane // run * row_stride + lane % run * walk.strides[axis] for lane in range(lanes)]
        if isinstance(walk, StridedPosition):
            first = self.emitter.hold("position", convert(index(offset), "int32"))
            return splat(first, lanes) + _joined([constant(each) for each in steps])
        array = self.arrays[name]
        if not walk.clamped:
            return to_working_type(_gathered(array, offset, steps, valid), array.dtype)
        value, last = self.writer.variable("loaded", array.zeros(lanes)), walk.operand.size - 1
        with self.writer.when(
            tirx.all(index(offset) + reduce(smaller, steps) >= 0, index(offset) + reduce(larger, steps) <= last)
        ):
            value.set(_gathered(array, offset, steps, valid))
        with self.writer.otherwise():
            value.set(_joined([array.load(tirx.max(tirx.min(index(offset) + each, last), 0)) for each in steps]))
        return to_working_type(value.value, array.dtype)

    def _store(self, name: str, offset: Index, value: Value, valid: int | None = None) -> None:
        out, lanes = self.arrays[name], lanes_of(value)
        if out.dtype == "bool":
            value = tirx.Select(value, splat(1, lanes, "uint8"), splat(0, lanes, "uint8"))
        out.store(
            offset,
            narrow(self.emitter.hold, value, out.dtype) if out.dtype in (*NARROW_FLOATS, *FLOAT8S) else value,
            valid,
        )


def _gathered(array: Array, offset: Index, steps: list[int], valid: int | None) -> Value:
    """The elements that lie these many steps from the offset."""
    lanes = len(steps)
    if steps == list(range(lanes)):
        return array.load(offset, lanes, valid)
    if steps == [0] * lanes:
        return splat(array.load(offset), lanes)
    loaded = [array.load(offset + each) for each in steps[:valid]]
    return _joined(loaded + loaded[:1] * (lanes - len(loaded)))


def _joined(scalars: list[Value]) -> Value:
    return shuffle(scalars, range(len(scalars))) if len(scalars) > 1 else scalars[0]


def fold(
    writer: Writer,
    kind: str,
    length: Extent,
    lanes: int,
    term: Callable[[Index, int], Value],
    dtype: str = "float32",
    count: int = ACCUMULATORS,
) -> Value:
    """Combine `term(column, lanes)` over a row in `count` accumulators, calling it exactly once for each column."""
    combine, start = COMBINE[kind], identity(kind, dtype)

    def pieces(whole: Index) -> Iterator[tuple[Index, int]]:
        if known(whole):
            yield from writer.pieces("column", whole, count * lanes)
            return
        groups = writer.let("groups", whole // (count * lanes))
        yield from ((group * (count * lanes), count * lanes) for group in writer.loop("column", groups))
        yield from ((vector * lanes, lanes) for vector in writer.loop("column", whole // lanes, groups * count))

    def run(offset: Index, size: Index) -> list[Value]:
        used = min(count, size // lanes) if known(size) else count
        accumulators = [writer.variable("accumulator", splat(start, lanes)) for _ in range(used)]
        whole = size - size % lanes
        for first, width in pieces(whole):
            for accumulator, column in zip(accumulators, range(0, width, lanes), strict=False):
                accumulator.set(combine(accumulator.value, term(offset + first + column, lanes)))
        total = writer.variable("total", start)
        if accumulators:
            vector = accumulators[0].value
            for accumulator in accumulators[1:]:
                vector = writer.let("combined", combine(vector, accumulator.value))
            total.set(reduce_lanes(writer.let, vector, combine))
        for column in writer.loop("column", size, whole):
            total.set(combine(total.value, term(offset + column, 1)))
        return [total.value]

    (total,) = in_runs(writer, kind, length, run, [start], RUN * count * lanes) if is_extent(length) else run(0, length)
    return writer.let(kind, total)
