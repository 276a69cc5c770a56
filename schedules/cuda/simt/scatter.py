"""Scattering on a GPU. Each row first learns which updates are its own, and then every element is written once."""

from collections.abc import Callable, Iterator

from tvm import tirx

from tilescout.family import register
from tilescout.ir.builder import Index
from tilescout.ir.vectors import constant
from tilescout.ops.movement import Scatter
from tilescout.schedules.cuda.common.writer import Call, Items, KernelWriter
from tilescout.schedules.cuda.simt.merge_sort import sort_rows
from tilescout.schedules.cuda.simt.small_families import CudaThreads, picked
from tilescout.schedules.reduction import COMBINE

# Gives the numbers of a row's updates, in order.
_Picks = Callable[[KernelWriter, Index], Iterator[Index]]


@register
class CudaScatter(CudaThreads[Scatter]):
    name = op = "scatter"

    def write(self, call: Call, work: Scatter, items: Items) -> None:
        picks = (_every_update if work.kind else _last_update)(call, work, items)
        for writer, offset in items("scatter", work.output.size):
            (outer, row, column), out = (
                writer.unflatten(offset, work.outer, work.extent, work.inner),
                writer.array("out"),
            )
            value = writer.variable(
                "value", constant(0, out.stored_as) if work.into_zeros else writer.array("x").load(offset)
            )
            for pick in picks(writer, row):
                update = writer.let(
                    "update", writer.array("updates").load((outer * work.count + pick) * work.inner + column)
                )
                value.set(COMBINE[work.kind](value.value, update) if work.kind else update)
            out.store(offset, value.value)


def _last_update(call: Call, work: Scatter, items: Items) -> _Picks:
    lasts = call.workspace("lasts", work.extent, "int32")
    for writer, row in items("clear", work.extent):
        writer.array(lasts).store(row, -1)
    for writer, pick in items("claim", work.count):
        address = writer.array(lasts).address(picked(writer, work, pick))
        writer.ptx("red.global.max.s32 [$address], $pick;", address=address, pick=pick)

    def picks(writer: KernelWriter, row: Index) -> Iterator[Index]:
        last = writer.let("last", writer.array(lasts).load(row))
        with writer.when(last >= 0):
            yield last

    return picks


def _every_update(call: Call, work: Scatter, items: Items) -> _Picks:
    """Sorted by their rows, the updates of each are one run."""
    ends = call.workspace("ends", 2 * work.extent, "int32")
    for writer, item in items("clear", 2 * work.extent):
        writer.array(ends).store(item, 0)
    runs = sort_rows(
        call, items, (1, work.count), work.count, "int32", lambda writer, pick: -picked(writer, work, pick)
    )
    for writer, place in items("bound", work.count):
        keys = writer.array(runs.keys)
        own = writer.let("own", keys.load(place))
        for side, other in enumerate((constant(place - 1), constant(place + 1))):
            with writer.when(tirx.NE(keys.load(other, tirx.all(other >= 0, other < work.count), otherwise=1), own)):
                writer.array(ends).store(side - 2 * own, place + side)

    def picks(writer: KernelWriter, row: Index) -> Iterator[Index]:
        for place in writer.loop("place", writer.array(ends).load(2 * row + 1), writer.array(ends).load(2 * row)):
            yield writer.let("pick", writer.array(runs.columns).load(place))

    return picks
