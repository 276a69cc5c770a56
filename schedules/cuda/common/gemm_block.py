"""One thread block of a `simt` or `mma` GEMM: its tile, the chunks that it loads, and the way to its epilogue."""

from collections.abc import Sequence
from typing import Any

from tilescout.family import Knobs
from tilescout.ir.builder import Index, both, select, smaller
from tilescout.ir.vectors import PrimExpr
from tilescout.schedules.cuda.common.epilogue import store_results
from tilescout.schedules.cuda.common.gemm_chunked import ChunkedGemm
from tilescout.schedules.cuda.common.relayout import GemmOperand
from tilescout.schedules.cuda.common.tile_scheduler import TileScheduler
from tilescout.schedules.cuda.common.vectors import aligned_run, store_run
from tilescout.schedules.cuda.common.writer import KernelWriter, divide


def scheduler_for(gemm: ChunkedGemm, knobs: Knobs) -> TileScheduler:
    """The knob `columns` counts the accumulators of all the products."""
    columns = knobs["columns"] // gemm.products
    return TileScheduler(gemm, knobs["rows"], columns, knobs["depth"], knobs["split"], knobs["group"])


class ThreadBlock:
    """With split-K, its accumulators go to the workspace `partial`, and a later launch runs the epilogue.

    The tile's columns alternate between a gate's two products in runs of `interleave`, so that a thread has both.
    """

    interleave: int

    def __init__(
        self,
        writer: KernelWriter,
        gemm: ChunkedGemm,
        knobs: Knobs,
        operands: Sequence[GemmOperand],
        partial: str | None,
    ) -> None:
        self.writer, self.gemm, self.knobs, self.operands, self._partial = writer, gemm, knobs, operands, partial
        self._scheduler = scheduler = scheduler_for(gemm, knobs)
        self.k_tiles = scheduler.k_tiles_per_split
        sizes = gemm.batches, knobs["split"], scheduler.down * scheduler.across
        if gemm.implicit:
            # A convolution's groups share cache lines, so they run side by side.
            tile, self._split, self._batch = writer.unflatten(writer.block[0], *sizes[::-1])
        else:
            self._batch, self._split, tile = writer.unflatten(writer.block[0], *sizes)
        row, column = scheduler.rasterise(writer, tile)
        self._shape = rows, columns = knobs["rows"], knobs["columns"] // gemm.products
        self._origin = writer.let("tile_row", row * rows), writer.let("tile_column", column * columns)

    @property
    def ends_ragged(self) -> bool:
        """Whether this is a matmul whose k ends within the last k tile."""
        padding = self.k_tiles * self.knobs["depth"] * self.knobs["split"] - self.gemm.work.terms
        return not self.gemm.implicit and 0 < padding < self.knobs["depth"]

    def chunk(self, number: int, row: Index, k_tile: Index, k: Index, inside: bool = False) -> tuple[PrimExpr, Any]:
        """The address of a chunk of A (0) or B (1), and whether it exists. `row` and `k` count within the k tile.

        `inside` promises that it does.
        """
        writer, gemm, knobs, operand = self.writer, self.gemm, self.knobs, self.operands[number]
        product, row = self._in_product(row) if number else (0, row)
        rows, row = (gemm.m, gemm.n)[number], self._origin[number] + row
        if rows % self._shape[number]:
            # Rows past the end repeat the last: their accumulators are never stored.
            row = smaller(row, rows - (1 if operand.row_major else gemm.chunk))
        k = writer.let("k", (self._scheduler.first_k_tile(self._split, equal=True) + k_tile) * knobs["depth"] + k)
        row = writer.let("row", row)
        offset, valid = operand.locate(writer, self._batch, row, k)
        address = writer.array(operand.memory).address(offset)
        for second in self.operands[2:] if number else ():
            other = writer.array(second.memory).address(second.locate(writer, self._batch, row, k)[0])
            address = select(product > 0, other, address)
        whole = self.k_tiles * knobs["depth"] * knobs["split"] == gemm.k
        return address, inside or writer.let("valid", both(valid, whole or k < gemm.k))

    def store(self, row: Index, column: Index, *products: Sequence[PrimExpr]) -> None:
        """Neighbours in a row of the tile, for each product. `column` is the first's, and a multiple of their count."""
        writer, gemm, (rows, columns), column = self.writer, self.gemm, self._shape, self._in_product(column)[1]
        count = aligned_run(len(products[0]), gemm.column_run) if gemm.row_major else 1
        row = writer.let("row", self._origin[0] + row)
        for first in range(0, len(products[0]), count):
            runs = [each[first : first + count] for each in products]
            start = writer.let("column", self._origin[1] + column + first)
            inside = both(gemm.m % rows == 0 or row < gemm.m, gemm.n % columns == 0 or start < gemm.n)
            with writer.when(inside):
                offset = writer.let("offset", gemm.output_offset(self._batch, row, start))
                channel = writer.let("channel", gemm.channel(self._batch, start))
                if self._partial:
                    for product, run in enumerate(runs):
                        copy = self._split * gemm.products + product
                        store_run(writer, writer.array(self._partial), copy * gemm.work.output.size + offset, run)
                else:
                    store_results(writer, gemm.work, [each for run in runs for each in run], offset, channel)

    def _in_product(self, column: Index) -> tuple[Index, Index]:
        """The product that a column of the tile belongs to, and its column in that."""
        if self.gemm.products == 1:
            return 0, column
        run, within = divide(column, self.interleave)
        pair, product = divide(run, 2)
        return product, pair * self.interleave + within
