"""Channels-last (NHWC) input and output, for the families whose vectors run along the channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import tirx

from tilescout.backends.cpu.target import Cpu
from tilescout.intrinsics.cpu.multiply_add import MultiplyAdd
from tilescout.intrinsics.cpu.vector import transpose, widen
from tilescout.ir.builder import Index, both, ceil_div, round_up, smaller
from tilescout.ir.vectors import PrimExpr, convert, shuffle, splat
from tilescout.ops.conv2d import Convolution
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.packed_weights import activation_offset
from tilescout.schedules.cpu.matrix import along_row, fill_with, padded_stride
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array

# Threads share the one row of a 1-D image in segments of this many pixels.
SEGMENT = 128
# Moving an element takes about as long as this many operations of a register tile.
_MOVE_COST = 16


@dataclass(frozen=True)
class ChannelsLastImage:
    """[image, row, column, group, channel], perhaps with a depth before the row."""

    array: Array
    sizes: tuple[int, ...]
    groups: int
    group_stride: int

    @property
    def pixel_stride(self) -> int:
        return self.groups * self.group_stride

    def offset(self, image: Index, *position: Index, group: Index = 0) -> Index:
        pixel = image
        for size, each in zip(self.sizes, position, strict=True):
            pixel = pixel * size + each
        return pixel * self.pixel_stride + group * self.group_stride


def read_image(
    frame: Frame, work: Convolution, target: Cpu, unit: MultiplyAdd | None = None, padded: bool = False
) -> ChannelsLastImage:
    """The input itself if its layout and type suit, and else a channels-last copy, which is `padded` on request.

    With a `unit`, it has the type that the unit multiplies, and each group's channels fill whole words.
    """
    writer, source, lanes = frame.writer, frame.activations, target.lanes
    group_stride = round_up(work.group_ic, unit.depth if unit else 1)
    shift = activation_offset(work, unit) if unit and work.quantised else 0
    readable = unit is None or (work.dtype == unit.left_dtype and group_stride == work.group_ic and not shift)
    window = [axis if padded else axis._replace(before=0, after=0) for axis in work.window]
    sizes, (*outer, across) = tuple(axis.padded for axis in window), window
    if work.layout == "nhwc" and readable and math.prod(sizes) == work.pixels:
        return ChannelsLastImage(source, sizes, work.groups, group_stride)

    dtype = unit.left_dtype if unit else work.dtype if work.quantised else "float32"
    size = work.n * math.prod(sizes) * work.groups * group_stride
    copy = ChannelsLastImage(writer.scratch("image", size, dtype), sizes, work.groups, group_stride)
    dtype = copy.array.stored_as
    # Groups with no gaps between them move as one.
    runs, run = (1, work.ic) if group_stride == work.group_ic else (work.groups, work.group_ic)

    def load(offset: Index, count: int, valid: int | None = None) -> PrimExpr:
        """In 32-bit lanes."""
        loaded = source.load(offset, count, valid)
        return (
            widen(loaded, work.dtype) if dtype == "float32" else convert(loaded, "int32") + splat(shift, count, "int32")
        )

    def fill_padding(offset: Index, pixels: int) -> None:
        fill_with(
            writer, copy.array, offset, pixels * copy.pixel_stride, tirx.const(work.zero_point + shift, dtype), lanes
        )

    def copy_row(image: Index, first: Index, width: int, to: Index) -> None:
        pieces, length = (1, width * work.ic) if group_stride == work.group_ic else (width * runs, run)
        for piece in writer.loop("piece", pieces):
            start, end = (image * work.pixels + first) * work.ic + piece * length, to + piece * group_stride

            def move(offset: Index, count: int, start: Index = start, end: Index = end) -> None:
                copy.array.store(end + offset, convert(load(start + offset, count), dtype))

            along_row(writer, length, lanes, move)

    def transpose_row(image: Index, first: Index, width: int, to: Index) -> None:
        plane = work.pixels
        for group in writer.loop("group", runs):
            for channel, channels in writer.pieces("channel", run, lanes):
                start = writer.let("start", (image * work.ic + group * run + channel) * plane + first)
                for column, columns in writer.pieces("column", width, lanes):
                    square = [load(start + lane * plane + column, lanes, columns) for lane in range(channels)]
                    pixels = transpose(writer.let, square + square[:1] * (lanes - channels))
                    for lane in range(columns):
                        offset = to + (column + lane) * copy.pixel_stride + group * group_stride + channel
                        copy.array.store(offset, convert(pixels[lane], dtype), channels)

    length, move_row = SEGMENT if work.is_1d else work.w, copy_row if work.layout == "nhwc" else transpose_row
    extents = {f"axis{number}": axis.padded for number, axis in enumerate(outer)} | {"part": ceil_div(work.w, length)}
    for image, *position, part in each_item(writer, target.threads, _MOVE_COST * size, image=work.n, **extents):
        start, row, inside = writer.let("row_start", copy.offset(image, *position, 0)), 0, []
        for axis, each in zip(outer, position, strict=True):
            row = row * axis.size + (each - axis.before)
            inside += [each >= axis.before, each < axis.before + axis.size] if axis.padded > axis.size else []
        with writer.when(both(*inside)):
            with writer.when(length >= work.w or part < 1):
                fill_padding(start, across.before)
                fill_padding(start + (across.before + work.w) * copy.pixel_stride, across.after)
            column = part * length if length < work.w else 0
            for width in writer.lengths(part, work.w, length):
                to = start + (across.before + column) * copy.pixel_stride
                # The gaps between groups meet weights of zero, which hide any integer and not a NaN.
                if group_stride > work.group_ic and not work.quantised:
                    fill_padding(to, width)
                move_row(image, row * work.w + column, width, to)
        with writer.otherwise():
            fill_padding(start, across.padded)
    return copy


class ChannelsLastOutput:
    """Stores accumulators that run along the channels. For NCHW it buffers them, and `finish` transposes them."""

    def __init__(self, frame: Frame, work: Convolution, target: Cpu) -> None:
        self._frame, self._work, self._target = frame, work, target
        self._pixels, self._stride = work.out_pixels, padded_stride(work.oc)
        buffered = work.layout == "nchw" and self._pixels > 1
        self._buffer = (
            frame.writer.scratch("sums", work.n * self._pixels * self._stride, work.sum_dtype) if buffered else None
        )

    def store(self, accumulator: PrimExpr, pixel: Index, channel: Index, valid: int) -> None:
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
                starts = [start + min(lane, pixels - 1) * self._stride for lane in range(lanes)]
                for channel, accumulator in self._channels(self._buffer, starts, down * lanes):
                    offset = (image * work.oc + channel) * self._pixels + across * lanes
                    self._frame.epilogue.store_pixels(accumulator, offset, channel, pixels)

    def _channels(self, buffer: Array, starts: list[Index], first: Index) -> Iterator[tuple[Index, PrimExpr]]:
        """Each channel of a square, with its vector of the pixels at `starts`."""
        writer, work, lanes = self._frame.writer, self._work, len(starts)
        pixel_axes = range(work.channel_axis + 1, len(work.output.shape))
        if any(each.step(pixel_axes) not in (0, 1) for each in work.epilogue.operands):
            # An epilogue that gathers is long, and a copy of it for each lane takes LLVM up to a minute.
            for lane in writer.loop("lane", smaller(lanes, work.oc - first)):
                gathered = shuffle([buffer.load(start + lane) for start in starts], range(lanes))
                yield first + lane, writer.let("sums", gathered)
            return
        square = [buffer.load(start, lanes) for start in starts]
        for lane, accumulator in enumerate(transpose(writer.let, square)[: work.oc]):
            with writer.when(lane < (work.oc % lanes or lanes) or first + lane < work.oc):
                yield first + lane, accumulator
