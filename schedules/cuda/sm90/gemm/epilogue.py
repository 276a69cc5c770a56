"""The epilogue of a wgmma GEMM: its operands are loaded in the accumulators' layout, and applied in registers."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tilescout.backends.cuda.target import WARP
from tilescout.intrinsics.ptx import wgmma
from tilescout.intrinsics.ptx.arithmetic import from_lane, same_bits, unpack
from tilescout.ir.builder import Index, Registers, ceil_div, equal, smaller
from tilescout.ir.dtypes import HALVES, working_type
from tilescout.ir.vectors import PrimExpr
from tilescout.ops.epilogue import EpilogueOperand
from tilescout.schedules.cuda.common.epilogue import apply_epilogue
from tilescout.schedules.cuda.common.vectors import load_element
from tilescout.schedules.cuda.common.writer import Global
from tilescout.schedules.cuda.sm90.gemm.config import TmaGemm
from tilescout.schedules.cuda.sm90.pairs import load_pair, prefetch
from tilescout.schedules.cuda.sm90.pipeline import Warpgroups


class Origin(NamedTuple):
    """The first element of a tile, or of a warp's 16 rows of it."""

    batch: Index
    row: Index
    column: Index


class WarpEpilogue:
    """For one warp's part of one tile. It is made before the mainloop, so that its operands arrive in time."""

    def __init__(self, warpgroups: Warpgroups, gemm: TmaGemm, columns: int, origins: Sequence[Origin]) -> None:
        self._writer, self._lane, self._gemm, self._columns = warpgroups.writer, warpgroups.lane, gemm, columns
        array, self._origins = self._writer.array, origins
        self._by_column = {
            each.name: self._load_columns(array(each.name), origins[0].column) for each in gemm.paired_operands
        }
        self._by_row = {each.name: self._load_rows(each) for each in gemm.row_operands}
        self._spread = {each.name: self._load_spread(each) for each in gemm.spread_operands}
        for name in [each.name for each in gemm.late_operands if each.like_output and gemm.row_major]:
            for origin in origins:
                self._prefetch(array(name), origin)

    def apply(self, accumulators: Registers, slab: int) -> None:
        """The results take the place of the first product's accumulators."""
        writer, work, count, origin = self._writer, self._gemm.work, self._columns // 2, self._origins[slab]
        if work.epilogue.is_identity:
            return
        spread = {name: writer.registers("shuffled", 2, each.dtype) for name, each in self._spread.items()}
        for pair in writer.unrolled("pair", count // 2):
            for name, held in self._spread.items():
                # The upper row's pair and the lower row's have the same columns.
                with writer.when(equal(pair % 2, 0)):
                    for each in (0, 1):
                        lane = pair // 2 % 8 * 4 + (self._lane & 3)
                        spread[name][each] = from_lane(held[pair // 16 * 2 + each], lane)
            pairs = {name: unpack(row[pair // 2], writer.array(name).dtype) for name, row in self._by_column.items()}
            pairs |= {each.name: self._load_elements(each, origin, pair) for each in self._gemm.late_operands}
            pairs |= {name: [rows[2 * slab + pair % 2]] * 2 for name, rows in self._by_row.items()}
            pairs |= {name: each[:] for name, each in spread.items()}
            for each in (0, 1):
                values = {name: loaded[each] for name, loaded in pairs.items()}
                sums = [accumulators[pair * 2 + each + first] for first in range(0, len(accumulators), count)]
                result = apply_epilogue(writer, work, sums, values)
                accumulators[pair * 2 + each] = same_bits(result, accumulators.dtype)

    def _load_rows(self, operand: EpilogueOperand) -> Registers:
        """For this lane's two rows of each slab."""
        down = [wgmma.position(self._lane, register)[0] for register in (0, 2)]
        return self._load_early(operand, [(origin.row + each, 0) for origin in self._origins for each in down])

    def _load_spread(self, operand: EpilogueOperand) -> Registers:
        """Each lane holds two of every 64 columns, and hands them to the lanes that need them."""
        start, count = self._origins[0].column + 2 * self._lane, ceil_div(self._columns, 2 * WARP)
        return self._load_early(
            operand, [(0, start + run * 2 * WARP + each) for run in range(count) for each in (0, 1)]
        )

    def _load_early(self, operand: EpilogueOperand, places: Sequence[tuple[Index, Index]]) -> Registers:
        gemm, array = self._gemm, self._writer.array(operand.name)
        values = self._writer.registers(operand.name + "_values", len(places), working_type(array.dtype))
        for number, (row, column) in enumerate(places):
            inside = smaller(row, gemm.m - 1), smaller(column, gemm.n - 1)
            values[number] = load_element(array, gemm.operand_offset(operand, self._origins[0].batch, *inside))
        return values

    def _load_columns(self, array: Global, column: Index) -> Registers:
        """This lane's pairs of an operand of halves that has a value for each column."""
        writer, n = self._writer, self._gemm.n
        pairs = writer.registers("column_pairs", self._columns // 8, "uint32")
        start = writer.let("start", column + wgmma.position(self._lane, 0)[1])
        for pair in writer.unrolled("pair", len(pairs)):
            valid = [start + pair * 8 + each < n for each in (0, 1)]
            pairs[pair] = load_pair(array, start, pair * 8, valid, n % 2 == 0)
        return pairs

    def _prefetch(self, array: Global, origin: Origin) -> None:
        """Two lanes share each of the warp's rows."""
        output, line = self._gemm.output, wgmma.ROW_BYTES // array.itemsize
        for across in range(0, self._columns, 2 * line):
            row, column = origin.row + (self._lane & 15), origin.column + across + (self._lane >> 4) * line
            with self._writer.when(output.contains(row, column)):
                self._writer.evaluate(prefetch(array, output.offset(origin.batch, row, column)))

    def _load_elements(self, operand: EpilogueOperand, origin: Origin, pair: Index) -> list[PrimExpr]:
        """An operand's values for one of this lane's pairs of accumulators."""
        array = self._writer.array(operand.name)
        output, (down, across) = self._gemm.output, wgmma.position(self._lane, pair * 2)
        row, column = origin.row + down, origin.column + across
        valid = [output.contains(row, column + each) for each in (0, 1)]
        scattered = not output.row_major or self._gemm.column_run < output.columns
        if scattered or array.dtype not in HALVES or not operand.like_output:
            offset = output.offset if operand.like_output else partial(self._gemm.operand_offset, operand)
            return [load_element(array, offset(origin.batch, row, column + each), valid[each]) for each in (0, 1)]
        start = output.offset(origin.batch, row, origin.column + wgmma.position(self._lane, 0)[1])
        word = self._writer.let("word", load_pair(array, start, pair // 2 * 8, valid, output.columns % 2 == 0))
        return unpack(word, array.dtype)
