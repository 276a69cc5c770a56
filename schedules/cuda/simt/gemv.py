"""A few rows times a matrix whose rows are no multiple of 16 bytes.

The GEMM families would first copy such an operand, which takes longer than the product. This reads it once, an element
to a lane.
"""

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.ptx import transfers
from tilescout.intrinsics.ptx.arithmetic import across_lanes, widen
from tilescout.ir.builder import Index, both, ceil_div, equal, smaller
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.sizes import highest
from tilescout.ir.vectors import PrimExpr
from tilescout.ops import Matmul
from tilescout.schedules.cuda.common.epilogue import store_results, write_reduction
from tilescout.schedules.cuda.common.vectors import load_element, per_chunk, store_run
from tilescout.schedules.cuda.common.writer import Call

_MOST_ROWS = 16
_WARPS = 8
# A lane's columns, and its values of k whose loads are under way together.
_COLUMNS, _DEPTH = 4, 8
_RESIDENT = 4
_LAUNCH_SECONDS, _REDUCTION_SECONDS = 5.5e-6, 1.5e-6


@register
class Gemv(Family[Matmul, Cuda]):
    """A warp's lanes lie along the rows of `b` as it is stored. `split` blocks share each column's k."""

    name = "gemv"
    op = "matmul"
    other_ops = ("einsum",)
    target = "cuda"
    takes_ranges = True

    def knobs(self, work: Matmul, target: Cuda) -> Ranges:
        if not (work.dtype in FLOATS and work.weight_dtype in FLOATS and work.products == 1):
            raise ScheduleError("it is for one product of 16-bit or 32-bit floats.")
        if work.m > _MOST_ROWS or not work.flops:
            raise ScheduleError(f"it is for 1 to {_MOST_ROWS} rows.")
        if (work.k if work.trans_b else work.n) % per_chunk(work.weight_dtype) == work.k % per_chunk(work.dtype) == 0:
            raise ScheduleError("the operands are aligned, which suits the GEMM families.")
        steps = ceil_div(work.k, _DEPTH * _shape(work)[1])
        return {"split": [each for each in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64) if each <= steps]}

    def default(self, work: Matmul, target: Cuda) -> Knobs:
        points = [{"split": each} for each in self.knobs(work, target)["split"]]
        return min(points, key=lambda knobs: self.estimate(work, target, knobs))

    def estimate(self, work: Matmul, target: Cuda, knobs: Knobs) -> float:
        """Each step waits once for memory, and each element takes a few instructions."""
        (columns, lanes), split = _shape(work), knobs["split"]
        blocks = work.batches * ceil_div(work.n, columns) * split / target.multiprocessors
        steps = ceil_div(ceil_div(work.k, split), _DEPTH * lanes)
        issuing = -(-blocks // 1) * steps * _WARPS * _DEPTH * (_COLUMNS * (work.m + 3) + 3 * work.m) / 3
        waiting = -(-blocks // _RESIDENT) * steps * 1500
        moving = 1.4 * work.bytes / target.bytes_per_second * target.hertz
        clocks = (issuing**3 + waiting**3 + moving**3) ** (1 / 3)
        return _LAUNCH_SECONDS + clocks / target.hertz + (split > 1) * _REDUCTION_SECONDS * (1 + split / 32)

    def priority(self, work: Matmul, target: Cuda) -> float:
        """As wgmma's, so that the faster is first."""
        return 5 + work.bytes / target.bytes_per_second / self.estimate(work, target, self.default(work, target))

    def schedule(self, work: Matmul, target: Cuda, knobs: Knobs) -> Program:
        call, split = Call(work), knobs["split"]
        partial = call.workspace("partial", split * work.output.size) if split > 1 else None
        _Block(call, work, split, partial).write()
        if partial:
            write_reduction(call, work, partial, split, overlaps=target.capability >= 90)
        return call.program()


def _shape(work: Matmul) -> tuple[int, int]:
    """A block's columns, and its threads that share each column's k."""
    return (_WARPS * _COLUMNS, WARP) if work.trans_b else (WARP * _COLUMNS, _WARPS)


class _Block:
    def __init__(self, call: Call, work: Matmul, split: int, partial: str | None) -> None:
        self._work, self._partial, (self._width, self._sharers) = work, partial, _shape(work)
        # Of a range of sizes, the rows past a call's last repeat it.
        self._rows = highest(work.m)
        sizes = work.batches, split, ceil_div(work.n, self._width)
        self._writer = writer = call.kernel(
            "gemv", sizes[0] * sizes[1] * sizes[2], _WARPS * WARP, max(1, _RESIDENT - self._rows // 3)
        )
        self._batch, self._split, tile = writer.unflatten(writer.block[0], *sizes)
        warp, lane = writer.unflatten(writer.thread, _WARPS, WARP)
        self._own_column, self._own_k = (warp, lane) if work.trans_b else (lane, warp)
        self._left = writer.let("left", tile * self._width)
        self._steps = ceil_div(work.k, split * _DEPTH * self._sharers)
        self._sums = writer.registers("sums", self._rows * _COLUMNS, fill=0)

    def write(self) -> None:
        writer, length = self._writer, _DEPTH * self._sharers
        for step in writer.loop("step", self._steps):
            start = writer.let("start", (self._split * self._steps + step) * length)
            with writer.when(start < self._work.k):
                for whole in writer.cases(start + length <= self._work.k):
                    self._multiply(writer.let("k", start + self._own_k), whole)
        (self._add_lanes if self._work.trans_b else self._add_warps)()

    def _column(self, number: Index) -> Index:
        """One of this thread's, within the block."""
        return self._own_column + number * (self._width // _COLUMNS)

    def _multiply(self, first: Index, whole: bool) -> None:
        work, writer = self._work, self._writer

        def load(number: int, row: Index, column: Index, k: Index) -> PrimExpr:
            array, offset = (
                writer.array(work.inputs[number].name),
                work.layouts[number].offset(self._batch, row, column),
            )
            if number and whole:
                return writer.let(
                    "value", widen(transfers.load_once(array.address(offset), array.stored_as), array.dtype)
                )
            return writer.let("value", load_element(array, offset, whole or k < work.k))

        columns = [
            writer.let("column", smaller(self._left + self._column(each), work.n - 1)) for each in range(_COLUMNS)
        ]
        terms = [first + each * self._sharers for each in range(_DEPTH)]
        weights = [[load(1, k, column, k) for column in columns] for k in terms]
        for k, values in zip(terms, weights, strict=True):
            for row in range(self._rows):
                factor = load(0, smaller(row, work.m - 1), k, k)
                for each, value in enumerate(values):
                    self._sums[row * _COLUMNS + each] += factor * value

    def _add_lanes(self) -> None:
        """Each lane then keeps one of every 32 of the warp's sums."""
        writer = self._writer
        for first in range(0, len(self._sums), WARP):
            kept = writer.variable("kept", 0.0)
            for number, each in enumerate(self._sums[first : first + WARP]):
                total = across_lanes(writer.let, each, lambda one, other: one + other, WARP)
                with writer.when(equal(self._own_k, number)):
                    kept.set(total)
            row, number = writer.unflatten(first + self._own_k, _MOST_ROWS, _COLUMNS)
            self._store(row, self._column(number), kept.value)

    def _add_warps(self) -> None:
        writer, count = self._writer, self._rows * self._width
        shared = writer.shared(4 * _WARPS * count)
        for number, each in enumerate(self._sums):
            place = self._own_k * count + number // _COLUMNS * self._width + self._column(number % _COLUMNS)
            writer.evaluate(transfers.store("shared", shared + 4 * place, [each]))
        writer.synchronise()
        for first in range(0, count, writer.threads):
            parts, place = writer.registers("parts", _WARPS), writer.let("place", first + writer.thread)
            with writer.when(place < count):
                for warp in range(_WARPS):
                    writer.evaluate(transfers.load("shared", [parts[warp]], shared + 4 * (warp * count + place)))
                row, column = writer.unflatten(place, self._rows, self._width)
                self._store(row, column, sum(parts[1:], parts[0]))

    def _store(self, row: Index, column: Index, total: PrimExpr) -> None:
        work, writer, column = self._work, self._writer, self._writer.let("column", self._left + column)
        with writer.when(both(row < work.m, column < work.n)):
            offset = writer.let("offset", work.out_layout.offset(self._batch, row, column))
            if self._partial:
                store_run(writer, writer.array(self._partial), self._split * work.output.size + offset, [total])
            else:
                store_results(writer, work, [total], offset, column % work.output.shape[-1])
