"""Layers that move or combine elements one by one: fused formulas, concatenation, gathering and scattering."""

import math
from functools import partial

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.elementary import CpuEmitter
from tilescout.intrinsics.cpu.vector import narrow, widen
from tilescout.ir.builder import Index, ceil_div
from tilescout.ir.dtypes import HALVES, working_type
from tilescout.ir.vectors import Expression, constant_like, convert, shuffle, splat
from tilescout.ops.layers import Concat, Elementwise, Gather, Scatter
from tilescout.schedules.cpu.matrix import along_row
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array, Writer
from tilescout.schedules.formula import clamped
from tilescout.schedules.reduction import COMBINE

# A long row is cut into runs of this many elements, so that threads can share it.
_RUN = 4096
# An element that passes through the caches costs as much as this many multiply-adds.
ELEMENT_COST = 16


def write_elementwise(writer: Writer, layer: Elementwise, target: Cpu, *arrays: Array) -> None:
    *inputs, out = arrays
    *outer, width = layer.shape
    doubles = any(each.dtype == "float64" for each in layer.formula.nodes)
    lanes = 1 if doubles else target.lanes

    def let(name: str, value: Expression) -> Expression:
        # Not `writer.let`: TVM analyses what that binds, and fails on vectors of booleans.
        return writer.variable(name, value).value

    def compute(row: Index, starts: list[Index], column: Index, count: int) -> None:
        def load(name: str) -> Expression:
            number = int(name.removeprefix("x"))
            stride = layer.accesses[number].strides[-1]
            return _load(inputs[number], starts[number] + column * stride, stride, count)

        value = CpuEmitter(let).lower(layer.formula, load, count)
        if out.dtype == "bool":
            value = tirx.Select(value, splat(1, count, "uint8"), splat(0, count, "uint8"))
        out.store(row * width + column, narrow(let, value, out.dtype) if out.dtype in HALVES else value)

    axes, cost = {f"axis{axis}": size for axis, size in enumerate(outer)}, ELEMENT_COST * math.prod(layer.shape)
    for *position, run in each_item(writer, target.threads, cost, **axes, run=ceil_div(width, _RUN)):
        row = writer.let("row", sum(each * math.prod(outer[axis + 1 :]) for axis, each in enumerate(position)))
        starts = [writer.let("start", access.place(position)) for access in layer.accesses]
        for length in writer.lengths(run, width, _RUN):
            along_row(writer, length, lanes, partial(_shifted, partial(compute, row, starts), run * _RUN))


def write_concat(writer: Writer, layer: Concat, target: Cpu, *arrays: Array) -> None:
    *inputs, out = arrays
    total = sum(layer.widths)
    for (row,) in each_item(writer, target.threads, ELEMENT_COST * layer.rows * total, row=layer.rows):
        for number, (source, width) in enumerate(zip(inputs, layer.widths, strict=True)):
            _copy(writer, source, row * width, out, row * total + sum(layer.widths[:number]), width, target.lanes)


def write_gather(writer: Writer, layer: Gather, target: Cpu, x: Array, indices: Array, out: Array) -> None:
    cost = ELEMENT_COST * layer.operands[-1].size
    for outer, pick in each_item(writer, target.threads, cost, outer=layer.outer, pick=layer.count):
        row = outer * layer.count + pick
        start = (outer * layer.extent + clamped(indices.load(pick), layer.extent)) * layer.inner
        _copy(writer, x, writer.let("start", start), out, row * layer.inner, layer.inner, target.lanes)


def write_scatter(
    writer: Writer, layer: Scatter, target: Cpu, x: Array, indices: Array, updates: Array, out: Array
) -> None:
    """On one thread, since indices may repeat."""
    _copy(writer, x, 0, out, 0, layer.extent * layer.inner, target.lanes)
    for pick in writer.loop("pick", layer.count):
        start = writer.let("start", clamped(indices.load(pick), layer.extent) * layer.inner)
        for column in writer.loop("column", layer.inner):
            update = updates.load(pick * layer.inner + column)
            out.store(start + column, COMBINE[layer.kind](out.load(start + column), update) if layer.kind else update)


def _shifted(compute: partial[None], first: Index, column: Index, count: int) -> None:
    compute(first + column, count)


def _copy(writer: Writer, source: Array, start: Index, out: Array, place: Index, length: int, lanes: int) -> None:
    along_row(writer, length, lanes, lambda step, count: out.store(place + step, source.load(start + step, count)))


def _load(array: Array, place: Index, stride: int, lanes: int) -> Expression:
    if stride == 1 or lanes == 1:
        value = array.load(place, lanes)
    elif stride == 0:
        value = splat(array.load(place), lanes)
    else:
        value = shuffle([array.load(place + lane * stride) for lane in range(lanes)], range(lanes))
    if array.dtype == "bool":
        return tirx.NE(value, constant_like(0, value))
    return widen(value, array.dtype) if array.dtype in HALVES else convert(value, working_type(array.dtype))
