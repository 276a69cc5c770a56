"""A model's light layers on a GPU: a thread for each element, or a warp for each row. Memory bounds them all."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from tvm import tirx

from tilescout.intrinsics.ptx import arithmetic
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import HALVES, LOWEST_FLOAT32
from tilescout.ir.vectors import Expression, constant, constant_like, convert, element_type
from tilescout.ops import layers
from tilescout.schedules.cuda.common.writer import Call, Global, KernelWriter
from tilescout.schedules.formula import clamped, maximum
from tilescout.schedules.reduction import COMBINE, RUN, accumulator_type, identity, in_runs, result_of, taps, term_of

_THREADS = 256
_WARP = 32
# Elements whose least and greatest one warp finds.
_EXTREMES_RUN = 1024


def write_elementwise(call: Call, name: str, layer: layers.Elementwise) -> None:
    with _each_element(call, name, math.prod(layer.shape)) as (writer, place):
        position = _position(writer, place, layer.shape)
        names = [each.name for each in layer.operands]
        loaded = {
            name: _value(writer.array(name), access.place(position))
            for name, access in zip(names, layer.accesses, strict=False)
        }
        value = arithmetic.CudaEmitter(partial(_opaque, writer)).lower(layer.formula, loaded.__getitem__)
        out = writer.array("out")
        out.store(place, arithmetic.narrow(value, out.dtype) if out.dtype in HALVES else convert(value, out.stored_as))


def write_concat(call: Call, name: str, layer: layers.Concat) -> None:
    total = sum(layer.widths)
    with _each_element(call, name, layer.rows * total) as (writer, place):
        row, column = _position(writer, place, (layer.rows, total))
        for number, width in enumerate(layer.widths):
            source, inside = writer.array(f"x{number}"), column - sum(layer.widths[:number])
            with writer.when(tirx.all(constant(inside) >= 0, constant(inside) < width)):
                writer.array("out").store(place, source.load(row * width + inside))


def write_gather(call: Call, name: str, layer: layers.Gather) -> None:
    shape = (layer.outer, layer.count, layer.inner)
    with _each_element(call, name, math.prod(shape)) as (writer, place):
        outer, pick, inner = _position(writer, place, shape)
        row = _picked(writer, pick, layer.extent)
        writer.array("out").store(place, writer.array("x").load((outer * layer.extent + row) * layer.inner + inner))


def write_scatter(call: Call, name: str, layer: layers.Scatter) -> None:
    with _each_element(call, f"{name}_copy", layer.extent * layer.inner) as (writer, place):
        writer.array("out").store(place, writer.array("x").load(place))
    # Updates that combine may share an index, so one thread takes them all, in order, for each column.
    shape = (1 if layer.kind else layer.count, layer.inner)
    with _each_element(call, name, math.prod(shape)) as (writer, place):
        (own, column), out = _position(writer, place, shape), writer.array("out")
        for pick in writer.loop("pick", layer.count) if layer.kind else [own]:
            target = writer.let("target", _picked(writer, pick, layer.extent) * layer.inner + column)
            update = writer.array("updates").load(pick * layer.inner + column)
            out.store(target, COMBINE[layer.kind](out.load(target), update) if layer.kind else update)


def write_pool(call: Call, name: str, layer: layers.Pool) -> None:
    (height, width), shape = layer.size, (layer.images, *layer.out_size, layer.channels)
    start_value = identity(layer.kind, layer.dtype)

    def window(writer: KernelWriter, position: list[Index], first: Index, count: int) -> list[Expression]:
        image, row, column, channel = position
        total = writer.variable("total", start_value)
        for tap_row, tap_column in taps(writer, layer, first, count):
            y, z = constant(layer.source(0, row, tap_row)), constant(layer.source(1, column, tap_column))
            with writer.when(tirx.all(y >= 0, y < height, z >= 0, z < width)):
                element = writer.array("x").load(((image * height + y) * width + z) * layer.channels + channel)
                total.set(COMBINE[layer.kind](total.value, writer.let("element", element)))
        return [total.value]

    with _each_element(call, name, math.prod(shape)) as (writer, place):
        fold = partial(window, writer, _position(writer, place, shape))
        (total,) = in_runs(writer, writer.variable, layer.kind, math.prod(layer.kernel), fold, [start_value])
        writer.array("out").store(place, total)


def write_reduce(call: Call, name: str, layer: layers.Reduce) -> None:
    def reduce(writer: KernelWriter, start: Index) -> Expression:
        x = _run(writer.array("x"), start, layer.inner)
        return _fold(writer, layer.kind, layer.extent, lambda at: term_of(layer, x(at)), accumulator_type(layer))

    with _each_row(call, name, layer.outer * layer.inner) as (writer, place):
        outer, inner = _position(writer, place, (layer.outer, layer.inner))
        writer.array("out").store(place, result_of(layer, reduce(writer, outer * (layer.extent * layer.inner) + inner)))


def write_extremes(call: Call, name: str, layer: layers.Extremes) -> None:
    runs = ceil_div(layer.size, _EXTREMES_RUN)
    found = call.workspace(f"{name}_found", 2 * runs)
    with _each_row(call, f"{name}_runs", runs) as (writer, run):
        length = tirx.min(layer.size - run * _EXTREMES_RUN, _EXTREMES_RUN)
        for side, kind in enumerate(("min_number", "max_number")):
            extreme = _fold(writer, kind, length, _run(writer.array("x"), run * _EXTREMES_RUN))
            writer.array(found).store(side * runs + run, extreme)
    with _each_row(call, name, 1) as (writer, _):
        for side, kind in enumerate(("min_number", "max_number")):
            extreme = _fold(writer, kind, runs, _run(writer.array(found), side * runs))
            writer.array("out").store(side, COMBINE[kind](extreme, constant(0.0)))


def write_softmax(call: Call, name: str, layer: layers.Softmax) -> None:
    def normalise(writer: KernelWriter, start: Index) -> None:
        x = _run(writer.array("x"), start)
        peak = tirx.max(_fold(writer, "max_number", layer.width, x), constant(LOWEST_FLOAT32))

        def weight(column: Index) -> Expression:
            return tirx.exp(x(column) - peak)

        # The peak's own weight is 1, so a smaller sum means a row of nothing but -inf.
        total = writer.let("total", maximum(_fold(writer, "sum", layer.width, weight), constant(1.0)))
        for column in _columns(writer, layer.width):
            writer.array("out").store(start + column, weight(column) / total)

    with _each_row(call, name, layer.rows) as (writer, row):
        normalise(writer, row * layer.width)


def write_layer_norm(call: Call, name: str, layer: layers.LayerNorm) -> None:
    def normalise(writer: KernelWriter, start: Index) -> None:
        x, width = _run(writer.array("x"), start), layer.width
        mean = writer.let("mean", _fold(writer, "sum", width, x) / float(width))
        squares = _fold(writer, "sum", width, lambda column: (x(column) - mean) * (x(column) - mean))
        factor = writer.let("factor", 1.0 / tirx.sqrt(squares / float(width) + layer.epsilon))
        for column in _columns(writer, width):
            scale, shift = (writer.array(each).load(column) for each in ("scale", "shift"))
            writer.array("out").store(start + column, (x(column) - mean) * factor * scale + shift)

    with _each_row(call, name, layer.rows) as (writer, row):
        normalise(writer, row * layer.width)


@contextmanager
def _each_element(call: Call, name: str, count: int, threads: int = 1) -> Iterator[tuple[KernelWriter, Index]]:
    """A new kernel, and the item that each group of this many threads takes."""
    writer = call.kernel(name, blocks=ceil_div(count * threads, _THREADS), threads=_THREADS)
    place = writer.let("place", writer.block[0] * (_THREADS // threads) + writer.thread // threads)
    with writer.when(place < count):
        yield writer, place


def _each_row(call: Call, name: str, count: int) -> AbstractContextManager[tuple[KernelWriter, Index]]:
    return _each_element(call, name, count, _WARP)


def _position(writer: KernelWriter, place: Index, shape: tuple[int, ...]) -> list[Index]:
    return [writer.let("axis", place // math.prod(shape[axis + 1 :]) % size) for axis, size in enumerate(shape)]


def _columns(writer: KernelWriter, length: Index) -> Iterator[Index]:
    return writer.loop("column", length, writer.thread % _WARP, _WARP, unroll=4)


def _run(array: Global, start: Index, stride: int = 1) -> Callable[[Index], Expression]:
    return lambda column: array.load(start + column * stride)


def _opaque(writer: KernelWriter, name: str, value: Expression) -> Expression:
    """Not `writer.let`: TVM analyses what that binds, in exponential time, and aborts on a branch that it rules out."""
    return writer.registers(name, 1, element_type(value), value).value


def _picked(writer: KernelWriter, pick: Index, extent: int) -> Expression:
    return convert(clamped(writer.let("given", writer.array("indices").load(pick)), extent), "int32")


def _fold(
    writer: KernelWriter, kind: str, length: Index, term: Callable[[Index], Expression], dtype: str = "float32"
) -> Expression:
    """Combine a row's terms. Every thread of the warp gets the result."""

    def fold(first: Index, count: Index) -> list[Expression]:
        total = writer.variable("total", identity(kind, dtype))
        for column in _columns(writer, count):
            total.set(COMBINE[kind](total.value, writer.let("term", term(first + column))))
        return [total.value]

    (total,) = in_runs(writer, writer.variable, kind, length, fold, [identity(kind, dtype)], RUN * _WARP)
    return arithmetic.across_lanes(partial(_opaque, writer), total, COMBINE[kind], _WARP)


def _value(array: Global, place: Index) -> Expression:
    stored = array.load(place)
    return tirx.NE(stored, constant_like(0, stored)) if array.dtype == "bool" else arithmetic.widen(stored, array.dtype)
