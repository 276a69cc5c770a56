"""Depthwise convolution with vectors along the channels. Taps that fall in the padding are skipped."""

from collections.abc import Iterator

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.vector import multiply_add, widen
from tilescout.ir.builder import Index, ceil_div, known, larger, round_up, select, smaller
from tilescout.ir.operand import Operand
from tilescout.ir.vectors import PrimExpr, convert, splat
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.conv.channels_last import SEGMENT, ChannelsLastOutput, read_image
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array, Writer


@register
class CpuDepthwise(Family[Conv2d, Cpu]):
    name = "depthwise"
    op = "conv2d"
    other_ops = ("conv",)
    target = "cpu"
    takes_ranges = True
    algo = "direct"

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        if not work.groups == work.ic == work.oc:
            raise ScheduleError("it is for groups equal to ic and oc.")
        if len(work.window) > 2:
            raise ScheduleError("it is for one or two axes.")
        return {"pixels": range(1, min(work.out_w, target.registers // 2) + 1), "order": ["pixels", "channels"]}

    def default(self, work: Conv2d, target: Cpu) -> Knobs:
        # A tile that is left over has too few sums to hide the latency of a multiply-add.
        return {"pixels": min((6, 7), key=lambda pixels: -work.out_w % pixels)}

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 3.5

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        lanes, taps = target.lanes, work.taps
        layout = Operand("weight_taps", (taps, round_up(work.oc, lanes)), work.sum_dtype, constant=True)

        def widened(loaded: PrimExpr, dtype: str) -> PrimExpr:
            return convert(loaded, "int32") if work.quantised else widen(loaded, dtype)

        def pack(writer: Writer, weight: Array, packed: Array) -> None:
            for tap in writer.loop("tap", taps):
                packed.store((tap + 1) * layout.shape[1] - lanes, packed.zeros(lanes))
                for channel in writer.loop("channel", work.oc):
                    stored = weight.load(work.weight_layout.offset(channel, 0, tap))
                    packed.store(tap * layout.shape[1] + channel, widened(stored, weight.dtype))

        frame = Frame(work, layout, pack)
        writer, source, output = frame.writer, read_image(frame, work, target), ChannelsLastOutput(frame, work, target)

        def convolve(
            image: Index, row: Index, column: Index, pixels: int, edge: bool, channel: Index, valid: int
        ) -> None:
            accumulators = [writer.variable("accumulator", splat(0, lanes, work.sum_dtype)) for _ in range(pixels)]
            top, left = row * work.stride[0] - work.pad[0], column * work.stride[1] - work.pad[1]
            for tap_row in writer.loop("tap_row", *_taps_inside(work, 0, top)):
                start = writer.let("start", source.offset(image, top + tap_row * work.dilation[0], left) + channel)
                for tap in writer.loop("tap", *_taps_inside(work, 1, left)) if edge else range(work.kernel[1]):
                    offset = (tap_row * work.kernel[1] + tap) * layout.shape[1] + channel
                    weight = writer.let("weight", frame.weights.load(offset, lanes))
                    for pixel, accumulator in enumerate(accumulators):
                        across = pixel * work.stride[1] + tap * work.dilation[1]
                        if not edge and known(left) and not 0 <= left + across < work.w:
                            continue
                        value = widened(source.array.load(start + across * work.ic, lanes, valid), source.array.dtype)
                        if work.quantised:
                            value -= splat(work.zero_point, lanes, "int32")
                            accumulator.set(accumulator.value + value * weight)
                        else:
                            accumulator.set(multiply_add(value, weight, accumulator.value))
            first_pixel = (image * work.out_h + row) * work.out_w + column
            for pixel, accumulator in enumerate(accumulators):
                output.store(accumulator.value, first_pixel + pixel, channel, valid)

        # The windows of the columns from `first` up to `last` lie wholly inside the image.
        first = min(work.out_w, ceil_div(work.pad[1], work.stride[1]))
        last = max(first, min(work.out_w, (work.w + work.pad[1] - work.span[1]) // work.stride[1] + 1))
        # Borders that are narrow are whole tiles too, written without the taps that fall outside.
        tile, borders = knobs["pixels"], []
        if max(first, work.out_w - last) <= tile:
            first = min(tile, work.out_w) if first else 0
            last = max(first, work.out_w - tile) if last < work.out_w else work.out_w
            borders = [(start, end - start, False) for start, end in ((0, first), (last, work.out_w)) if end > start]

        length = round_up(SEGMENT, knobs["pixels"]) if work.is_1d else work.out_w
        parts = max(1, ceil_div(last - first, length))

        def each_column(part: Index) -> Iterator[tuple[Index, int, bool]]:
            start = first + part * length if parts > 1 else first
            for width in writer.lengths(part, last - first, length) if last > first else ():
                for column, pixels in writer.pieces("column", width, knobs["pixels"]):
                    yield start + column, pixels, False
            with writer.when(parts == 1 or part < 1):
                yield from borders
                for column in () if borders else writer.loop("edge", first + work.out_w - last):
                    yield select(column < first, column, column + (last - first)), 1, True

        extents = {"image": work.n, "row": work.out_h, "part": parts}
        for image, row, part in each_item(writer, target.threads, 4 * work.flops, **extents):
            if knobs["order"] == "pixels":
                for columns in each_column(part):
                    for channels in writer.pieces("channel", work.oc, lanes):
                        convolve(image, row, *columns, *channels)
            else:
                for channels in writer.pieces("channel", work.oc, lanes):
                    for columns in each_column(part):
                        convolve(image, row, *columns, *channels)
        output.finish()
        return frame.program()


def _taps_inside(work: Conv2d, axis: int, origin: Index) -> tuple[Index, Index]:
    """The end and the start of the taps along one axis that fall in the image."""
    size, dilation = (work.h, work.w)[axis], work.dilation[axis]
    return smaller(work.kernel[axis], ceil_div(size - origin, dilation)), larger(0, ceil_div(-origin, dilation))
