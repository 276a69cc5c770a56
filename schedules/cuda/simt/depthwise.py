"""Direct depthwise convolution. Each output has so few terms that the time is that of moving the image."""

from collections.abc import Sequence
from typing import Any

from tilescout.backends.cuda.target import Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.ir.builder import Index, both, ceil_div, select
from tilescout.ir.vectors import PrimExpr
from tilescout.ops import Conv2d
from tilescout.schedules.cuda.common.epilogue import each_item, store_results
from tilescout.schedules.cuda.common.vectors import aligned_run, load_run, per_chunk, store_run
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide

# Registers for a thread's accumulators and for one column of weights.
_MOST_VALUES = 128


@register
class Depthwise(Family[Conv2d, Cuda]):
    """A thread has `channels` channels of `pixels` pixels in a column, and loads each input once for them all."""

    name = "depthwise"
    op = "conv2d"
    other_ops = ("conv",)
    target = "cuda"
    takes_ranges = True
    algo = "direct"

    def knobs(self, work: Conv2d, target: Cuda) -> Ranges:
        if work.group_ic != 1:
            raise ScheduleError(f"it is for one input channel to a group, not {work.group_ic}.")
        if len(work.window) > 2:
            raise ScheduleError("it is for one or two axes.")
        if work.kernel[0] > _MOST_VALUES // 2:
            raise ScheduleError("a column of its kernel does not fit a thread's registers.")
        # Only where input and output channels are both neighbours in memory.
        most = (
            aligned_run(min(8, per_chunk(work.dtype)), work.oc) if work.layout == "nhwc" and work.group_oc == 1 else 1
        )
        return {
            "channels": [each for each in (1, 2, 4, 8) if each <= most],
            "pixels": [each for each in (1, 2, 4, 7, 8, 14) if each <= work.out_h],
            "unroll": sorted({1, min(work.kernel[1], 7)}),
        }

    def default(self, work: Conv2d, target: Cuda) -> Knobs:
        channels = 4 if work.kernel[0] < 16 else 1
        plenty = work.output.size >= 16 * target.multiprocessors * target.threads_per_multiprocessor // 4
        return {"channels": channels, "pixels": 4 if plenty else 1, "unroll": work.kernel[1]}

    def check(self, work: Conv2d, target: Cuda, knobs: Knobs) -> None:
        if knobs["channels"] * (knobs["pixels"] + work.kernel[0]) > _MOST_VALUES:
            raise ScheduleError("its accumulators and weights do not fit a thread's registers.")

    def features(self, work: Conv2d, target: Cuda, knobs: Knobs) -> dict[str, float]:
        threads = work.output.size / (knobs["channels"] * knobs["pixels"])
        return {
            "waves": threads / (target.multiprocessors * target.threads_per_multiprocessor),
            "tile_use": work.out_h / (ceil_div(work.out_h, knobs["pixels"]) * knobs["pixels"]),
        }

    def priority(self, work: Conv2d, target: Cuda) -> float:
        # With many outputs to an input channel, a matrix product shares the loads.
        return 9 if work.group_oc <= 4 else 0.4

    def schedule(self, work: Conv2d, target: Cuda, knobs: Knobs) -> Program:
        call, width, height = Call(work), knobs["channels"], knobs["pixels"]
        weights = _by_tap(call, work)
        sizes = work.in_layout(work.n, work.oc // width, ceil_div(work.out_h, height), work.out_w)
        with each_item(call, self.name, sizes[0] * sizes[1] * sizes[2] * sizes[3]) as (writer, item):
            image, *rest = writer.unflatten(item, *sizes)
            channel, top, column = rest if work.layout == "nchw" else (rest[2], *rest[:2])
            channel, top = writer.let("channel", channel * width), writer.let("top", top * height)
            accumulators = writer.registers("accumulators", height * width, work.sum_dtype, fill=0)
            for across in writer.loop("across", work.kernel[1], unroll=knobs["unroll"]):
                starts = ((down * work.kernel[1] + across) * work.oc + channel for down in range(work.kernel[0]))
                taps = [load_run(writer, writer.array(weights), start, width) for start in starts]
                source = writer.let("source", column * work.stride[1] + across * work.dilation[1] - work.pad[1])
                for below, uses in _uses(work, height).items():
                    row = top * work.stride[0] + (below - work.pad[0])
                    inputs = _load(writer, work, (image, channel, row, source), width)
                    for pixel, down in uses:
                        for each, number in enumerate(inputs):
                            accumulators[pixel * width + each] += number * taps[down][each]
            for pixel in writer.unrolled("pixel", height):
                with writer.when(work.out_h % height == 0 or top + pixel < work.out_h):
                    offset = _flat(work.in_layout(image, channel, top + pixel, column), work.output.shape)
                    store_results(
                        writer, work, accumulators.run(pixel * width, width), writer.let("offset", offset), channel
                    )
        return call.program()


def _by_tap(call: Call, work: Conv2d) -> str:
    """The weights with the channels innermost, in the type of the accumulators."""
    size, ahead = work.taps * work.oc, "weight" if work.inputs[1].constant else None
    shape, dtype = (work.taps, work.oc), work.sum_dtype
    name = call.prepared("weight", shape, dtype) if ahead else call.workspace("weight_by_tap", size, dtype)
    with each_item(call, "copy_weight", size, prepares=ahead) as (writer, item):
        tap, channel = divide(item, work.oc)
        offset = work.weight_layout.offset(channel, 0, tap, divide)
        store_run(writer, writer.array(name), item, load_run(writer, writer.array("weight"), offset, 1))
    return name


def _uses(work: Conv2d, pixels: int) -> dict[int, list[tuple[int, int]]]:
    """For each input row below a thread's first, the pixels that read it and the tap that they read it with."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(pixels):
        for tap in range(work.kernel[0]):
            uses.setdefault(pixel * work.stride[0] + tap * work.dilation[0], []).append((pixel, tap))
    return uses


def _load(writer: KernelWriter, work: Conv2d, where: Sequence[Index], count: int) -> list[PrimExpr]:
    """The inputs of neighbouring output channels, less the zero point."""
    image, channel, row, column = where
    valid: Any = writer.let("valid", both(row >= 0, row < work.h, column >= 0, column < work.w))
    offset = _flat(work.in_layout(image, divide(channel, work.group_oc)[0], row, column), work.inputs[0].shape)
    numbers = load_run(writer, writer.array("x"), offset, count, valid)
    zero = work.zero_point
    return [writer.let("input", each - select(valid, zero, 0) if zero else each) for each in numbers]


def _flat(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return ((index[0] * shape[1] + index[1]) * shape[2] + index[2]) * shape[3] + index[3]
