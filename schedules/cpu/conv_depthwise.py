"""Depthwise convolution with vectors along the channels. Taps that fall in the padding are skipped."""

from collections.abc import Iterator

from tilescout.deploy.artifact import Operand
from tilescout.errors import ScheduleError
from tilescout.intrinsics.vector import Expression, convert, multiply_add, splat, widen
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.channels_last import Outlet, read_image
from tilescout.schedules.cpu.contraction import Frame
from tilescout.schedules.cpu.matrix import choose
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.writer import Array, Index, Writer, ceil_div, larger, round_up, smaller
from tilescout.space import Family, Knobs, Program, Ranges, register
from tilescout.targets.cpu import Cpu


@register
class Depthwise(Family[Conv2d, Cpu]):
    name = "depthwise"
    op = "conv2d"
    target = "cpu"
    algo = "direct"

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        if not work.groups == work.ic == work.oc:
            raise ScheduleError("it is for groups equal to ic and oc.")
        return {"pixels": range(1, min(work.out_w, target.registers // 2) + 1), "order": ["pixels", "channels"]}

    def default(self, work: Conv2d, target: Cpu) -> Knobs:
        return {"pixels": 6}

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 3.5

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        lanes, taps = target.lanes, work.kernel[0] * work.kernel[1]
        layout = Operand("weight_taps", (taps, round_up(work.oc, lanes)), work.sum_dtype, constant=True)

        def number(loaded: Expression, dtype: str) -> Expression:
            return convert(loaded, "int32") if work.quantised else widen(loaded, dtype)

        def lay_out(writer: Writer, weight: Array, laid_out: Array) -> None:
            for tap in writer.loop("tap", taps):
                laid_out.store((tap + 1) * layout.shape[1] - lanes, laid_out.zeros(lanes))
                for channel in writer.loop("channel", work.oc):
                    laid_out.store(
                        tap * layout.shape[1] + channel, number(weight.load(channel * taps + tap), weight.dtype)
                    )

        frame = Frame(work, layout, lay_out)
        writer, source, outlet = frame.writer, read_image(frame, work, target), Outlet(frame, work, target)

        def convolve(
            image: Index, row: Index, column: Index, pixels: int, edge: bool, channel: Index, valid: int
        ) -> None:
            sums = [writer.register("sum", splat(0, lanes, work.sum_dtype)) for _ in range(pixels)]
            top, left = row * work.stride[0] - work.pad[0], column * work.stride[1] - work.pad[1]
            for tap_row in writer.loop("tap_row", *_taps_inside(work, 0, top)):
                start = writer.let("start", source.place(image, top + tap_row * work.dilation[0], left) + channel)
                for tap in writer.loop("tap", *_taps_inside(work, 1, left)) if edge else range(work.kernel[1]):
                    place = (tap_row * work.kernel[1] + tap) * layout.shape[1] + channel
                    weight = writer.let("weight", frame.weights.load(place, lanes))
                    for pixel, total in enumerate(sums):
                        place = start + (pixel * work.stride[1] + tap * work.dilation[1]) * work.ic
                        value = number(source.array.load(place, lanes, valid), source.array.dtype)
                        if work.quantised:
                            total.set(total.value + (value - splat(work.zero_point, lanes, "int32")) * weight)
                        else:
                            total.set(multiply_add(value, weight, total.value))
            for pixel, total in enumerate(sums):
                outlet.store(total.value, (image * work.out_h + row) * work.out_w + column + pixel, channel, valid)

        # The windows of the columns from `first` up to `last` lie wholly inside the image.
        first = min(work.out_w, ceil_div(work.pad[1], work.stride[1]))
        last = max(first, min(work.out_w, (work.w + work.pad[1] - work.span[1]) // work.stride[1] + 1))

        def each_column() -> Iterator[tuple[Index, int, bool]]:
            for column, pixels in writer.pieces("column", last - first, knobs["pixels"]):
                yield first + column, pixels, False
            for column in writer.loop("edge", first + work.out_w - last):
                yield choose(column < first, column, column + (last - first)), 1, True

        for image, row in each_item(writer, target.threads, 4 * work.flops, image=work.n, row=work.out_h):
            if knobs["order"] == "pixels":
                for columns in each_column():
                    for channels in writer.pieces("channel", work.oc, lanes):
                        convolve(image, row, *columns, *channels)
            else:
                for channels in writer.pieces("channel", work.oc, lanes):
                    for columns in each_column():
                        convolve(image, row, *columns, *channels)
        outlet.finish()
        return frame.program()


def _taps_inside(work: Conv2d, axis: int, corner: Index) -> tuple[Index, Index]:
    """The end and the start of the taps along one axis that fall in the image."""
    size, dilation = (work.h, work.w)[axis], work.dilation[axis]
    return smaller(work.kernel[axis], ceil_div(size - corner, dilation)), larger(0, ceil_div(-corner, dilation))
