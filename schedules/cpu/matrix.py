"""A strided view of an array, and the packing routines that put it in the order that the micro-kernel reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilescout.intrinsics.cpu.vector import narrow, prefetch, transpose, widen
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.vectors import PrimExpr, splat
from tilescout.ops.matrix_layout import MatrixLayout, distance
from tilescout.schedules.cpu.writer import Array, Writer

# The 32-bit values in a cache line.
_LINE_WORDS = 16


@dataclass(frozen=True)
class Matrix:
    array: Array
    start: Index
    row_stride: Index
    column_stride: Index = 1

    @classmethod
    def of(cls, array: Array, layout: MatrixLayout, batch: Index) -> "Matrix":
        """Rows or columns that are several axes are right only within the last of them."""
        return cls(
            array, layout.start + distance(layout.batch, batch), layout.rows[-1].stride, layout.columns[-1].stride
        )

    def offset(self, row: Index, column: Index) -> Index:
        return self.start + row * self.row_stride + column * self.column_stride

    def at(self, row: Index, column: Index) -> "Matrix":
        """The part from this element on."""
        return replace(self, start=self.offset(row, column))

    def rows(self, writer: Writer, count: int) -> list["Matrix"]:
        """The first rows, each on its own."""
        top = replace(self, start=writer.let("top", self.start))
        return [top.at(row, 0) for row in range(count)]

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.array, self.start, self.column_stride, self.row_stride)

    @property
    def rows_are_dense(self) -> bool:
        return isinstance(self.column_stride, int) and self.column_stride == 1

    def floats(self, row: Index, column: Index, lanes: int = 1, valid: int | None = None) -> PrimExpr:
        """Contiguous elements, as float32."""
        return widen(self.array.load(self.offset(row, column), lanes, valid), self.array.dtype)

    def store(self, row: Index, column: Index, value: PrimExpr) -> None:
        self.array.store(self.offset(row, column), value)


def is_vectorisable(layout: MatrixLayout) -> bool:
    """Whether it is a `Matrix` whose rows or columns are dense."""
    return layout.is_strided and (layout.is_row_major or layout.transposed.is_row_major)


def copy_rows(writer: Writer, source: Matrix, target: Matrix, rows: Index, columns: Index, lanes: int) -> None:
    """Copy a block between matrices with dense rows, converting floats to the target's type."""
    for row in writer.loop("row", rows):
        along_row(
            writer,
            columns,
            lanes,
            lambda column, count, row=row: store_floats(writer, target, row, column, source.floats(row, column, count)),
        )


def along_row(writer: Writer, length: Index, lanes: int, move: Callable[..., None]) -> None:
    """Cover a run with calls of `move(start, count)`, whole vectors where it is long enough.

    The last vector overlaps the one before, so `move` must give the same result when it is repeated.
    """
    with writer.when(length >= lanes):
        for vector in writer.loop("vector", length // lanes):
            move(vector * lanes, lanes)
        with writer.when(length % lanes > 0):
            move(length - lanes, lanes)
    with writer.otherwise():
        for element in writer.loop("element", length):
            move(element, 1)


def store_floats(writer: Writer, target: Matrix, row: Index, column: Index, value: PrimExpr) -> None:
    target.array.store(target.offset(row, column), narrow(writer.let, value, target.array.dtype))


def pack_panel(writer: Writer, source: Matrix, panel: Matrix, rows: Index, columns: int, lanes: int) -> None:
    """Pack `rows` by `columns` of any matrix into dense rows, padded with zeros to whole vectors."""
    if not source.rows_are_dense:
        pack_transposed(writer, source.transposed.floats, panel, rows, columns, lanes)
        return
    for row in writer.loop("row", rows):
        for start in range(0, columns, lanes):
            store_floats(writer, panel, row, start, source.floats(row, start, lanes, columns - start))


def pack_columns(writer: Writer, source: Matrix, strip: Matrix, rows: int, columns: Index, lanes: int) -> None:
    """Copy a few rows between matrices whose columns are dense, as float32."""
    for column in writer.loop("column", columns):
        done = 0
        # In pieces that are powers of two, which need no masks.
        while done < rows:
            count = min(lanes, 1 << (rows - done).bit_length() - 1)
            strip.store(done, column, source.floats(done, column, count))
            done += count


def pack_transposed(
    writer: Writer,
    load: Callable[[Index, Index, int], PrimExpr],
    panel: Matrix,
    rows: Index,
    columns: int,
    lanes: int,
) -> None:
    """Like `pack_panel`, from a source where `load(column, row, count)` gives contiguous elements of a column."""

    def move(row: Index, count: int) -> None:
        for start, width in writer.pieces("start", columns, lanes):
            if count == 1:
                store_floats(writer, panel, row, start, splat(0.0, lanes))
                for column in writer.loop("column", width):
                    store_floats(writer, panel, row, start + column, load(start + column, row, 1))
                continue
            square = [load(start + lane, row, lanes) for lane in range(width)]
            for lane, vector in enumerate(transpose(writer.let, square + [splat(0.0, lanes)] * (lanes - width))):
                store_floats(writer, panel, row + lane, start, vector)

    along_row(writer, rows, lanes, move)


def fill_with(writer: Writer, array: Array, start: Index, length: Index, value: PrimExpr, lanes: int) -> None:
    along_row(writer, length, lanes, lambda offset, count: array.store(start + offset, splat(value, count)))


def prefetch_block(writer: Writer, origin: Matrix, rows: int, columns: int) -> None:
    """Prefetch a block of 32-bit values into L2."""
    for row in range(rows):
        for column in range(0, columns, _LINE_WORDS):
            writer.evaluate(prefetch(origin.array.address(origin.offset(row, column)), level=2))


def padded_stride(length: int) -> int:
    """An odd number of cache lines, so that consecutive rows of 32-bit values fall in different cache sets."""
    return (ceil_div(length, _LINE_WORDS) | 1) * _LINE_WORDS
