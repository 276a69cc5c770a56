"""The family that schedules any row statement on a GPU. Memory bounds it, so it reads each element once if it can."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tvm import tirx

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.ptx import arithmetic, transfers
from tilescout.ir.builder import Index, Registers, both, ceil_div, equal, larger, smaller
from tilescout.ir.dtypes import FLOAT8S, FLOATS, HALVES, numpy_type
from tilescout.ir.emitter import Value
from tilescout.ir.expression import Expression
from tilescout.ir.sizes import highest
from tilescout.ir.vectors import constant, constant_like, convert
from tilescout.ops.rows import Reduction, RowOutput, RowStatement, RowWorkload, StridedPosition, StridedRead
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, per_chunk, store_run
from tilescout.schedules.cuda.common.writer import Call, Global, divide
from tilescout.schedules.reduction import COMBINE, RUN, RowValues, identity, in_runs

_BLOCKS = (128, 256, 512, 1024)
# Half of a multiprocessor's registers may hold a block's rows, and half of a thread's.
_BLOCK_VALUES, _THREAD_VALUES = 32768, 128
# With this many loads in flight for each thread, memory is kept busy.
_LOADS = 4
# A part of a split row has at least this many columns. By default it has the second figure, to repay the launches.
_LEAST_PART, _GOOD_PART = 1024, 8192


@register
class CudaRows(Family[RowWorkload, Cuda]):
    """A row has `threads` threads, in blocks of `block`, and each access moves `vector` elements.

    Between passes the row stays in the registers, or is read again from L2. `split` cuts it into parts with threads of
    their own, and then each pass is a launch.
    """

    name = "rows"
    op = "rows"
    target = "cuda"
    takes_ranges = True

    def knobs(self, work: RowWorkload, target: Cuda) -> Ranges:
        statement = work.statement
        ranges: Ranges = {"vector": _powers(_widest_vector(statement)), "block": _BLOCKS}
        if not statement.reductions:
            return ranges
        # Warps exchange 32-bit values through shared memory.
        wide = any(numpy_type(each.result.dtype).itemsize > 4 for each in statement.reductions)
        return ranges | {
            "threads": _powers(min(WARP if wide else _BLOCKS[-1], 2 * statement.columns - 1)),
            "row_in": ["registers", "l2"] if _kept(statement) and statement.columns else ["l2"],
            "split": _powers(
                min(statement.columns // _LEAST_PART, 8 * target.multiprocessors // max(1, statement.rows))
            ),
        }

    def default(self, work: RowWorkload, target: Cuda) -> Knobs:
        statement, vector = work.statement, _widest_vector(work.statement)
        rows, columns = max(1, statement.rows), statement.columns
        # How many elements each thread has when the GPU is half full.
        share = rows * columns // (target.multiprocessors * target.threads_per_multiprocessor // 2)
        if not statement.reductions:
            return {"vector": min(vector, _powers(share)[-1]), "block": 256}
        ranges, split = self.knobs(work, target), 1
        if 2 * rows <= target.multiprocessors and columns > _BLOCK_VALUES:
            split = _powers(min(2 * target.multiprocessors // rows, columns // _GOOD_PART))[-1]
        if any(each.strides[-1] not in (0, 1) for each in statement.reads):
            # Neighbouring threads should then have neighbouring rows, if there are enough of those.
            threads = 1 if rows >= target.multiprocessors * target.threads_per_multiprocessor // 4 else WARP
        else:
            each = min(max(share, vector), max(_LOADS * vector, 16))
            threads = _powers(2 * max(ceil_div(columns // split, each), min(8, columns // vector)) - 1)[-1]
        threads = min(threads, ranges["threads"][-1])
        knobs = {"vector": vector, "threads": threads, "block": max(threads, 128), "split": split}
        return knobs | {"row_in": "registers" if split == 1 and _fits(statement, knobs) else "l2"}

    def check(self, work: RowWorkload, target: Cuda, knobs: Knobs) -> None:
        if knobs.get("threads", 1) > knobs["block"]:
            raise ScheduleError(f"a row's {knobs['threads']} threads do not fit a block of {knobs['block']}.")
        if knobs.get("row_in") == "registers" and knobs["split"] > 1:
            raise ScheduleError("registers do not last from one launch of a split row to the next.")
        if knobs.get("row_in") == "registers" and not _fits(work.statement, knobs):
            raise ScheduleError(f"a row does not fit the registers of {knobs['threads']} threads.")

    def features(self, work: RowWorkload, target: Cuda, knobs: Knobs) -> dict[str, float]:
        statement = work.statement
        for_a_row = knobs.get("threads", statement.columns / knobs["vector"]) * knobs.get("split", 1)
        return {
            "waves": statement.rows * for_a_row / (target.multiprocessors * target.threads_per_multiprocessor),
            "loads_of_a_thread": statement.columns / max(1, for_a_row * knobs["vector"]),
        }

    def priority(self, work: RowWorkload, target: Cuda) -> float:
        return 1

    def schedule(self, work: RowWorkload, target: Cuda, knobs: Knobs) -> Program:
        call, statement = Call(work), work.statement
        if not work.output.size:
            return call.program()
        # The knobs are for the largest sizes, and a smaller row may not be a whole number of their vectors.
        knobs = knobs | {"vector": min(knobs["vector"], _widest_vector(statement))}
        if not statement.reductions:
            statement = _cut(statement, knobs["vector"])
            knobs = knobs | {"threads": 1, "row_in": "l2", "split": 1}
        if knobs["split"] == 1:
            launch = _RowLaunch(call, "rows", statement, knobs)
            for reduction in statement.reductions:
                launch.values.known[reduction.name] = launch.reduce(reduction)
        else:
            for number, reduction in enumerate(statement.reductions):
                call.workspace(_partials(reduction), statement.rows * knobs["split"], reduction.result.dtype)
                launch = _RowLaunch(call, f"rows_{reduction.name}", statement, knobs)
                launch.combine_partials(statement.reductions[:number])
                launch.store_partial(reduction)
            launch = _RowLaunch(call, "rows", statement, knobs)
            launch.combine_partials(statement.reductions)
        launch.write_outputs()
        return call.program()


def _powers(most: int) -> list[int]:
    """Of two. There is always 1."""
    return [1 << bit for bit in range(max(1, most).bit_length())]


def _widest_vector(statement: RowStatement) -> int:
    """Floats that are neighbours in memory are moved up to 16 bytes at a time."""
    reads = [each for each in statement.reads if each.strides[-1]]
    types = [each.operand.dtype for each in reads] + [x.operand.dtype for x in statement.outputs if not x.per_row]
    spread = any(each.strides[-1] != 1 for each in reads) or any(each.strides for each in statement.outputs)
    if spread or not types or not {*types} <= {*FLOATS}:
        return 1
    starts = (start for each in reads for start in (each.offset, *each.strides[:-1]))
    # A vector is then wholly inside a clamped operand, or wholly outside.
    ends = (each.operand.size for each in reads if each.clamped)
    return aligned_run(max(map(per_chunk, types)), statement.columns, *starts, *ends)


def _kept(statement: RowStatement) -> list[str]:
    """The operands that several passes read."""
    used = [{load for expression in each for load in expression.loads} for each in statement.passes]
    reads = (each for each in statement.reads if each.strides[-1] and each.operand.dtype in FLOATS)
    return [each.operand.name for each in reads if sum(each.element in loads for loads in used) > 1]


def _fits(statement: RowStatement, knobs: Knobs) -> bool:
    values = ceil_div(statement.columns, knobs["threads"] * knobs["vector"]) * knobs["vector"] * len(_kept(statement))
    return values <= min(_THREAD_VALUES, _BLOCK_VALUES // knobs["block"])


def _cut(statement: RowStatement, columns: int) -> RowStatement:
    """Without a reduction, any run of elements can be a row."""

    def cut(walks: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            dataclasses.replace(each, strides=(*each.strides[:-1], each.strides[-1] * columns, each.strides[-1]))
            for each in walks
        )

    shape = (*statement.shape[:-1], statement.columns // columns, columns)
    return dataclasses.replace(statement, shape=shape, reads=cut(statement.reads), positions=cut(statement.positions))


def _partials(reduction: Reduction) -> str:
    return f"partial_{reduction.name}"


class _RowLaunch:
    """One kernel. A group of threads has a row, or a part of one, and its lanes take the vectors in turn."""

    def __init__(self, call: Call, name: str, statement: RowStatement, knobs: Knobs) -> None:
        self.statement, self.in_registers = statement, knobs["row_in"] == "registers"
        self.threads, self.vector, self.split = knobs["threads"], knobs["vector"], knobs["split"]
        groups, in_a_block = statement.rows * self.split, knobs["block"] // self.threads
        self.writer = writer = call.kernel(name, blocks=ceil_div(groups, in_a_block), threads=knobs["block"])
        self.emitter = arithmetic.CudaEmitter(lambda name, value: writer.variable(name, value).value)
        self.values = RowValues(self.emitter)

        local, lane = divide(writer.thread, self.threads)
        self.lane, group = writer.let("lane", lane), writer.let("group", writer.block[0] * in_a_block + local)
        self.active = groups % in_a_block == 0 or group < groups
        # Spare threads repeat the last row and store nothing, since shuffles and barriers need every thread.
        self.group = writer.let("group", smaller(group, groups - 1)) if statement.reductions else group
        self.row, self.part = writer.unflatten(self.group, statement.rows, self.split)
        position = writer.unflatten(self.row, *statement.shape[:-1] or (1,))[: len(statement.shape) - 1]
        self.position, self.reads = position, {each.operand.name: each for each in statement.reads}
        self.starts = {name: writer.let("start", each.offset_of(position)) for name, each in statement.walks.items()}
        self.part_columns = ceil_div(statement.columns // self.vector, self.split) * self.vector
        # How many vectors each thread has, and the registers that hold them.
        self.slots = ceil_div(highest(statement.columns), self.threads * self.vector)
        self.kept: dict[str, Registers] = {}
        if self.in_registers:
            self._keep_row()

    def reduce(self, reduction: Reduction) -> Value:
        """Every thread of the group gets the result."""
        writer, kind, dtype = self.writer, reduction.kind, reduction.result.dtype
        expression, start = self.values.hoist(reduction.term), identity(kind, dtype)
        reused = self.in_registers and reduction.term == self.statement.reused_term
        terms = writer.registers("terms", self.slots * self.vector, dtype) if reused else None

        def run(first: Index, count: int) -> list[Value]:
            accumulator = writer.variable("accumulator", start)
            for slot, column in self._vectors(first, count):
                for each, load in self._elements(expression, slot, column):
                    term = self.emitter.hold("term", self.values.lower(expression, load))
                    accumulator.set(COMBINE[kind](accumulator.value, term))
                    if terms is not None:
                        terms[slot * self.vector + each] = term
            return [accumulator.value]

        (total,) = in_runs(writer, kind, self.part_columns, run, [start], RUN * self.threads)
        if terms is not None:
            self.kept["term"] = terms
        return self._across_warps(kind, self._across_lanes(kind, total, min(self.threads, WARP)), dtype)

    def store_partial(self, reduction: Reduction) -> None:
        total = self.reduce(reduction)
        with self.writer.when(both(self.active, equal(self.lane, 0))):
            self.writer.array(_partials(reduction)).store(self.group, total)

    def combine_partials(self, reductions: tuple[Reduction, ...]) -> None:
        """Each warp does it for itself, which needs no barrier."""
        writer, lanes = self.writer, min(self.threads, WARP)
        for reduction in reductions:
            accumulator = writer.variable("accumulator", identity(reduction.kind, reduction.result.dtype))
            for part in writer.loop("part", self.split, divide(self.lane, lanes)[1], lanes):
                term = writer.let("term", writer.array(_partials(reduction)).load(self.row * self.split + part))
                accumulator.set(COMBINE[reduction.kind](accumulator.value, term))
            self.values.known[reduction.name] = self._across_lanes(reduction.kind, accumulator.value, lanes)

    def write_outputs(self) -> None:
        writer, reused = self.writer, self.statement.reused_term if self.in_registers else None
        for output in self.statement.outputs:
            out, expression = writer.array(output.operand.name), self.values.hoist(output.value, reused)
            if output.per_row:
                with writer.when(both(self.active, equal(self.lane, 0), equal(self.part, 0))):
                    _store(out, self.row, self.values.lower(expression, partial(self._load, 0)))
                continue
            with writer.when(self.active):
                for slot, column in self._vectors(0, self.part_columns):
                    self._write_vector(output, expression, slot, column)

    def _write_vector(self, output: RowOutput, expression: Expression, slot: Index, column: Index) -> None:
        out, elements = self.writer.array(output.operand.name), self._elements(expression, slot, column)
        offset = self.row * self.statement.columns + column
        if output.strides:
            offset = sum(map(operator.mul, [*self.position, column], output.strides))
        if self.vector == 1:
            for _, load in elements:
                _store(out, offset, self.values.lower(expression, load))
            return
        results = self.writer.registers("results", self.vector)
        for each, load in elements:
            results[each] = self.values.lower(expression, load)
        store_run(self.writer, out, offset, results[:])

    def _keep_row(self) -> None:
        kept = {name: self.writer.registers(name, self.slots * self.vector) for name in _kept(self.statement)}
        for slot, column in self._vectors(0, self.statement.columns):
            for name, registers in kept.items():
                self._load_vector(name, column, registers, slot)
        self.kept = kept

    def _vectors(self, first: Index, count: int) -> Iterator[tuple[Index, Index]]:
        """This thread's vectors among `count` columns of its part: each one's slot in the registers, and its column."""
        writer, columns, step = self.writer, self.statement.columns, self.threads * self.vector
        if self.in_registers:
            for slot in writer.unrolled("slot", self.slots):
                column = writer.let("column", slot * step + self.lane * self.vector)
                with writer.when(columns % step == 0 or column < columns):
                    yield slot, column
            return
        first = writer.let("first", self.part * self.part_columns + first)
        stop = first + count if self.split == 1 else smaller(first + count, columns)
        for column in writer.loop("column", stop, first + self.lane * self.vector, step, unroll=_LOADS):
            yield 0, column

    def _elements(
        self, expression: Expression, slot: Index, column: Index
    ) -> Iterator[tuple[Index, Callable[[str], Value]]]:
        """Load one vector of each operand, then give each element's number and a function that loads it by name."""
        places = {name: (registers, slot) for name, registers in self.kept.items()}
        for name in (each.name for each in expression.loads):
            if self.vector > 1 and name not in places and name in self.reads and self.reads[name].strides[-1]:
                places[name] = self.writer.registers(name, self.vector), 0
                self._load_vector(name, column, *places[name])

        def load(each: Index, name: str) -> Value:
            if name not in places:
                return self._load(column + each, name)
            return places[name][0][places[name][1] * self.vector + each]

        for each in self.writer.unrolled("each", self.vector):
            yield each, partial(load, each)

    def _load_vector(self, name: str, column: Index, registers: Registers, slot: Index) -> None:
        if self.vector == 1:
            registers[slot] = self._load(column, name)
            return
        # As read-only data, which lets the assembler start a load before earlier stores.
        offset = _inside(self.reads[name], self.starts[name] + column, self.vector)
        numbers = load_run(self.writer, self.writer.array(name), offset, self.vector, space="global.nc")
        for each, number in enumerate(numbers):
            registers[slot * self.vector + each] = number

    def _load(self, column: Index, name: str) -> Value:
        walk = self.statement.walks[name]
        offset = self.starts[name] + column * walk.strides[-1]
        if isinstance(walk, StridedPosition):
            return convert(constant(offset), "int32")
        array = self.writer.array(name)
        stored = array.load(_inside(walk, offset, 1))
        if array.dtype == "bool":
            return tirx.NE(stored, constant_like(0, stored))
        return arithmetic.widen(stored, array.dtype)

    def _across_lanes(self, kind: str, value: Value, lanes: int) -> Value:
        return arithmetic.across_lanes(self.emitter.hold, value, COMBINE[kind], lanes)

    def _across_warps(self, kind: str, value: Value, dtype: str) -> Value:
        writer, warps = self.writer, self.threads // WARP
        if warps <= 1:
            return value
        totals, (warp, lane) = writer.shared(4 * writer.threads // WARP), divide(writer.thread, WARP)
        with writer.when(equal(lane, 0)):
            writer.evaluate(transfers.store("shared", totals + 4 * warp, [value]))
        writer.synchronise()
        other, source = writer.registers("other", 1, dtype), divide(warp, warps)[0] * warps + divide(lane, warps)[1]
        writer.evaluate(transfers.load("shared", other[:], totals + 4 * source))
        return self._across_lanes(kind, other.value, warps)


def _inside(read: StridedRead, offset: Index, count: int) -> Index:
    return larger(smaller(offset, read.operand.size - count), 0) if read.clamped else offset


def _store(out: Global, offset: Index, value: Value) -> None:
    out.store(
        offset,
        arithmetic.narrow(value, out.dtype) if out.dtype in (*HALVES, *FLOAT8S) else convert(value, out.stored_as),
    )
