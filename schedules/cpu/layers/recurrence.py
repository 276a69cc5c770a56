"""RNN, GRU and LSTM on a CPU: a loop over the steps, in which each panel of units takes its products and its gates."""

from collections.abc import Iterator

from tilescout.backends.cpu.target import Cpu
from tilescout.family import register
from tilescout.intrinsics.cpu.elementary import CpuEmitter
from tilescout.ir.builder import Index, ceil_div, select, smaller
from tilescout.ir.sizes import highest, maximum
from tilescout.ops.layers import PANEL
from tilescout.ops.recurrence import Recurrence
from tilescout.schedules.cpu.gemm.micro_kernel import micro_kernel
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, TileSpace
from tilescout.schedules.cpu.layers.family import CpuLayer
from tilescout.schedules.cpu.matrix import Matrix
from tilescout.schedules.cpu.tasks import each_task, each_thread_count, share, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer, index
from tilescout.schedules.recurrence import Cells, phases, state_size

# The sequences in a register tile. More would gain little, and a ranged batch has code for every height.
_MOST_ROWS = 6


@register
class CpuRecurrence(CpuLayer[Recurrence]):
    """Two threads take a direction each and never wait, if a core's cache holds its weights. Otherwise threads share
    the panels of every step, so that each has a part of the weights in its own.
    """

    name = op = "recurrence"

    def write(self, writer: Writer, work: Recurrence, target: Cpu, arrays: dict[str, Array]) -> None:
        arrays = arrays | {"state": writer.scratch("state", state_size(work))}
        panels, emitter = (
            work.width // PANEL,
            CpuEmitter(lambda name, value: writer.variable(name, value).value, writer.let),
        )
        weights = work.gates * work.hidden * work.width
        # A few sequences take as long as the weights take to load.
        operations = 2 * maximum(work.sequences, 2) * weights
        sharing, apart = min(useful_threads(target.threads, operations), panels), 1
        if sharing <= 2 and 4 * weights <= target.l2_bytes:
            apart = min(work.directions, useful_threads(target.threads, operations * work.steps))
        for direction in each_task(writer, work.directions, apart):
            cells = Cells(writer, emitter, work, direction, arrays.__getitem__, target.lanes)
            for sequence, unit in _each_vector(writer, work, target):
                cells.start(sequence, unit)
            for threads in each_thread_count(writer, 1 if apart > 1 else sharing, operations):
                _steps(writer, cells, target, threads)
            for sequence, unit in _each_vector(writer, work, target):
                cells.end(sequence, unit)


def _steps(writer: Writer, cells: Cells, target: Cpu, threads: int) -> None:
    for step in writer.loop("step", cells.work.steps):
        for gates in phases(cells.work):
            for thread in writer.parallel("thread", threads) if threads > 1 else [0]:
                first, stop = share(cells.work.width // PANEL, threads, thread)
                for turn in writer.loop("turn", stop, first):
                    # To and fro, so that a step starts on the weights that the cache still holds.
                    panel = select(step % 2 > 0, index(first + stop - 1) - turn, index(turn))
                    _panel(writer, cells, target, gates, step, writer.let("panel", panel))


def _each_vector(writer: Writer, work: Recurrence, target: Cpu) -> Iterator[tuple[Index, Index]]:
    for sequence in writer.loop("sequence", work.sequences):
        for vector in writer.loop("vector", work.width // target.lanes):
            yield sequence, vector * target.lanes


def _panel(writer: Writer, cells: Cells, target: Cpu, gates: range, step: Index, panel: Index) -> None:
    work, lanes, vectors = cells.work, target.lanes, PANEL // target.lanes

    def fits(rows: int, products: int) -> bool:
        return TileSpace(target, rows, PANEL, products=products).registers(rows, vectors) <= target.registers

    most = max(rows for rows in range(1, _MOST_ROWS + 1) if fits(rows, 1))
    height = ceil_div(highest(work.sequences), ceil_div(highest(work.sequences), most))
    sums = writer.registers("sums", height * len(gates) * vectors, f"float32x{lanes}")
    weights = [Matrix(cells.array("weights"), cells.panel(panel, gate), PANEL) for gate in gates]
    for strip in writer.loop("strip", ceil_div(work.sequences, height)):
        state = Matrix(cells.array("state"), cells.source(gates, step, strip * height), work.width)
        for rows in writer.lengths(strip, work.sequences, height):
            # With few rows, several gates at once keep the multiply-add units busy.
            together = max(count for count in range(1, len(gates) + 1) if fits(rows, count))
            together = ceil_div(len(gates), ceil_div(len(gates), together))
            for first in range(0, len(gates), together):
                own = weights[first : first + together]
                tile = RegisterTile(writer, lanes, rows, PANEL, products=len(own))
                micro_kernel(writer, tile, state.rows(writer, rows), own, work.hidden, {"unroll": 2})
                for row, vector in tile.indices():
                    sums[(row * len(gates) + first) * vectors + vector] = tile[row, vector]
        for row in writer.loop("row", smaller(height, work.sequences - strip * height)):
            for vector in writer.loop("vector", vectors):
                products = [sums[(row * len(gates) + gate) * vectors + vector] for gate in range(len(gates))]
                cells.finish(gates, step, strip * height + row, panel * PANEL + vector * lanes, products)
