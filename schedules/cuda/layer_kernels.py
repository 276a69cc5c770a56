"""A model's light layers on a GPU: a thread for each element, or a warp for each row. Memory bounds them all."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from tvm import tirx

from tilescout.intrinsics import ptx_math
from tilescout.intrinsics.ptx import Expression, constant
from tilescout.intrinsics.vector import constant_like, convert
from tilescout.ops import layers
from tilescout.schedules.cuda.writer import Call, Global, KernelWriter
from tilescout.schedules.formula import HALVES, REDUCTIONS, Functions, clamped, expression
from tilescout.schedules.writer import Index, ceil_div

_THREADS = 256
_WARP = 32
# Elements whose least and greatest one warp finds.
_EXTREMES_RUN = 1024


def write_elementwise(call: Call, name: str, layer: layers.Elementwise) -> None:
    for writer, place in _each_element(call, name, math.prod(layer.shape)):
        position = _position(writer, place, layer.shape)
        loaded = [
            _value(writer.array(f"x{number}"), access.place(position)) for number, access in enumerate(layer.accesses)
        ]
        faster: Functions = {
            "gelu": partial(ptx_math.gelu, writer.let),
            "round_to": lambda x, half: ptx_math.widen(ptx_math.narrow(x, half), half),
        }
        value, out = expression(layer.formula, loaded.__getitem__, writer.let, 1, faster), writer.array("out")
        out.store(place, ptx_math.narrow(value, out.dtype) if out.dtype in HALVES else convert(value, out.stored_as))


def write_concat(call: Call, name: str, layer: layers.Concat) -> None:
    total = sum(layer.widths)
    for writer, place in _each_element(call, name, layer.rows * total):
        row, column = _position(writer, place, (layer.rows, total))
        for number, width in enumerate(layer.widths):
            source, inside = writer.array(f"x{number}"), column - sum(layer.widths[:number])
            for _ in writer.when(tirx.all(constant(inside) >= 0, constant(inside) < width)):
                writer.array("out").store(place, source.load(row * width + inside))


def write_gather(call: Call, name: str, layer: layers.Gather) -> None:
    shape = (layer.outer, layer.count, layer.inner)
    for writer, place in _each_element(call, name, math.prod(shape)):
        outer, pick, inner = _position(writer, place, shape)
        row = convert(clamped(writer.let("given", writer.array("indices").load(pick)), layer.extent), "int32")
        writer.array("out").store(place, writer.array("x").load((outer * layer.extent + row) * layer.inner + inner))


def write_pool(call: Call, name: str, layer: layers.Pool) -> None:
    combine, neutral = REDUCTIONS[layer.kind]
    (height, width), shape = layer.size, (layer.images, *layer.out_size, layer.channels)
    for writer, place in _each_element(call, name, math.prod(shape)):
        image, row, column, channel = _position(writer, place, shape)
        total = writer.variable("total", neutral)
        for tap_row in writer.loop("tap_row", layer.kernel[0]):
            for tap_column in writer.loop("tap_column", layer.kernel[1]):
                y, z = constant(layer.source(0, row, tap_row)), constant(layer.source(1, column, tap_column))
                for _ in writer.when(tirx.all(y >= 0, y < height, z >= 0, z < width)):
                    pixel = (image * height + y) * width + z
                    total.set(combine(total.value, writer.array("x").load(pixel * layer.channels + channel)))
        writer.array("out").store(place, total.value)


def write_reduce(call: Call, name: str, layer: layers.Reduce) -> None:
    divisor = float(layer.extent if layer.kind == "mean" else 1)
    for writer, place in _each_row(call, name, layer.outer * layer.inner):
        outer, inner = _position(writer, place, (layer.outer, layer.inner))
        terms = _run(writer.array("x"), outer * (layer.extent * layer.inner) + inner, layer.inner)
        writer.array("out").store(place, _fold(writer, layer.kind, layer.extent, terms) / divisor)


def write_extremes(call: Call, name: str, layer: layers.Extremes) -> None:
    runs = ceil_div(layer.size, _EXTREMES_RUN)
    found = call.workspace(f"{name}_found", 2 * runs)
    for writer, run in _each_row(call, f"{name}_runs", runs):
        length = tirx.min(layer.size - run * _EXTREMES_RUN, _EXTREMES_RUN)
        for side, kind in enumerate(("min", "max")):
            extreme = _fold(writer, kind, length, _run(writer.array("x"), run * _EXTREMES_RUN))
            writer.array(found).store(side * runs + run, extreme)
    for writer, _ in _each_row(call, name, 1):
        for side, kind in enumerate(("min", "max")):
            extreme = _fold(writer, kind, runs, _run(writer.array(found), side * runs))
            writer.array("out").store(side, REDUCTIONS[kind][0](extreme, constant(0.0)))


def write_softmax(call: Call, name: str, layer: layers.Softmax) -> None:
    def normalise(writer: KernelWriter, start: Index) -> None:
        x = _run(writer.array("x"), start)
        peak = tirx.max(_fold(writer, "max", layer.width, x), constant(float(np.finfo(np.float32).min)))

        def weight(column: Index) -> Expression:
            return tirx.exp(x(column) - peak)

        # The peak's own weight is 1, so a smaller sum means a row of nothing but -inf.
        total = writer.let("total", tirx.max(_fold(writer, "sum", layer.width, weight), constant(1.0)))
        for column in _columns(writer, layer.width):
            writer.array("out").store(start + column, weight(column) / total)

    for writer, row in _each_row(call, name, layer.rows):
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

    for writer, row in _each_row(call, name, layer.rows):
        normalise(writer, row * layer.width)


def _each_element(call: Call, name: str, count: int, threads: int = 1) -> Iterator[tuple[KernelWriter, Index]]:
    """A new kernel, and the item that each group of this many threads takes."""
    writer = call.kernel(name, blocks=ceil_div(count * threads, _THREADS), threads=_THREADS)
    place = writer.let("place", writer.block[0] * (_THREADS // threads) + writer.thread // threads)
    for _ in writer.when(place < count):
        yield writer, place


def _each_row(call: Call, name: str, count: int) -> Iterator[tuple[KernelWriter, Index]]:
    return _each_element(call, name, count, _WARP)


def _position(writer: KernelWriter, place: Index, shape: tuple[int, ...]) -> list[Index]:
    return [writer.let("axis", place // math.prod(shape[axis + 1 :]) % size) for axis, size in enumerate(shape)]


def _columns(writer: KernelWriter, length: Index) -> Iterator[Index]:
    return writer.loop("column", length, writer.thread % _WARP, _WARP, unroll=4)


def _run(array: Global, start: Index, stride: int = 1) -> Callable[[Index], Expression]:
    return lambda column: array.load(start + column * stride)


def _fold(writer: KernelWriter, kind: str, length: Index, term: Callable[[Index], Expression]) -> Expression:
    """Combine a row's terms. Every thread of the warp gets the result."""
    combine, neutral = REDUCTIONS[kind]
    total = writer.variable("total", neutral)
    for column in _columns(writer, length):
        total.set(combine(total.value, term(column)))
    return ptx_math.across_lanes(writer.let, total.value, combine, _WARP)


def _value(array: Global, place: Index) -> Expression:
    stored = array.load(place)
    return tirx.NE(stored, constant_like(0, stored)) if array.dtype == "bool" else ptx_math.widen(stored, array.dtype)
