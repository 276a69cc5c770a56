"""RNN, GRU and LSTM on a GPU: one launch, which loops over the steps."""

import itertools
import operator
from collections.abc import Iterator

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.ptx import cluster
from tilescout.intrinsics.ptx.arithmetic import CudaEmitter, across_lanes
from tilescout.ir.builder import Index, both, ceil_div, equal, select, smaller
from tilescout.ir.emitter import Value
from tilescout.ir.sizes import highest
from tilescout.ops.layers import PANEL
from tilescout.ops.recurrence import Recurrence
from tilescout.schedules.cuda.common.vectors import load_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter
from tilescout.schedules.recurrence import Cells, phases, state_size

# A warp takes this many units, which fill a sector of the weights, and each lane a run of them for a slice of the sum.
_WARP_UNITS, _RUN = 8, 4
_SLICES = WARP * _RUN // _WARP_UNITS
_MOST_WARPS, _LARGEST_CLUSTER = 16, 8
# Weights of this size stay in one multiprocessor's L1.
_CACHED_BYTES = 128 << 10


@register
class CudaRecurrence(Family[Recurrence, Cuda]):
    """A block takes `rows` sequences in one direction, or on Hopper a cluster of blocks shares their units.

    A barrier over more blocks than that could wait for one that has no place to run.
    """

    name = op = "recurrence"
    target = "cuda"
    takes_ranges = True

    def knobs(self, work: Recurrence, target: Cuda) -> Ranges:
        return {"cluster": [1, _LARGEST_CLUSTER] if target.capability >= 90 else [1], "rows": [1, 2, _SLICES // _RUN]}

    def default(self, work: Recurrence, target: Cuda) -> Knobs:
        large = 4 * work.gates * work.hidden * work.width > _CACHED_BYTES
        blocks = self.knobs(work, target)["cluster"][-1] if large else 1
        rows = ceil_div(blocks * work.directions * highest(work.sequences), target.multiprocessors)
        return {"cluster": blocks, "rows": rows}

    def priority(self, work: Recurrence, target: Cuda) -> float:
        return 1

    def schedule(self, work: Recurrence, target: Cuda, knobs: Knobs) -> Program:
        call, blocks, rows = Call(work), knobs["cluster"], knobs["rows"]
        call.workspace("state", state_size(work))
        strips, tasks = ceil_div(work.sequences, rows), work.width // _WARP_UNITS
        warps = min(_MOST_WARPS, ceil_div(tasks, blocks))
        writer = call.kernel(work.cell, work.directions * strips * blocks, warps * WARP, cluster=blocks)
        strip, direction, rank = writer.unflatten(writer.block[0], strips, work.directions, blocks)
        warp, part, run = writer.unflatten(writer.thread, warps, _SLICES, _WARP_UNITS // _RUN)
        emitter = CudaEmitter(lambda name, value: writer.variable(name, value).value, writer.let)
        cells = Cells(writer, emitter, work, direction, writer.array)
        # Once the sums are whole, each lane takes the gates of one unit of one sequence.
        row, within = writer.unflatten(part, _SLICES // _RUN, _RUN)
        sequence = writer.let("sequence", strip * rows + row)
        owns = both(row < rows, sequence < work.sequences)

        def each_run() -> Iterator[Index]:
            for task in writer.loop("task", tasks, rank * warps + warp, blocks * warps):
                yield writer.let("unit", task * _WARP_UNITS + run * _RUN)

        for unit in each_run():
            with writer.when(owns):
                cells.start(sequence, unit + within)
        for step in writer.loop("step", work.steps):
            for gates in phases(work):
                _synchronise(writer, blocks)
                sources = [
                    cells.source(gates, step, smaller(strip * rows + x, work.sequences - 1)) for x in range(rows)
                ]
                for unit in each_run():
                    products = _products(writer, cells, gates, sources, unit, part)
                    with writer.when(owns):
                        cells.finish(gates, step, sequence, unit + within, products)
        for unit in each_run():
            with writer.when(owns):
                cells.end(sequence, unit + within)
        return call.program()


def _synchronise(writer: KernelWriter, blocks: int) -> None:
    if blocks == 1:
        writer.synchronise()
    else:
        writer.evaluate(cluster.arrive(release=True))
        writer.evaluate(cluster.wait())


def _products(
    writer: KernelWriter, cells: Cells, gates: range, sources: list[Index], unit: Index, part: Index
) -> list[Value]:
    """For each gate, the product that this lane owns."""
    work, owned = cells.work, len(sources) * _RUN
    panel, column = writer.unflatten(unit, work.width // PANEL, PANEL)
    sums = [writer.registers("sums", owned, fill=0) for _ in gates]
    # Loads in flight hide the latency of L2.
    for term in writer.loop("term", work.hidden, part, _SLICES, unroll=4 if len(sources) < 4 else 2):
        states = [writer.let("state", writer.array("state").load(source + term)) for source in sources]
        for gate, own in zip(gates, sums, strict=True):
            start = cells.panel(panel, gate) + term * PANEL + column
            weights = load_run(writer, writer.array("weights"), start, _RUN, space="global.nc")
            for number, (state, weight) in enumerate(itertools.product(states, weights)):
                own[number] += state * weight
    results = [writer.variable("product", 0.0) for _ in gates]
    for result, own in zip(results, sums, strict=True):
        for number in writer.unrolled("number", owned):
            total = across_lanes(writer.let, own[number], operator.add, WARP, WARP // _SLICES)
            result.set(select(equal(part, number), total, result.value))
    return [each.value for each in results]
