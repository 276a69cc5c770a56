"""Concatenation, gathering, extremes and pooling on a CPU."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import BYTES
from tilescout.ir.emitter import Value
from tilescout.ir.sizes import Extent
from tilescout.ir.vectors import splat
from tilescout.ops.flat import FlatWorkload
from tilescout.ops.movement import Append, Concat, Gather, Splice
from tilescout.ops.pooling import Extremes, Pool
from tilescout.schedules.cpu.matrix import along_row, fill_with
from tilescout.schedules.cpu.rows.family import ACCUMULATORS, ELEMENT_COST, fold
from tilescout.schedules.cpu.tasks import each_item_with, each_thread_count, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer, index, module
from tilescout.schedules.reduction import COMBINE, identity, in_runs, taps

Flat = TypeVar("Flat", bound=FlatWorkload)
# Takes each axis's name and extent, and gives the position of each item, shared among the threads.
Items = Callable[..., Iterator[list[Index]]]
# Elements whose least and greatest are found together: they stay in L1 between the two passes.
_EXTREMES_RUN = 4096


def _operations(work: FlatWorkload) -> Extent:
    # A copy reads only as much as it writes.
    read = 0 if isinstance(work, Concat | Gather) else work.inputs[0].size
    return ELEMENT_COST * (read + work.output.size)


class _CpuLoops(Family[Flat, Cpu]):
    target = "cpu"
    takes_ranges = True

    def knobs(self, work: Flat, target: Cpu) -> Ranges:
        return {"threads": range(1, target.threads + 1)}

    def default(self, work: Flat, target: Cpu) -> Knobs:
        return {"threads": useful_threads(target.threads, _operations(work))}

    def priority(self, work: Flat, target: Cpu) -> float:
        return 1

    def schedule(self, work: Flat, target: Cpu, knobs: Knobs) -> Program:
        def items(**extents: int) -> Iterator[list[Index]]:
            for threads in each_thread_count(writer, knobs["threads"], _operations(work)):
                yield from (position for position, _ in each_item_with(writer, threads, lambda: None, **extents))

        writer = Writer()
        self.write(writer, work, target.lanes, items, list(map(writer.parameter, (*work.inputs, work.output))))
        return Program(module(main=writer), {"scratch_bytes": writer.scratch_bytes})

    @abstractmethod
    def write(self, writer: Writer, work: Flat, lanes: int, items: Items, arrays: list[Array]) -> None: ...


@register
class CpuConcat(_CpuLoops[Concat]):
    name = op = "concat"

    def write(self, writer: Writer, work: Concat, lanes: int, items: Items, arrays: list[Array]) -> None:
        (*inputs, out), total = arrays, sum(work.widths)
        for (row,) in items(row=work.rows):
            for number, (source, width) in enumerate(zip(inputs, work.widths, strict=True)):
                _copy(writer, source, row * width, out, row * total + sum(work.widths[:number]), width, lanes)


@register
class CpuAppend(_CpuLoops[Append]):
    name = op = "append"

    def default(self, work: Append, target: Cpu) -> Knobs:
        # Most calls append one token, which is less work than waking a thread.
        return {"threads": 1}

    def write(self, writer: Writer, work: Append, lanes: int, items: Items, arrays: list[Array]) -> None:
        x, out = arrays
        for (row,) in items(row=work.rows):
            _copy(writer, x, row * work.width, out, row * work.pitch + work.start, work.width, lanes)


@register
class CpuSplice(_CpuLoops[Splice]):
    name = op = "splice"

    def default(self, work: Splice, target: Cpu) -> Knobs:
        return {"threads": 1} if work.past is None else super().default(work, target)

    def write(self, writer: Writer, work: Splice, lanes: int, items: Items, arrays: list[Array]) -> None:
        (*past, x, starts, out), width = arrays, work.count * work.entry
        for sequence, head in items(sequence=work.sequences, head=work.heads):
            row, start = sequence * work.heads + head, writer.let("start", work.start(starts.load(sequence)))
            origin = writer.let("origin", row * (work.capacity * work.entry))
            if work.past is not None:
                _copy(writer, past[0], row * (work.past * work.entry), out, origin, start, lanes)
            _copy(writer, x, row * width, out, origin + start, width, lanes)
            rest = writer.let("rest", index(work.length * work.entry - width) - start)
            fill_with(writer, out, origin + start + width, rest, out.zeros(1), lanes)


@register
class CpuGather(_CpuLoops[Gather]):
    name = op = "gather"

    def write(self, writer: Writer, work: Gather, lanes: int, items: Items, arrays: list[Array]) -> None:
        x, indices, out = arrays
        for outer, pick in items(outer=work.outer, pick=work.count):
            start = writer.let("start", (outer * work.extent + work.clamped(indices.load(pick))) * work.inner)
            _copy(writer, x, start, out, (outer * work.count + pick) * work.inner, work.inner, lanes)


@register
class CpuExtremes(_CpuLoops[Extremes]):
    name = op = "extremes"

    def write(self, writer: Writer, work: Extremes, lanes: int, items: Items, arrays: list[Array]) -> None:
        (x, out), runs = arrays, ceil_div(work.size, _EXTREMES_RUN)
        found = writer.scratch("found", 2 * runs)

        def extreme(kind: str, array: Array, start: Index, length: int) -> Value:
            return fold(writer, kind, length, lanes, lambda column, count: array.load(start + column, count))

        for (run,) in items(run=runs):
            for length in writer.any_lengths(run, work.size, _EXTREMES_RUN):
                for side, kind in enumerate(work.kinds):
                    found.store(side * runs + run, extreme(kind, x, run * _EXTREMES_RUN, length))
        for side, kind in enumerate(work.kinds):
            out.store(side, COMBINE[kind](extreme(kind, found, side * runs, runs), splat(0.0, 1)))


@register
class CpuPool(_CpuLoops[Pool]):
    name = op = "pool"

    def write(self, writer: Writer, work: Pool, lanes: int, items: Items, arrays: list[Array]) -> None:
        (height, width), (out_height, out_width), channels = work.size, work.out_size, work.channels
        lanes *= 4 if work.dtype in BYTES else 1
        (x, out), start_value = arrays, identity(work.kind, work.dtype, lanes)

        def window(pixel: list[Index], vectors: list[tuple[Index, int]], first: Index, count: int) -> list[Value]:
            image, row, column = pixel
            accumulators = [writer.variable("accumulator", start_value) for _ in vectors]
            for tap_row, tap_column in taps(writer, work, first, count):
                y, z = index(work.source(0, row, tap_row)), index(work.source(1, column, tap_column))
                with writer.when(tirx.all(y >= 0, y < height, z >= 0, z < width)):
                    offset = writer.let("offset", ((image * height + y) * width + z) * channels)
                    for accumulator, (channel, valid) in zip(accumulators, vectors, strict=True):
                        accumulator.set(COMBINE[work.kind](accumulator.value, x.load(offset + channel, lanes, valid)))
            return [each.value for each in accumulators]

        for image, row, column in items(image=work.images, row=out_height, column=out_width):
            pixel = (image * out_height + row) * out_width + column
            for first, count in writer.pieces("channel", channels, ACCUMULATORS * lanes):
                vectors = [(first + start, min(lanes, count - start)) for start in range(0, count, lanes)]
                run, zeros = partial(window, [image, row, column], vectors), [start_value] * len(vectors)
                totals = in_runs(writer, work.kind, math.prod(work.kernel), run, zeros)
                for total, (channel, valid) in zip(totals, vectors, strict=True):
                    out.store(pixel * channels + channel, total, valid)


def _copy(writer: Writer, source: Array, start: Index, out: Array, offset: Index, length: int, lanes: int) -> None:
    along_row(writer, length, lanes, lambda step, count: out.store(offset + step, source.load(start + step, count)))
