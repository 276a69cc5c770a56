"""Channels-last (NHWC) input and output, for the families whose vectors run along the channels."""

from dataclasses import dataclass

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.multiply_add import MultiplyAdd
from tilescout.intrinsics.cpu.vector import transpose, widen
from tilescout.ir.builder import Index, both, ceil_div, round_up
from tilescout.ir.vectors import Expression, convert, splat
from tilescout.ops.conv2d import Convolution
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.packed_weights import activation_offset
from tilescout.schedules.cpu.matrix import along_row, fill_with, padded_stride
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array

_NO_PAD = (0, 0, 0, 0)
# Moving an element takes about as long as this many operations of a register tile.
_MOVE_COST = 16


@dataclass(frozen=True)
class ChannelsLastImage:
    """[image, row, column, group, channel]."""

    array: Array
    height: int
    width: int
    groups: int
    group_stride: int

    @property
    def pixel_stride(self) -> int:
        return self.groups * self.group_stride

    def offset(self, image: Index, row: Index, column: Index, group: Index = 0) -> Index:
        return ((image * self.height + row) * self.width + column) * self.pixel_stride + group * self.group_stride


def read_image(
    frame: Frame, work: Convolution, target: Cpu, unit: MultiplyAdd | None = None, pad: tuple[int, ...] = _NO_PAD
) -> ChannelsLastImage:
    """The input itself if its layout and type suit, and else a padded channels-last copy.

    With a `unit`, it has the type that the unit multiplies, and each group's channels fill whole words.
    """
    writer, source, lanes = frame.writer, frame.activations, target.lanes
    group_stride = round_up(work.group_ic, unit.depth if unit else 1)
    shift = activation_offset(work, unit) if unit and work.quantised else 0
    readable = unit is None or (work.dtype == unit.left_dtype and group_stride == work.group_ic and not shift)
    if work.layout == "nhwc" and readable and not any(pad):
        return ChannelsLastImage(source, work.h, work.w, work.groups, group_stride)

    dtype = unit.left_dtype if unit else work.dtype if work.quantised else "float32"
    height, width = work.h + pad[0] + pad[2], work.w + pad[1] + pad[3]
    size = work.n * height * width * work.groups * group_stride
    copy = ChannelsLastImage(writer.scratch("image", size, dtype), height, width, work.groups, group_stride)
    # Groups with no gaps between them move as one.
    runs, run = (1, work.ic) if group_stride == work.group_ic else (work.groups, work.group_ic)

    def load(offset: Index, count: int, valid: int | None = None) -> Expression:
        """In 32-bit lanes."""
        loaded = source.load(offset, count, valid)
        return convert(loaded, "int32") + splat(shift, count, "int32") if work.quantised else widen(loaded, work.dtype)

    def fill_padding(offset: Index, pixels: int) -> None:
        fill_with(
            writer, copy.array, offset, pixels * copy.pixel_stride, tirx.const(work.zero_point + shift, dtype), lanes
        )

    def copy_row(image: Index, row: Index, to: Index) -> None:
        pieces, length = (1, work.w * work.ic) if group_stride == work.group_ic else (work.w * runs, run)
        for piece in writer.loop("piece", pieces):
            start, end = (image * work.h + row) * work.w * work.ic + piece * length, to + piece * group_stride

            def move(offset: Index, count: int, start: Index = start, end: Index = end) -> None:
                copy.array.store(end + offset, convert(load(start + offset, count), dtype))

            along_row(writer, length, lanes, move)

    def transpose_row(image: Index, row: Index, to: Index) -> None:
        plane = work.h * work.w
        for group in writer.loop("group", runs):
            for channel, channels in writer.pieces("channel", run, lanes):
                start = writer.let("start", (image * work.ic + group * run + channel) * plane + row * work.w)
                for column, columns in writer.pieces("column", work.w, lanes):
                    square = [load(start + lane * plane + column, lanes, columns) for lane in range(channels)]
                    pixels = transpose(writer.let, square + square[:1] * (lanes - channels))
                    for lane in range(columns):
                        offset = to + (column + lane) * copy.pixel_stride + group * group_stride + channel
                        copy.array.store(offset, convert(pixels[lane], dtype), channels)

    for image, row in each_item(writer, target.threads, _MOVE_COST * size, image=work.n, row=height):
        start = writer.let("row_start", copy.offset(image, row, 0))
        with writer.when(both(row >= pad[0], row < pad[0] + work.h) if pad[0] or pad[2] else True):
            fill_padding(start, pad[1])
            fill_padding(start + (pad[1] + work.w) * copy.pixel_stride, pad[3])
            move_row = copy_row if work.layout == "nhwc" else transpose_row
            move_row(image, row - pad[0], start + pad[1] * copy.pixel_stride)
        with writer.otherwise():
            fill_padding(start, width)
    return copy


class ChannelsLastOutput:
    """Stores accumulators that run along the channels. For NCHW it buffers them, and `finish` transposes them."""

    def __init__(self, frame: Frame, work: Convolution, target: Cpu) -> None:
        self._frame, self._work, self._target = frame, work, target
        self._pixels, self._stride = work.out_h * work.out_w, padded_stride(work.oc)
        buffered = work.layout == "nchw" and self._pixels > 1
        self._buffer = (
            frame.writer.scratch("sums", work.n * self._pixels * self._stride, work.sum_dtype) if buffered else None
        )

    def store(self, accumulator: Expression, pixel: Index, channel: Index, valid: int) -> None:
        """`pixel` counts through all the images."""
        if self._buffer is None:
            self._frame.epilogue.store_channels(accumulator, pixel * self._work.oc + channel, channel, valid)
        else:
            self._buffer.store(pixel * self._stride + channel, accumulator, valid)

    def finish(self) -> None:
        if self._buffer is None:
            return
        writer, work, lanes = self._frame.writer, self._work, self._target.lanes
        blocks = {"image": work.n, "channels": ceil_div(work.oc, lanes), "pixels": ceil_div(self._pixels, lanes)}
        for image, down, across in each_item(writer, self._target.threads, _MOVE_COST * work.output.size, **blocks):
            start = writer.let("start", (image * self._pixels + across * lanes) * self._stride + down * lanes)
            for pixels in writer.lengths(across, self._pixels, lanes):
                square = [
                    self._buffer.load(start + min(lane, pixels - 1) * self._stride, lanes) for lane in range(lanes)
                ]
                for lane, accumulator in enumerate(transpose(writer.let, square)[: work.oc]):
                    channel = down * lanes + lane
                    with writer.when(lane < (work.oc % lanes or lanes) or channel < work.oc):
                        offset = (image * work.oc + channel) * self._pixels + across * lanes
                        self._frame.epilogue.store_pixels(accumulator, offset, channel, pixels)
