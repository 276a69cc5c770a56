"""Layers that combine many elements: LayerNorm, Softmax, reductions and pooling."""

import math
from collections.abc import Callable, Iterator
from functools import partial

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu import elementary
from tilescout.intrinsics.cpu.vector import multiply_add, reduce_lanes
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import LOWEST_FLOAT32
from tilescout.ir.vectors import Expression, splat
from tilescout.ops.layers import Extremes, Layer, LayerNorm, Pool, Reduce, Softmax
from tilescout.schedules.cpu.matrix import along_row
from tilescout.schedules.cpu.rows.elementwise import ELEMENT_COST
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array, Writer, index
from tilescout.schedules.formula import maximum
from tilescout.schedules.reduction import COMBINE, RUN, accumulator_type, identity, in_runs, result_of, taps, term_of

# An addition takes four cycles, so this many separate sums keep a core busy.
_CHAINS = 4
# Elements whose least and greatest are found together: they stay in L1 between the two passes.
_EXTREMES_RUN = 4096


def write_layer_norm(
    writer: Writer, layer: LayerNorm, target: Cpu, x: Array, scale: Array, shift: Array, out: Array
) -> None:
    width, lanes = layer.width, target.lanes

    def normalise(start: Index) -> None:
        total = _fold(writer, "sum", width, lanes, lambda column, count: x.load(start + column, count))
        mean = writer.let("mean", total / float(width))

        def centred(column: Index, count: int) -> Expression:
            return writer.let("centred", x.load(start + column, count) - splat(mean, count))

        # A second pass, because the mean of squares less the square of the mean cancels far from zero.
        squares = _fold(writer, "sum", width, lanes, lambda column, count: (each := centred(column, count)) * each)
        factor = writer.let("factor", 1.0 / tirx.sqrt(squares / float(width) + layer.epsilon))

        def store(column: Index, count: int) -> None:
            normal = centred(column, count) * splat(factor, count)
            out.store(start + column, multiply_add(normal, scale.load(column, count), shift.load(column, count)))

        along_row(writer, width, lanes, store)

    for (row,) in _each(writer, layer, target, row=layer.rows):
        normalise(row * width)


def write_softmax(writer: Writer, layer: Softmax, target: Cpu, x: Array, out: Array) -> None:
    width, lanes = layer.width, target.lanes

    def normalise(start: Index) -> None:
        peak = _fold(writer, "max_number", width, lanes, lambda column, count: x.load(start + column, count))
        peak = writer.let("peak", tirx.max(peak, splat(LOWEST_FLOAT32, 1)))

        def weight(column: Index, count: int) -> Expression:
            below = (x.load(start + column, count) - splat(peak, count)) * splat(elementary.LOG2_E, count)
            value = writer.let("weight", elementary.exp2(writer.let, below))
            out.store(start + column, value)
            return value

        # The peak's own weight is 1, so a smaller sum means a row of nothing but -inf.
        factor = writer.let("factor", 1.0 / maximum(_fold(writer, "sum", width, lanes, weight), splat(1.0, 1)))
        for column, count in writer.pieces("column", width, lanes):
            out.store(start + column, out.load(start + column, lanes, count) * splat(factor, lanes), count)

    for (row,) in _each(writer, layer, target, row=layer.rows):
        normalise(row * width)


def write_reduce(writer: Writer, layer: Reduce, target: Cpu, x: Array, out: Array) -> None:
    kind, extent, inner, lanes, dtype = layer.kind, layer.extent, layer.inner, target.lanes, accumulator_type(layer)

    def along(start: Index) -> Expression:
        return _fold(writer, kind, extent, lanes, lambda at, count: term_of(layer, x.load(start + at, count)), dtype)

    def down(start: Index, valid: int, first: Index, count: int) -> list[Expression]:
        total = writer.variable("total", identity(kind, dtype, lanes))
        for step in writer.loop("step", count):
            element = x.load(start + (first + step) * inner, lanes, valid)
            total.set(COMBINE[kind](total.value, term_of(layer, element)))
        return [total.value]

    if inner == 1:
        for (row,) in _each(writer, layer, target, row=layer.outer):
            out.store(row, result_of(layer, along(row * extent)))
        return
    for outer, vector in _each(writer, layer, target, outer=layer.outer, vector=ceil_div(inner, lanes)):
        for valid in writer.lengths(vector, inner, lanes):
            fold = partial(down, outer * extent * inner + vector * lanes, valid)
            (total,) = in_runs(writer, writer.variable, kind, extent, fold, [identity(kind, dtype, lanes)])
            out.store(outer * inner + vector * lanes, result_of(layer, total), valid)


def write_extremes(writer: Writer, layer: Extremes, target: Cpu, x: Array, out: Array) -> None:
    runs, lanes = ceil_div(layer.size, _EXTREMES_RUN), target.lanes
    found = writer.scratch("found", 2 * runs)

    def extreme(kind: str, array: Array, start: Index, length: int) -> Expression:
        return _fold(writer, kind, length, lanes, lambda column, count: array.load(start + column, count))

    for (run,) in _each(writer, layer, target, run=runs):
        for length in writer.lengths(run, layer.size, _EXTREMES_RUN):
            for side, kind in enumerate(("min_number", "max_number")):
                found.store(side * runs + run, extreme(kind, x, run * _EXTREMES_RUN, length))
    for side, kind in enumerate(("min_number", "max_number")):
        out.store(side, COMBINE[kind](extreme(kind, found, side * runs, runs), splat(0.0, 1)))


def write_pool(writer: Writer, layer: Pool, target: Cpu, x: Array, out: Array) -> None:
    (height, width), (out_height, out_width), channels = layer.size, layer.out_size, layer.channels
    lanes, start_value = target.lanes, identity(layer.kind, layer.dtype, target.lanes)

    def window(pixel: list[Index], vectors: list[tuple[Index, int]], first: Index, count: int) -> list[Expression]:
        image, row, column = pixel
        totals = [writer.variable("total", start_value) for _ in vectors]
        for tap_row, tap_column in taps(writer, layer, first, count):
            y, z = index(layer.source(0, row, tap_row)), index(layer.source(1, column, tap_column))
            with writer.when(tirx.all(y >= 0, y < height, z >= 0, z < width)):
                place = writer.let("place", ((image * height + y) * width + z) * channels)
                for total, (channel, valid) in zip(totals, vectors, strict=True):
                    total.set(COMBINE[layer.kind](total.value, x.load(place + channel, lanes, valid)))
        return [total.value for total in totals]

    for image, row, column in _each(writer, layer, target, image=layer.images, row=out_height, column=out_width):
        pixel = (image * out_height + row) * out_width + column
        for first, count in writer.pieces("channel", channels, _CHAINS * lanes):
            vectors = [(first + start, min(lanes, count - start)) for start in range(0, count, lanes)]
            fold, zeros = partial(window, [image, row, column], vectors), [start_value] * len(vectors)
            totals = in_runs(writer, writer.variable, layer.kind, math.prod(layer.kernel), fold, zeros)
            for total, (channel, valid) in zip(totals, vectors, strict=True):
                out.store(pixel * channels + channel, total, valid)


def _each(writer: Writer, layer: Layer, target: Cpu, **extents: int) -> Iterator[list[Index]]:
    return each_item(writer, target.threads, ELEMENT_COST * sum(each.size for each in layer.operands), **extents)


def _fold(
    writer: Writer, kind: str, length: int, lanes: int, term: Callable[[Index, int], Expression], dtype: str = "float32"
) -> Expression:
    """Combine `term(column, count)` over a row, calling it exactly once for each column."""
    combine, start_value = COMBINE[kind], identity(kind, dtype)

    def fold(offset: Index, size: int) -> list[Expression]:
        chains = [writer.variable("chain", splat(start_value, lanes)) for _ in range(min(_CHAINS, size // lanes))]
        whole = size - size % lanes
        for first, count in writer.pieces("column", whole, _CHAINS * lanes):
            for chain, start in zip(chains, range(0, count, lanes), strict=False):
                chain.set(combine(chain.value, term(offset + first + start, lanes)))
        total = writer.variable("total", start_value)
        if chains:
            vector = chains[0].value
            for chain in chains[1:]:
                vector = writer.let("chains", combine(vector, chain.value))
            total.set(reduce_lanes(writer.let, vector, combine))
        for column in writer.loop("column", size, whole):
            total.set(combine(total.value, term(offset + column, 1)))
        return [total.value]

    (total,) = in_runs(writer, writer.variable, kind, length, fold, [start_value], RUN * _CHAINS * lanes)
    return writer.let(kind, total)
