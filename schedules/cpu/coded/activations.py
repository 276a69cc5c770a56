"""Activations packed for a product with codes: widened to float32, or quantised by group."""

from collections.abc import Iterator

from tvm import tirx

from tilescout.intrinsics.cpu.elementary import ROUNDER, ROUNDER_BITS
from tilescout.intrinsics.cpu.vector import reduce_lanes
from tilescout.ir.builder import Index, ceil_div, round_up, smaller
from tilescout.ir.vectors import PrimExpr, bits_as, constant, constant_like, convert, lanes_of, shuffle, splat
from tilescout.ops.weight_formats import LARGEST_ACTIVATION, LEAST_MAGNITUDE
from tilescout.schedules.cpu.coded.layout import CodedLayout
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.tasks import each_item

# What packing one activation takes, in the operations by which threads are counted.
_FLOAT_COST, _QUANTISING_COST = 8, 32
_MOST_HEIGHTS = 3


class PackedActivations:
    """[strip, run, row, record], so that a strip is read in order. A record has a 32-bit word for each step of the
    unit. If the activations are quantised, their scale follows, and what a zero point adds to their product."""

    def __init__(self, frame: Frame, layout: CodedLayout, rows: int) -> None:
        self._frame, self._writer, self._layout, self._rows = frame, frame.writer, layout, rows
        self._unit = layout.product.unit
        self.quantised = self._unit.depth > 1
        # For one word of codes.
        self.steps = layout.per_word // self._unit.depth
        self._run_steps = layout.run_words * self.steps
        self._record = self._run_steps + 2 * self.quantised
        self._runs = ceil_div(layout.words, layout.run_words)
        # Each height of a strip is a copy of the kernel. For a range of m there are few, and the last row repeats.
        self._row_step = (
            next(each for each in range(ceil_div(rows, _MOST_HEIGHTS), rows + 1) if rows % each == 0)
            if layout.work.symbols
            else 1
        )
        self._padded_rows = round_up(layout.work.m, self._row_step)
        size = ceil_div(layout.work.m, rows) * rows * self._runs * self._record
        self._array = self._writer.scratch("activations", size, self._unit.accumulator_dtype)

    def each_height(self, strip: Index) -> Iterator[int]:
        """A strip's rows as a constant, with a branch for each number that it may have."""
        step = self._row_step
        for steps in self._writer.lengths(strip, ceil_div(self._layout.work.m, step), self._rows // step):
            yield steps * step

    def records(self, strip: Index, run: Index) -> Matrix:
        start = self._writer.let("records", (strip * self._runs + run) * (self._rows * self._record))
        return Matrix(self._array, start, self._record)

    def step(self, records: Matrix, row: int, step: Index) -> PrimExpr:
        return self._array.load(records.offset(row, step))

    def scale(self, records: Matrix, row: int) -> PrimExpr:
        return bits_as(self.step(records, row, self._run_steps), "float32")

    def compensation(self, records: Matrix, row: int, zero_points: PrimExpr) -> PrimExpr:
        stored = splat(self.step(records, row, self._run_steps + 1), lanes_of(zero_points))
        return stored * zero_points if self._layout.coded.has_zeros else stored

    def pack(self) -> None:
        writer, layout, work = self._writer, self._layout, self._layout.work
        cost, run_length = _QUANTISING_COST if self.quantised else _FLOAT_COST, layout.run_words * layout.per_word
        for (row,) in each_item(writer, layout.target.threads, cost * work.m * work.k, row=self._padded_rows):
            for start, length in writer.pieces("group", work.k, layout.coded.group):
                source = Matrix(
                    self._frame.activations, writer.let("source", smaller(row, work.m - 1) * work.k + start), 0
                )
                magnitude = self._magnitude(source, length) if self.quantised else None
                for first, count in writer.pieces("run", length, run_length):
                    run = start // layout.coded.group * layout.group_runs + first // run_length
                    record = self.records(row // self._rows, run).at(row % self._rows, 0)
                    self._pack_run(source.at(0, first), count, record, magnitude)

    def _magnitude(self, source: Matrix, length: int) -> PrimExpr:
        """Compared as integers, where a NaN is the largest and so reaches the result."""
        writer, lanes = self._writer, self._layout.target.lanes
        largest = writer.variable("largest", splat(0, lanes, "int32"))
        for start, valid in writer.pieces("term", length, lanes):
            bits = bits_as(source.floats(0, start, lanes, valid), "int32")
            largest.set(tirx.max(largest.value, bits & constant_like(2**31 - 1, bits)))
        return writer.let("magnitude", bits_as(reduce_lanes(writer.let, largest.value, tirx.max), "float32"))

    def _pack_run(self, source: Matrix, length: int, record: Matrix, magnitude: PrimExpr | None) -> None:
        writer, layout, depth = self._writer, self._layout, self._unit.depth
        lanes, largest = max(layout.target.lanes, layout.per_word), constant(float(LARGEST_ACTIVATION))
        if magnitude is not None:
            factor = writer.let("factor", largest / tirx.max(magnitude, constant(LEAST_MAGNITUDE)))
            total = writer.variable("total", splat(0, lanes, "int32"))
        for start, valid in writer.pieces("term", length, lanes):
            values = source.floats(0, start, lanes, valid)
            if magnitude is not None:
                codes = writer.let("codes", _rounded(values * splat(factor, lanes)))
                total.set(total.value - codes)
                values = self._in_steps(codes)
            self._array.store(record.offset(0, start // depth), values, round_up(valid, layout.per_word) // depth)
        for step in writer.loop("padding", self._run_steps, ceil_div(length, layout.per_word) * self.steps):
            self._array.store(record.offset(0, step), self._array.zeros(1))
        if magnitude is not None:
            self._array.store(record.offset(0, self._run_steps), bits_as(magnitude / largest, "int32"))
            zero_point = 1 if layout.coded.has_zeros else layout.common_zero_point
            compensation = reduce_lanes(writer.let, total.value, tirx.Add) * zero_point
            self._array.store(record.offset(0, self._run_steps + 1), compensation)

    def _in_steps(self, codes: PrimExpr) -> PrimExpr:
        """In the order in which the weights' codes leave their word, which so needs no shuffle."""
        per_word = self._layout.per_word
        order = sorted(range(lanes_of(codes)), key=lambda lane: (lane // per_word, lane % self.steps))
        return bits_as(shuffle([convert(codes, self._unit.left_dtype)], order), "int32")


def _rounded(values: PrimExpr) -> PrimExpr:
    # The bound changes no code. It keeps the product from fusing with the sum, which would move near ties.
    bounded = tirx.min(values, constant_like(LARGEST_ACTIVATION, values))
    bits = bits_as(bounded + constant_like(ROUNDER, values), "int32")
    return bits - constant_like(ROUNDER_BITS, bits)
