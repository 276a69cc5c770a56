"""Scattering on a CPU. A thread owns a part of the result, so updates to one place keep their order."""

from functools import partial

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.family import register
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.sizes import highest, lowest
from tilescout.ops.movement import Scatter
from tilescout.schedules.cpu.layers.family import CpuLayer
from tilescout.schedules.cpu.matrix import along_row, fill_with
from tilescout.schedules.cpu.tasks import each_item_with, share, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer, index
from tilescout.schedules.reduction import COMBINE

# About the operations that writing an element takes, and that passing over another thread's index does.
_ELEMENT_COST, _INDEX_COST = 4, 32


@register
class CpuScatter(CpuLayer[Scatter]):
    name = op = "scatter"

    def write(self, writer: Writer, work: Scatter, target: Cpu, arrays: dict[str, Array]) -> None:
        out, updates, lanes, inner = arrays["out"], arrays["updates"], target.lanes, work.inner
        operations = _ELEMENT_COST * (work.output.size + work.inputs[-1].size)
        threads = useful_threads(target.threads, operations)
        # Every part of the rows reads all the indices.
        divides = highest(operations) > _INDEX_COST * highest(work.outer * work.count)
        parts = ceil_div(threads, max(lowest(work.outer), 1)) if divides else 1

        def copy(source: Array, start: Index, to: Index, step: Index, count: int) -> None:
            out.store(to + step, source.load(start + step, count))

        for (outer, part), _ in each_item_with(writer, threads, lambda: None, outer=work.outer, part=parts):
            first, stop = (writer.let("row", each) for each in share(work.extent, parts, part))
            start, length = writer.let("start", (outer * work.extent + first) * inner), (stop - first) * inner
            if work.into_zeros:
                fill_with(writer, out, start, length, out.zeros(1), lanes)
            else:
                along_row(writer, length, lanes, partial(copy, arrays["x"], start, start))
            for pick in writer.loop("pick", work.count):
                row = writer.let("row", work.clamped(arrays["indices"].load(pick)))
                with writer.when(parts == 1 or tirx.all(row >= index(first), row < index(stop))):
                    source = writer.let("source", (outer * work.count + pick) * inner)
                    to = writer.let("to", (row + outer * work.extent) * inner)
                    if work.kind is None:
                        along_row(writer, inner, lanes, partial(copy, updates, source, to))
                        continue
                    for count, begin, end in ((lanes, 0, inner // lanes), (1, inner // lanes * lanes, inner)):
                        for piece in writer.loop("piece", end, begin):
                            old, new = out.load(to + piece * count, count), updates.load(source + piece * count, count)
                            out.store(to + piece * count, COMBINE[work.kind](old, new))
