"""Matmul as dot products, with vectors along k: for a thin result whose two operands both run along k in memory."""

import operator

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.vector import multiply_add, reduce_lanes
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.sizes import highest, lowest
from tilescout.ir.vectors import splat
from tilescout.ops import Matmul
from tilescout.ops.matrix_layout import MatrixLayout
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.packed import channel_of, gemm_of
from tilescout.schedules.cpu.gemm.register_tile import TileSpace
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.tasks import each_task, share
from tilescout.schedules.cpu.writer import Array, Writer

_THIN = 16
# A b this narrow is worth transposing first.
_FEW_COLUMNS = 4


def _runs_along_k(b: MatrixLayout) -> bool:
    return b.transposed.is_row_major


def _along_k(writer: Writer, b: Array, layout: MatrixLayout) -> tuple[Array, MatrixLayout]:
    """A weight as n by k with dense rows, which may take a copy."""
    if _runs_along_k(layout):
        return b, layout.transposed
    batches, k, n = layout.shape
    copy = writer.scratch("b_transposed", batches * n * k, b.dtype)
    for batch in writer.loop("batch", batches):
        source = Matrix.of(b, layout, batch)
        for k_index in writer.loop("term", k):
            for column in range(n):
                copy.store((batch * n + column) * k + k_index, b.load(source.offset(k_index, column)))
    return copy, MatrixLayout.dense(batches, n, k)


@register
class DotMatmul(Family[Matmul, Cpu]):
    name = "dot"
    op = "matmul"
    other_ops = ("einsum",)
    target = "cpu"
    takes_ranges = True

    def knobs(self, work: Matmul, target: Cpu) -> Ranges:
        if work.quantised:
            raise ScheduleError("it is for floats.")
        if min(work.m, work.n) > _THIN:
            raise ScheduleError(f"it is for m or n up to {_THIN}.")
        if not (work.trans_b or work.n <= _FEW_COLUMNS):
            raise ScheduleError(f"it needs trans_b=1, or n up to {_FEW_COLUMNS}.")
        a, *weights = work.layouts
        if not (a.is_row_major and all(each.is_strided for each in weights)):
            raise ScheduleError("it needs an a that runs along k, and one stride for each side of b.")
        if work.n > _FEW_COLUMNS and not all(map(_runs_along_k, weights)):
            raise ScheduleError("it needs a b that runs along k.")
        return {
            "rows": range(1, min(max(work.m, 1), 8) + 1),
            "columns": range(1, min(max(work.n, 1), 8) + 1),
            "tasks_per_thread": [1, 4, 16],
        }

    def default(self, work: Matmul, target: Cpu) -> Knobs:
        thin = max(1, min(work.m, work.n, 3 if target.registers < 32 else 4))
        other = 4 if thin > 1 else 8
        rows, columns = (thin, other) if work.m <= work.n else (other, thin)
        return {"rows": rows, "columns": columns, "tasks_per_thread": 4}

    def check(self, work: Matmul, target: Cpu, knobs: Knobs) -> None:
        TileSpace(target, work.m, work.n).check({"rows": knobs["rows"], "vectors": knobs["columns"]})

    def priority(self, work: Matmul, target: Cpu) -> float:
        wins = work.n <= _FEW_COLUMNS or (work.m <= 8 and not work.const_b)
        return 3 if wins and work.k >= 2 * target.lanes else 0.5

    def schedule(self, work: Matmul, target: Cpu, knobs: Knobs) -> Program:
        frame = Frame(work)
        writer = frame.writer
        weights = [_along_k(writer, *each) for each in zip(frame.all_weights, work.layouts[1:], strict=True)]
        counts = [ceil_div(work.m, knobs["rows"]), ceil_div(work.n, knobs["columns"])]
        # The long side is the outer loop, so that it is read once.
        long = int(work.n >= highest(work.m))
        threads = gemm_of(work, target).threads
        parts = max(
            1, min(highest(counts[long]), ceil_div(threads * knobs["tasks_per_thread"], max(lowest(work.batches), 1)))
        )
        for task in each_task(writer, work.batches * parts, threads):
            batch, part = writer.unflatten(task, batch=work.batches, part=parts)
            start, stop = share(counts[long], parts, part)
            for outer in writer.loop("outer", stop, start):
                for inner in writer.loop("inner", counts[1 - long]):
                    down, across = (inner, outer) if long else (outer, inner)
                    row, column = down * knobs["rows"], across * knobs["columns"]
                    a_rows = Matrix.of(frame.activations, work.layouts[0], batch).at(row, 0)
                    b_rows = [
                        Matrix(b, layout.offset(batch, column, 0), layout.rows[0].stride) for b, layout in weights
                    ]
                    for rows in writer.lengths(down, work.m, knobs["rows"]):
                        for columns in writer.lengths(across, work.n, knobs["columns"]):
                            dots = [self._dots(frame, a_rows, each, rows, columns, target.lanes) for each in b_rows]
                            for i, j in dots[0]:
                                offset = work.out_layout.offset(batch, row + i, column + j)
                                sums = [each[i, j] for each in dots]
                                frame.epilogue.store_products(sums, offset, channel_of(work, column + j), None)
        return frame.program()

    @staticmethod
    def _dots(
        frame: Frame, a_rows: Matrix, b_rows: Matrix, rows: int, columns: int, lanes: int
    ) -> dict[tuple[int, int], Index]:
        writer = frame.writer
        zero = splat(0.0, lanes)
        accumulators = {(i, j): writer.variable("accumulator", zero) for i in range(rows) for j in range(columns)}
        for k_index, valid in writer.pieces("term", frame.work.terms, lanes):
            # LLVM merges the repeated loads, and keeps each where it is first needed.
            for i, j in sorted(accumulators, key=lambda pair: pair if rows >= columns else pair[::-1]):
                factors = a_rows.floats(i, k_index, lanes, valid), b_rows.floats(j, k_index, lanes, valid)
                accumulators[i, j].set(multiply_add(*factors, accumulators[i, j].value))
        return {pair: reduce_lanes(writer.let, each.value, operator.add) for pair, each in accumulators.items()}
