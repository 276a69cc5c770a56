"""Weights laid out in panels of columns, so that a register tile reads them in order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvm import tirx

from tilescout.deploy.artifact import Operand
from tilescout.intrinsics.multiply_add import FMA, Unit, integer_unit
from tilescout.intrinsics.vector import Expression, bits_as, convert, splat
from tilescout.ops.contraction import Contraction
from tilescout.schedules.cpu.matrix import Matrix, fill_panel
from tilescout.schedules.cpu.product import InPlace
from tilescout.schedules.cpu.tasks import each_task, unflatten, useful_threads
from tilescout.schedules.cpu.tile import RegisterTile
from tilescout.schedules.writer import Array, Index, Writer, ceil_div
from tilescout.targets.cpu import Cpu


def unit_for(work: Contraction, target: Cpu) -> Unit:
    return integer_unit(target, work.narrow_weights) if work.quantised else FMA


def activation_offset(work: Contraction, unit: Unit) -> int:
    """What is added to an integer activation to bring it into the type that the unit multiplies."""
    if unit.left_dtype == "int16":
        return -work.zero_point
    return {("int8", "uint8"): 128, ("uint8", "int8"): -128}.get((work.dtype, unit.left_dtype), 0)


@dataclass(frozen=True)
class Panels:
    """`batches` matrices of `terms` rows by `n` columns, as [batch, panel, step, column, term within the step]."""

    work: Contraction
    target: Cpu
    batches: int
    terms: int
    n: int
    width: int

    @property
    def unit(self) -> Unit:
        return unit_for(self.work, self.target)

    @property
    def steps(self) -> int:
        return ceil_div(self.terms, self.unit.depth)

    @property
    def excess(self) -> int:
        """How far the activations that the unit sees are from their true values.

        It adds that much times each column's sum to the result, so a panel ends with a step that takes it off again.
        """
        return self.work.zero_point + activation_offset(self.work, self.unit) if self.work.quantised else 0

    def operand(self, name: str) -> Operand:
        # Halves stay halves: the loads that widen them cost less than the memory they save.
        dtype = self.unit.right_dtype if self.work.quantised else self.work.dtype
        shape = (
            self.batches,
            ceil_div(self.n, self.width),
            self.steps + bool(self.excess),
            self.width * self.unit.depth,
        )
        return Operand(name, shape, dtype, constant=True)

    def panel(self, array: Array, batch: Index, number: Index) -> Matrix:
        _, panels, steps, stride = self.operand("").shape
        return Matrix(array, (batch * panels + number) * (steps * stride), stride)

    def side(self, array: Array) -> InPlace:
        return InPlace(
            lambda piece: self.panel(array, piece.batch, piece.number).at(piece.first_step, 0), laid_out=True
        )

    def correct(self, tile: RegisterTile, array: Array, batch: Index, column: Index) -> None:
        """Take the excess off a finished tile."""
        if self.excess:
            panel = self.panel(array, batch, column // self.width)
            for row, vector in tile.places():
                start = panel.place(self.steps, vector * tile.lanes * 4)
                tile[row, vector] += bits_as(array.load(start, tile.lanes * 4), "int32")

    def fill_from(self, writer: Writer, array: Array, matrix: Callable[[Index], Matrix]) -> None:
        """Lay out each batch's matrix of terms by columns."""
        if self.work.quantised:
            self.fill_by_element(
                writer, array, lambda batch, term, column: matrix(batch).array.load(matrix(batch).place(term, column))
            )
            return
        for batch, number in self._each_panel(writer):
            for columns in writer.lengths(number, self.n, self.width):
                source, panel = matrix(batch).at(0, number * self.width), self.panel(array, batch, number)
                if columns < self.width:
                    self._clear(writer, panel)
                fill_panel(writer, source, panel, self.terms, columns, self.target.lanes)

    def fill_by_element(
        self, writer: Writer, array: Array, element: Callable[[Index, Index, Index], Expression]
    ) -> None:
        """Lay out the stored values `element(batch, term, column)`, which may come from anywhere."""
        depth = self.unit.depth
        for batch, number in self._each_panel(writer):
            panel = self.panel(array, batch, number)
            self._clear(writer, panel)
            for columns in writer.lengths(number, self.n, self.width):
                for first, count in writer.pieces("term", self.terms, depth):
                    for column in writer.loop("column", columns):
                        for offset in range(count):
                            value = element(batch, first + offset, number * self.width + column)
                            value = convert(value, array.dtype) if self.work.quantised else value
                            array.store(panel.place(first // depth, column * depth + offset), value)
            if self.excess:
                self._append_correction(writer, panel)

    def _append_correction(self, writer: Writer, panel: Matrix) -> None:
        lanes = self.target.lanes
        sums = RegisterTile(writer, lanes, 1, self.width, self.unit)
        for step in writer.loop("step", self.steps):
            row = panel.at(step, 0)
            sums.accumulate(
                lambda _: tirx.const(0x01010101, "int32"),
                lambda vector: self.unit.words(panel.array.load(row.place(0, vector * lanes * 4), lanes * 4)),  # noqa: B023
            )
        for _, vector in sums.places():
            correction = sums[0, vector] * splat(-self.excess, lanes, "int32")
            panel.array.store(panel.place(self.steps, vector * lanes * 4), bits_as(correction, "int8"))

    def _clear(self, writer: Writer, panel: Matrix) -> None:
        lanes = self.target.lanes
        for start, _ in writer.pieces("start", self.steps * panel.row_stride, lanes):
            panel.array.store(panel.start + start, panel.array.zeros(lanes))

    def _each_panel(self, writer: Writer) -> Iterator[list[Index]]:
        panels = ceil_div(self.n, self.width)
        threads = useful_threads(self.target.threads, 8 * self.batches * self.terms * self.n)
        for task in each_task(writer, self.batches * panels, threads):
            yield unflatten(writer, task, batch=self.batches, panel=panels)
