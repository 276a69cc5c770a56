"""Concatenation, gathering, extremes and pooling on a GPU: a thread for each element, or a warp a run."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import TypeVar

from tvm import tirx

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.ptx import arithmetic, transfers
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import FLOATS
from tilescout.ir.emitter import Value
from tilescout.ir.vectors import constant, convert
from tilescout.ops.flat import FlatWorkload
from tilescout.ops.movement import Append, Concat, Gather, Indexed, Splice
from tilescout.ops.pooling import Extremes, Pool
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, per_chunk, store_run
from tilescout.schedules.cuda.common.writer import Call, Global, Items, KernelWriter, divide
from tilescout.schedules.reduction import COMBINE, identity, in_runs, taps

Flat = TypeVar("Flat", bound=FlatWorkload)
# Elements whose least and greatest one warp finds.
_EXTREMES_RUN = 1024


class CudaThreads(Family[Flat, Cuda]):
    target = "cuda"
    takes_ranges = True

    def knobs(self, work: Flat, target: Cuda) -> Ranges:
        return {"block": [128, 256, 512]}

    def default(self, work: Flat, target: Cuda) -> Knobs:
        return {"block": 256}

    def priority(self, work: Flat, target: Cuda) -> float:
        return 1

    def schedule(self, work: Flat, target: Cuda, knobs: Knobs) -> Program:
        def items(name: str, count: int, threads: int = 1) -> Iterator[tuple[KernelWriter, Index]]:
            writer = call.kernel(name, blocks=ceil_div(count * threads, block), threads=block)
            item = writer.let("item", writer.block[0] * (block // threads) + divide(writer.thread, threads)[0])
            with writer.when(item < count):
                yield writer, item

        call, block = Call(work), knobs["block"]
        self.write(call, work, items)
        return call.program()

    @abstractmethod
    def write(self, call: Call, work: Flat, items: Items) -> None: ...


@register
class CudaConcat(CudaThreads[Concat]):
    name = op = "concat"

    def write(self, call: Call, work: Concat, items: Items) -> None:
        total = sum(work.widths)
        for writer, offset in items("concat", work.rows * total):
            row, column = writer.unflatten(offset, work.rows, total)
            for number, width in enumerate(work.widths):
                source, inside = writer.array(f"x{number}"), constant(column - sum(work.widths[:number]))
                with writer.when(tirx.all(inside >= 0, inside < width)):
                    writer.array("out").store(offset, source.load(row * width + inside))


@register
class CudaAppend(CudaThreads[Append]):
    name = op = "append"

    def write(self, call: Call, work: Append, items: Items) -> None:
        for writer, offset in items("append", work.rows * work.width):
            row, column = writer.unflatten(offset, work.rows, work.width)
            writer.array("out").store(row * work.pitch + work.start + column, writer.array("x").load(offset))


@register
class CudaSplice(CudaThreads[Splice]):
    name = op = "splice"

    def write(self, call: Call, work: Splice, items: Items) -> None:
        rows, width, length = work.sequences * work.heads, work.count * work.entry, work.length * work.entry
        # In place, a thread for each new element, which also clears the few that follow them.
        threads = width if work.past is None else length
        for writer, item in items("splice", rows * threads):
            (row, own), out = writer.unflatten(item, rows, threads), writer.array("out")
            given = writer.let("given", writer.array("starts").load(divide(row, work.heads)[0]))
            start = writer.let("start", convert(work.start(given), "int32"))
            for at in writer.loop("column", length, start + own, threads) if work.past is None else [constant(own)]:
                offset = row * (work.capacity * work.entry) + at
                with writer.when(at >= start + width):
                    out.store(offset, 0)
                with writer.when(tirx.all(at >= start, at < start + width)):
                    out.store(offset, writer.array("x").load(row * width + (at - start)))
                if work.past is not None:
                    with writer.when(at < start):
                        out.store(offset, writer.array("past").load(row * (work.past * work.entry) + at))


@register
class CudaGather(CudaThreads[Gather]):
    name = op = "gather"

    def write(self, call: Call, work: Gather, items: Items) -> None:
        # A thread moves a whole chunk, if rows are made of them.
        run = chunk if aligned_run(chunk := per_chunk(work.dtype), work.inner) == chunk else 1
        for writer, item in items("gather", work.output.size // run):
            outer, pick, inner = writer.unflatten(item, work.outer, work.count, work.inner // run)
            source = (outer * work.extent + picked(writer, work, pick)) * work.inner + inner * run
            if run == 1:
                writer.array("out").store(item, writer.array("x").load(source))
            else:
                words = writer.registers("words", 4, "uint32")
                writer.evaluate(transfers.load("global", words[:], writer.array("x").address(source)))
                writer.evaluate(transfers.store("global", writer.array("out").address(item * run), words[:]))


@register
class CudaExtremes(CudaThreads[Extremes]):
    name = op = "extremes"

    def write(self, call: Call, work: Extremes, items: Items) -> None:
        runs = ceil_div(work.size, _EXTREMES_RUN)
        found = call.workspace("found", 2 * runs)
        for writer, run in items("extremes_runs", runs, WARP):
            length = tirx.min(work.size - run * _EXTREMES_RUN, _EXTREMES_RUN)
            for side, kind in enumerate(work.kinds):
                extreme = _by_warp(writer, kind, writer.array("x"), run * _EXTREMES_RUN, length)
                writer.array(found).store(side * runs + run, extreme)
        for writer, _ in items("extremes", 1, WARP):
            for side, kind in enumerate(work.kinds):
                extreme = _by_warp(writer, kind, writer.array(found), side * runs, runs)
                writer.array("out").store(side, COMBINE[kind](extreme, constant(0.0)))


@register
class CudaPool(CudaThreads[Pool]):
    name = op = "pool"

    def write(self, call: Call, work: Pool, items: Items) -> None:
        (height, width), floats = work.size, work.dtype in FLOATS
        # A thread takes the channels of one load.
        lanes = aligned_run(per_chunk(work.dtype), work.channels) if floats else 1
        starts = [identity(work.kind, "float32" if floats else work.dtype)] * lanes

        def window(writer: KernelWriter, position: list[Index], first: Index, count: int) -> list[Value]:
            (image, row, column, run), x = position, writer.array("x")
            accumulators = [writer.variable("accumulator", start) for start in starts]
            for tap_row, tap_column in taps(writer, work, first, count):
                y, z = constant(work.source(0, row, tap_row)), constant(work.source(1, column, tap_column))
                with writer.when(tirx.all(y >= 0, y < height, z >= 0, z < width)):
                    offset = ((image * height + y) * width + z) * work.channels + run * lanes
                    elements = load_run(writer, x, offset, lanes) if floats else [x.load(offset)]
                    for accumulator, element in zip(accumulators, elements, strict=True):
                        accumulator.set(COMBINE[work.kind](accumulator.value, writer.let("element", element)))
            return [each.value for each in accumulators]

        for writer, item in items("pool", work.output.size // lanes):
            position = writer.unflatten(item, work.images, *work.out_size, work.channels // lanes)
            totals = in_runs(writer, work.kind, math.prod(work.kernel), partial(window, writer, position), starts)
            if floats:
                store_run(writer, writer.array("out"), item * lanes, totals)
            else:
                writer.array("out").store(item, totals[0])


def picked(writer: KernelWriter, work: Indexed, pick: Index) -> Value:
    return convert(work.clamped(writer.let("given", writer.array("indices").load(pick))), "int32")


def _by_warp(writer: KernelWriter, kind: str, array: Global, start: Index, length: Index) -> Value:
    accumulator = writer.variable("accumulator", identity(kind))
    for column in writer.loop("column", length, divide(writer.thread, WARP)[1], WARP, unroll=4):
        accumulator.set(COMBINE[kind](accumulator.value, writer.let("term", array.load(start + column))))
    return arithmetic.across_lanes(writer.let, accumulator.value, COMBINE[kind], WARP)
