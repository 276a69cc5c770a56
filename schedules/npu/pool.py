"""Pooling on the vector units. A core takes a band of an image into L1, so windows that overlap read it once."""

import itertools
import math
from typing import Any

from tvm import tirx

from tilescout.backends.npu.target import Npu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics import npu
from tilescout.ir.builder import ceil_div, smaller
from tilescout.ir.dtypes import numpy_type, working_type
from tilescout.ir.reducers import REDUCERS
from tilescout.ops.pooling import Pool
from tilescout.ops.stages import EMITTER
from tilescout.schedules.npu.family import NpuProgram
from tilescout.schedules.npu.writer import NpuWriter

_DEPTH = 2


@register
class NpuPool(Family[Pool, Npu]):
    """A band is `rows` rows of the result, in `channels` channels."""

    name = op = "pool"
    target = "npu"

    def knobs(self, work: Pool, target: Npu) -> Ranges:
        if not work.output.size:
            raise ScheduleError("there is nothing to compute.")
        return {"rows": _parts(work.out_size[0]), "channels": _parts(work.channels)}

    def check(self, work: Pool, target: Npu, knobs: Knobs) -> None:
        target.require_room("l1", _l1_bytes(work, **knobs))

    def default(self, work: Pool, target: Npu) -> Knobs:
        ranges = self.knobs(work, target)
        every = (dict(zip(ranges, values, strict=True)) for values in itertools.product(*ranges.values()))
        return min(every, key=lambda knobs: _rough(work, target, **knobs))

    def priority(self, work: Pool, target: Npu) -> float:
        return 1

    def sample(self, work: Pool, target: Npu, knobs: Knobs) -> Pool:
        return work.replace(images=1, channels=min(work.channels, knobs["channels"] + 1))

    def schedule(self, work: Pool, target: Npu, knobs: Knobs) -> Program:
        writer, rows, channels = NpuWriter(work), knobs["rows"], knobs["channels"]
        counts = _counts(work, rows, channels)
        bands = math.prod(counts)
        cores = ceil_div(bands, ceil_div(bands, target.cores))
        for core in writer.cores("core", cores):
            for (turn,) in writer.grid(turn=(bands + cores - 1 - core) // cores):
                number = turn * cores + core
                top, left = number // counts[2] % counts[1] * rows, number % counts[2] * channels
                _band(writer, work, (number // (counts[1] * counts[2]), top, left), rows, channels)
        return NpuProgram(writer.module(), schedule=None, family=self, knobs=knobs)


def _band(writer: NpuWriter, work: Pool, corner: tuple[Any, Any, Any], rows: int, channels: int) -> None:
    (image, top, first), (height, width), (out_height, out_width) = corner, work.size, work.out_size
    reducer, dtype, (tall, wide) = REDUCERS[work.kind], working_type(work.dtype), _window(work, rows)
    pixels = writer.buffer("pixels", (tall, wide, channels), work.dtype)
    totals = writer.buffer("totals", (rows, out_width, channels), dtype)
    real = smaller(channels, work.channels - first)
    for row, column, channel in writer.grid(row=tall, column=wide, channel=real):
        y, x = work.source(0, top, 0) + row, work.source(1, 0, 0) + column
        pixel = writer.operands["x"][((image * height + y) * width + x) * work.channels + first + channel]
        outside = tirx.const(reducer.identity(work.dtype), work.dtype)
        value = tirx.if_then_else(tirx.all(y >= 0, y < height, x >= 0, x < width), pixel, outside)
        writer.store("load x", pixels, [row, column, channel], value, {npu.DEPTH: _DEPTH})
    writer.fill(totals, reducer.identity(dtype))
    taps = {"down": work.kernel[0], "across": work.kernel[1]}
    for row, column, down, across, channel in writer.grid(row=rows, column=out_width, **taps, channel=real):
        y, x = (work.source(*at) + work.pad_before[at[0]] for at in ((0, row, down), (1, column, across)))
        value = reducer.combine(EMITTER, totals[row, column, channel], pixels[y, x, channel].astype(dtype))
        writer.store(work.label, totals, [row, column, channel], value, {npu.DEPTH: _DEPTH})
    for row, column, channel in writer.grid(row=smaller(rows, out_height - top), column=out_width, channel=real):
        offset = ((image * out_height + top + row) * out_width + column) * work.channels + first + channel
        writer.store("store out", writer.operands["out"], [offset], totals[row, column, channel])


def _parts(size: int) -> list[int]:
    """Powers of two, and the size cut into so many equal parts."""
    powers = [2**power for power in range(size.bit_length())]
    return sorted({*powers, *(ceil_div(size, each) for each in powers)})


def _counts(work: Pool, rows: int, channels: int) -> tuple[int, int, int]:
    return work.images, ceil_div(work.out_size[0], rows), ceil_div(work.channels, channels)


def _window(work: Pool, rows: int) -> list[int]:
    """The rows and columns of the padded image under a band."""
    sides = enumerate((rows, work.out_size[1]))
    return [work.source(axis, side - 1, work.kernel[axis] - 1) + work.pad_before[axis] + 1 for axis, side in sides]


def _l1_bytes(work: Pool, rows: int, channels: int) -> int:
    stored, working = (numpy_type(each).itemsize for each in (work.dtype, working_type(work.dtype)))
    return _DEPTH * channels * (math.prod(_window(work, rows)) * stored + rows * work.out_size[1] * working)


def _rough(work: Pool, target: Npu, rows: int, channels: int) -> tuple[int, float]:
    """By how much L1 overflows, and then the cycles. Nothing hides the first load or the last band's arithmetic."""
    bands, results = math.prod(_counts(work, rows, channels)), rows * work.out_size[1] * channels
    turns, size = ceil_div(bands, target.cores), math.prod(_window(work, rows)) * channels
    size *= numpy_type(work.dtype).itemsize
    dram = size * bands / turns / (target.dram_bytes_per_cycle * target.own_read_efficiency)
    load = target.dram_latency_cycles + max(dram, size / target.noc_bytes_per_cycle + target.request_cycles)
    vector = target.pass_cycles + target.vector_cycles(results * math.prod(work.kernel))
    return max(0, _l1_bytes(work, rows, channels) - target.l1_bytes), turns * max(load, vector) + min(load, vector)
