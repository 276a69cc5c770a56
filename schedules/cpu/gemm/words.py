"""Pack 16-bit floats as they are, with the neighbours along k that one instruction multiplies side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from tilescout.ir.builder import Index, ceil_div, equal, smaller
from tilescout.ir.vectors import PrimExpr, bits_as, shuffle
from tilescout.schedules.cpu.matrix import Matrix, pack_transposed
from tilescout.schedules.cpu.writer import Array, Writer

# Gives a row or a column of the source, whose elements are contiguous.
Line = Callable[[Index], Matrix]


def pack_words(
    writer: Writer, source: Matrix, panel: Matrix, length: Index, columns: int, lanes: int, depth: int
) -> None:
    """From `length` rows by `columns` into a panel with a row for each k step. What pads it is zero."""
    if source.rows_are_dense:
        interleave_rows(writer, lambda row: source.at(row, 0), panel, length, columns, lanes, depth)
    else:
        transpose_words(writer, lambda column: source.at(0, column), panel, length, columns, lanes, depth)


def interleave_rows(
    writer: Writer, row: Line, panel: Matrix, length: Index, columns: int, lanes: int, depth: int
) -> None:
    order = [lane + lanes * within for lane in range(lanes) for within in range(depth)]

    def move(step: Index, count: int) -> None:
        rows = [row(step * depth + within) for within in range(count)]
        for start, valid in writer.pieces("column", columns, lanes):
            loaded = [each.array.load(each.start + start, lanes, valid) for each in rows]
            panel.store(step, start * depth, shuffle(loaded + [panel.array.zeros(lanes)] * (depth - count), order))

    for step in writer.loop("step", length // depth):
        move(step, depth)
    for count in range(1, depth):
        with writer.when(equal(length % depth, count)):
            move(length // depth, count)


def transpose_words(
    writer: Writer, column: Line, panel: Matrix, length: Index, columns: int, lanes: int, depth: int
) -> None:
    def pairs(number: Index, step: Index, count: int) -> PrimExpr:
        line = column(number)
        return bits_as(line.array.load(line.start + 2 * step, 2 * count), "float32")

    whole: Index = 0
    if depth == 2:
        whole = length // 2
        as_floats = Matrix(cast(Array, _Pairs(panel.array)), panel.start // 2, panel.row_stride // 2)
        pack_transposed(writer, pairs, as_floats, whole, columns, lanes)
    for step in writer.loop("step", ceil_div(length, depth), whole):
        for start in range(0, columns, lanes):
            panel.store(step, start * depth, panel.array.zeros(lanes * depth))
        for number in writer.loop("column", columns):
            line = column(number)
            for within in writer.loop("within", smaller(depth, length - step * depth)):
                panel.store(step, number * depth + within, line.array.load(line.start + step * depth + within))


@dataclass(frozen=True)
class _Pairs:
    """An array of halves that takes stores of two at a time, as the bits of float32."""

    halves: Array
    dtype = "float32"

    def store(self, offset: Index, value: PrimExpr) -> None:
        self.halves.store(2 * offset, bits_as(value, self.halves.stored_as))
