"""Weights packed whole into panels of columns, so that the micro-kernel reads them in order."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.extensions import EXTENDED_UNITS
from tilescout.intrinsics.cpu.multiply_add import FMA, MultiplyAdd, integer_unit
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import FLOAT8S, numpy_type
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import Extent
from tilescout.ir.vectors import PrimExpr, bits_as, convert, splat
from tilescout.ops.contraction import Contraction
from tilescout.ops.matrix_layout import MatrixLayout
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, tile_for
from tilescout.schedules.cpu.gemm.words import pack_words
from tilescout.schedules.cpu.matrix import Matrix, is_vectorisable, pack_panel
from tilescout.schedules.cpu.tasks import each_task, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer

_LINE_BYTES = 64


def unit_for(work: Contraction, target: Cpu) -> MultiplyAdd:
    if target.extended:
        return EXTENDED_UNITS[target.instructions.architecture, work.dtype]
    return integer_unit(target, work.narrow_weights) if work.quantised else FMA


def activation_offset(work: Contraction, unit: MultiplyAdd) -> int:
    """What is added to an integer activation to bring it into the type that the unit multiplies."""
    if unit.left_dtype == "int16":
        return -work.zero_point
    return {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((work.dtype, unit.left_dtype), 0)


@dataclass(frozen=True)
class PackedWeights:
    """`batches` matrices of `k` rows by `n` columns, as [batch, panel, k step, column, k within the step].

    Panels that lie `apart` are one vector wide, and a tile reads several. The schedules for a range of sizes always
    have those, since they share one copy.
    """

    work: Contraction
    target: Cpu
    batches: Extent
    k: int
    n: int
    tile_width: int
    apart: bool = False

    @property
    def _is_apart(self) -> bool:
        return self.apart or bool(self.work.symbols)

    @property
    def width(self) -> int:
        return self.target.lanes if self._is_apart else self.tile_width

    @property
    def unit(self) -> MultiplyAdd:
        return unit_for(self.work, self.target)

    @property
    def k_steps(self) -> int:
        return ceil_div(self.k, self.unit.depth)

    @property
    def zero_point(self) -> int:
        """The zero point of the activations as the instruction sees them.

        It adds that much times each column's sum to the result, so a panel ends with a row that compensates for it.
        """
        return self.work.zero_point + activation_offset(self.work, self.unit) if self.work.quantised else 0

    def operand(self, name: str) -> Operand:
        # 16-bit floats stay so: widening them on each load costs less than the memory traffic that it saves.
        dtype = self.unit.right_dtype if self.work.quantised else self.work.weight_dtype
        # bfloat16 holds float8 exactly, and one shift widens it.
        dtype = "bfloat16" if dtype in FLOAT8S else dtype
        steps, stride = self.k_steps + bool(self.zero_point), self.width * self.unit.depth
        if self._is_apart:
            # An odd number of cache lines, so that a tile's panels fall in different sets of the cache.
            in_line = max(1, _LINE_BYTES // (stride * numpy_type(dtype).itemsize))
            steps = (ceil_div(steps, in_line) | 1) * in_line
        shape = (self.batches, ceil_div(self.n, self.width), steps, stride)
        return Operand(name, shape, dtype, constant=True)

    def panel(self, array: Array, batch: Index, number: Index) -> Matrix:
        _, panels, k_steps, stride = self.operand("").shape
        return Matrix(array, (batch * panels + number) * (k_steps * stride), stride)

    def as_operand(self, array: Array, stored: Callable[[Index], Index] = lambda batch: batch) -> InPlaceOperand:
        """`stored` gives a batch's matrix, where batches share them."""

        def view(micro: MicroPanel) -> Matrix:
            if not self._is_apart:
                return self.panel(array, stored(micro.batch), micro.number).at(micro.k_start, 0)
            first = self.panel(array, stored(micro.batch), micro.number * (self.tile_width // self.width))
            # This stride is right for the first column of each vector, which is where every load starts.
            return replace(first, column_stride=self.operand("").shape[2]).at(micro.k_start, 0)

        return InPlaceOperand(view, prepacked=True)

    def compensate(self, tile: RegisterTile, array: Array, batch: Index, column: Index, product: int = 0) -> None:
        """Apply the zero point's compensation to one product of a finished tile."""
        if self.zero_point:
            panel = self.as_operand(array).view(MicroPanel(batch, column // self.tile_width, 0, 0))
            for row, vector in itertools.product(range(tile.rows), range(tile.vectors)):
                start = panel.offset(self.k_steps, vector * tile.lanes * self.unit.depth)
                tile[row, product * tile.vectors + vector] += bits_as(array.load(start, tile.lanes * 4), "int32")

    def pack(self, layout: MatrixLayout, writer: Writer, given: Array, array: Array) -> None:
        """Pack each batch's k by n matrix."""
        if self.work.quantised or not is_vectorisable(layout):
            self.pack_by_element(writer, array, lambda *element: given.load(layout.offset(*element)))
            return
        for batch, number in self._each_panel(writer):
            for columns in writer.lengths(number, self.n, self.width):
                source, panel = (
                    Matrix.of(given, layout, batch).at(0, number * self.width),
                    self.panel(array, batch, number),
                )
                if columns < self.width:
                    self._clear(writer, panel)
                self.pack_panel(writer, source, panel, self.k, columns)

    def pack_panel(self, writer: Writer, source: Matrix, panel: Matrix, length: Index, columns: int) -> None:
        """Floats, from `length` rows."""
        if self.unit.depth == 1:
            pack_panel(writer, source, panel, length, columns, self.target.lanes)
        else:
            pack_words(writer, source, panel, length, columns, self.target.lanes, self.unit.depth)

    def pack_by_element(self, writer: Writer, array: Array, element: Callable[[Index, Index, Index], PrimExpr]) -> None:
        """Pack the stored values `element(batch, k_index, column)`, which may come from anywhere."""
        depth = self.unit.depth
        for batch, number in self._each_panel(writer):
            panel = self.panel(array, batch, number)
            self._clear(writer, panel)
            for columns in writer.lengths(number, self.n, self.width):
                for first, count in writer.pieces("term", self.k, depth):
                    for column in writer.loop("column", columns):
                        for within in range(count):
                            value = element(batch, first + within, number * self.width + column)
                            value = convert(value, array.dtype) if self.work.quantised else value
                            array.store(panel.offset(first // depth, column * depth + within), value)
            if self.zero_point:
                self._append_compensation(writer, panel)

    def _append_compensation(self, writer: Writer, panel: Matrix) -> None:
        lanes, depth = self.target.lanes, self.unit.depth
        column_sums = tile_for(writer, lanes, 1, self.width, self.unit)
        for step in writer.loop("step", self.k_steps):
            row = panel.at(step, 0)
            column_sums.accumulate(
                lambda _: splat(0x01010101, depth // 4, "int32"),
                lambda vector: self.unit.words(panel.array.load(row.offset(0, vector * lanes * depth), lanes * depth)),  # noqa: B023
            )
        for _, vector in column_sums.indices():
            compensation = column_sums[0, vector] * splat(-self.zero_point, lanes, "int32")
            panel.array.store(panel.offset(self.k_steps, vector * lanes * depth), bits_as(compensation, "int8"))

    def _clear(self, writer: Writer, panel: Matrix) -> None:
        lanes = self.target.lanes
        for start, _ in writer.pieces("start", self.k_steps * panel.row_stride, lanes):
            panel.array.store(panel.start + start, panel.array.zeros(lanes))

    def _each_panel(self, writer: Writer) -> Iterator[list[Index]]:
        panels = ceil_div(self.n, self.width)
        threads = useful_threads(self.target.threads, 8 * self.batches * self.k * self.n)
        for task in each_task(writer, self.batches * panels, threads):
            yield writer.unflatten(task, batch=self.batches, panel=panels)
