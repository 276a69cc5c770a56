"""Direct convolution for NCHW, with vectors along the pixels: nothing is transposed, and few channels cost nothing.

A task copies a band of rows into planes with one pitch, a plane for each phase of the stride. Every tap is then a fixed
offset from the output pixel, so a vector may run on from one row into the next. The band of a 1-D image is a
segment of its one row, and in three dimensions each tap along the depth has planes of its own, as a channel has.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.vector import widen
from tilescout.ir.builder import Index, both, ceil_div, larger, smaller
from tilescout.ir.operand import Operand
from tilescout.ir.vectors import PrimExpr, shuffle, splat
from tilescout.ops.conv import POINT
from tilescout.ops.conv2d import Conv2d
from tilescout.ops.matrix_layout import floor_divide
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, TileSpace
from tilescout.schedules.cpu.matrix import Matrix, along_row, fill_with, padded_stride, prefetch_block
from tilescout.schedules.cpu.tasks import each_task_with, share, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer

_MOST_BAND_BYTES = 32 << 20
# Taps are written out one by one up to this many, and beyond it a row of them at a time.
_MOST_UNROLLED_TAPS = 9
# The phases of a stride are written out too.
_MOST_STRIDE = 4
_MOST_KERNEL_WIDTH = 31
# A strip's weight for one of its rows, a channel of the band, and a tap.
Weights = Callable[[int, Index, Index], PrimExpr]


class Band:
    """The copy of the input under about `most_rows` output rows: [channel, row phase, column phase, row, column]."""

    def __init__(self, work: Conv2d, most_rows: int, most_columns: int | None = None) -> None:
        self.work, self.depth = work, work.window[0] if len(work.window) > 2 else POINT
        self.down = ceil_div(work.out_h, most_rows)
        self.rows, self.columns = ceil_div(work.out_h, self.down), min(most_columns or work.out_w, work.out_w)
        self.across = ceil_div(work.out_w, self.columns)
        self.count = self.depth.out * self.down * self.across
        self.channels = work.group_ic * self.depth.kernel
        self.height = self.rows + (work.span[0] - 1) // work.stride[0]
        self.pitch = self.columns + (work.span[1] - 1) // work.stride[1]
        self.pixels = (self.rows - 1) * self.pitch + self.columns
        self.plane = self.height * self.pitch
        self.channel_stride = padded_stride(work.stride[0] * work.stride[1] * self.plane)
        # A last vector reads past the last plane.
        self.size = self.channels * self.channel_stride + 16

    def tap(self, row: Index, column: Index) -> Index:
        """The offset from an output pixel to its input."""
        (down, across), stride = (row * self.work.dilation[0], column * self.work.dilation[1]), self.work.stride
        phase = down % stride[0] * stride[1] + across % stride[1]
        return phase * self.plane + down // stride[0] * self.pitch + across // stride[1]

    def corner(self, writer: Writer, number: Index) -> tuple[Index, Index, Index]:
        """The depth, row and column of a band's first output pixel."""
        if self.count == self.down:
            return 0, writer.let("top", number * self.rows), 0
        layer, down, across = writer.unflatten(number, layer=self.depth.out, down=self.down, across=self.across)
        return layer, writer.let("top", down * self.rows), writer.let("left", across * self.columns)

    def fill(
        self, writer: Writer, source: Array, start: Index, corner: Sequence[Index], copy: Array, lanes: int
    ) -> None:
        """From the group's planes at `start`. The padding beside whole rows is never written, and stays zero."""
        work, depth, (down, across), (first_layer, first_row, left) = self.work, self.depth, self.work.stride, corner
        if self.across > 1:
            self._fill_segment(writer, source, start, left, copy, lanes)
            return
        for channel in writer.loop("channel", self.channels):
            plane, inside = channel, []
            if depth != POINT:
                layer = first_layer * depth.stride + channel % depth.kernel * depth.dilation - depth.before
                plane, inside = channel // depth.kernel * depth.size + layer, [layer >= 0, layer < depth.size]
            for line in writer.loop("line", self.height * down):
                row = writer.let("row", first_row * down + line - work.pad[0])
                to = channel * self.channel_stride + line % down * across * self.plane + line // down * self.pitch
                with writer.when(both(row >= 0, row < work.h, *inside)):
                    for phase, (first, column, length) in enumerate(self._phases):
                        end = writer.let("to", to + phase * self.plane + first)
                        begin = writer.let("from", start + (plane * work.h + row) * work.w + column)
                        _copy_strided(writer, source, begin, across, copy, end, length, lanes)
                with writer.otherwise():
                    for phase, (first, _, length) in enumerate(self._phases):
                        end = writer.let("to", to + phase * self.plane + first)
                        fill_with(writer, copy, end, length, splat(0.0, 1), lanes)

    def _fill_segment(self, writer: Writer, source: Array, start: Index, left: Index, copy: Array, lanes: int) -> None:
        work, stride = self.work, self.work.stride[1]
        for phase in range(stride):
            column = writer.let("column", left * stride + phase - work.pad[1])
            # The offsets of the phase that lie in the image.
            first = writer.let("first", smaller(larger(ceil_div(-column, stride), 0), self.pitch))
            last = writer.let("last", smaller(larger(ceil_div(work.w - column, stride), first), self.pitch))
            for channel in writer.loop("channel", self.channels):
                to = writer.let("to", channel * self.channel_stride + phase * self.plane)
                begin = writer.let("from", start + channel * work.w + column + first * stride)
                fill_with(writer, copy, to, first, splat(0.0, 1), lanes)
                _copy_strided(writer, source, begin, stride, copy, to + first, last - first, lanes)
                fill_with(writer, copy, to + last, self.pitch - last, splat(0.0, 1), lanes)

    @cached_property
    def _phases(self) -> list[tuple[int, int, int]]:
        """For each column phase: its first offset past the padding, the image's column there, and how many follow."""
        work, stride = self.work, self.work.stride[1]
        firsts = [max(0, ceil_div(work.pad[1] - phase, stride)) for phase in range(stride)]
        columns = [first * stride + phase - work.pad[1] for phase, first in enumerate(firsts)]
        return [
            (first, column, max(0, min(self.pitch - first, ceil_div(work.w - column, stride))))
            for first, column in zip(firsts, columns, strict=True)
        ]


def _copy_strided(
    writer: Writer, source: Array, start: Index, stride: int, copy: Array, to: Index, length: Index, lanes: int
) -> None:
    def move(offset: Index, count: int) -> None:
        first = start + offset * stride
        if stride == 1 or count == 1:
            copy.store(to + offset, widen(source.load(first, count), source.dtype))
            return
        # The last load ends at the last element wanted, so that it cannot pass the end of the array.
        loads = [*range(0, (stride - 1) * count, count), (count - 1) * stride + 1 - count]
        picks = [lane * stride + (stride - 1) * (lane * stride >= (stride - 1) * count) for lane in range(count)]
        copy.store(
            to + offset, shuffle([widen(source.load(first + each, count), source.dtype) for each in loads], picks)
        )

    if not isinstance(length, int):
        along_row(writer, length, lanes, move)
    elif length:
        along_row(writer, length, min(lanes, 1 << length.bit_length() - 1), move)


def _band(work: Conv2d, target: Cpu, knobs: Knobs) -> Band:
    if work.is_1d:
        return Band(work, 1, knobs["band_tiles"] * knobs["vectors"] * target.lanes)
    return Band(work, knobs["band_rows"])


def _tiles(work: Conv2d, target: Cpu) -> TileSpace:
    return TileSpace(target, work.group_oc, Band(work, work.out_h).pixels)


@register
class PlanesConv(Family[Conv2d, Cpu]):
    name = "planes"
    op = "conv2d"
    other_ops = ("conv",)
    target = "cpu"
    takes_ranges = True
    algo = "direct"

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        if work.layout != "nchw" or work.quantised:
            raise ScheduleError("it is for floats in NCHW.")
        if max(work.stride) > _MOST_STRIDE or work.kernel[1] > _MOST_KERNEL_WIDTH:
            raise ScheduleError(f"it is for strides up to {_MOST_STRIDE} and kernels up to {_MOST_KERNEL_WIDTH} wide.")
        name, most = ("band_tiles", ceil_div(work.out_w, target.lanes)) if work.is_1d else ("band_rows", work.out_h)
        blocks = {name: [1, *sizes_up_to(most, 2, 256)], "oc_block": sizes_up_to(work.group_oc, 16, 4096)}
        return _tiles(work, target).ranges() | blocks

    def default(self, work: Conv2d, target: Cpu) -> Knobs:
        """A band fills half of L2, or of L1 where few outputs share it, and each thread has a few tasks."""
        room = (target.l2_bytes if work.terms > 256 else target.l1_bytes) // 2
        tile, whole = _tiles(work, target).default() | {"oc_block": 4096}, Band(work, work.out_h)
        bands = ceil_div(2 * target.threads, work.n * work.groups * whole.count)
        if work.is_1d:
            width = tile["vectors"] * target.lanes
            fitting = room // (8 * work.group_ic * work.stride[1] * width)
            return tile | {"band_tiles": max(1, min(fitting, work.out_w // (2 * bands * width)))}
        fitting = room // (4 * whole.channels * work.w * work.stride[0])
        least = ceil_div(16 * target.lanes, work.out_w)
        return tile | {"band_rows": max(least, min(fitting, ceil_div(work.out_h, bands)))}

    def check(self, work: Conv2d, target: Cpu, knobs: Knobs) -> None:
        _tiles(work, target).check(knobs)
        if (needed := 4 * _band(work, target, knobs).size) > _MOST_BAND_BYTES:
            raise ScheduleError(f"This band needs {needed:,} bytes a thread, and the limit is {_MOST_BAND_BYTES:,}.")

    def features(self, work: Conv2d, target: Cpu, knobs: Knobs) -> dict[str, float]:
        band = _band(work, target, knobs)
        tasks = work.n * work.groups * band.count * self._parts(work, target, knobs)
        return TileSpace(target, work.group_oc, band.pixels).features(knobs) | {
            "l2_share": 4 * band.size / target.l2_bytes,
            "padding_waste": band.count * band.pixels / work.out_pixels - 1,
            "right_reuse": work.group_oc / self._parts(work, target, knobs),
            "tasks_per_thread": tasks / target.threads,
        }

    def priority(self, work: Conv2d, target: Cpu) -> float:
        few_channels = min(work.group_ic, work.group_oc) < 2 * target.lanes
        long_row = work.is_1d and work.out_w >= 4 * target.lanes
        return 4 if long_row or (few_channels and work.out_w >= target.lanes // 2) else 1.5

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        band, lanes, rows = _band(work, target, knobs), target.lanes, knobs["rows"]
        strips, parts = ceil_div(work.group_oc, rows), self._parts(work, target, knobs)
        layout = Operand("weight_strips", (work.groups, strips, work.terms, rows), "float32", constant=True)

        def pack(writer: Writer, weight: Array, packed: Array) -> None:
            for strip in writer.loop("strip", work.groups * strips):
                for row in writer.loop("row", rows):
                    channel = strip // strips * work.group_oc + smaller(strip % strips * rows + row, work.group_oc - 1)
                    for k_index in writer.loop("term", work.terms):
                        stored = weight.load(work.weight_layout.offset(channel, *floor_divide(k_index, work.taps)))
                        value = widen(stored, weight.dtype)
                        packed.store((strip * work.terms + k_index) * rows + row, value)

        # Weights that change are read as they lie, since packing them would take longer than it saves.
        packed = work.inputs[1].constant
        frame = Frame(work, layout, pack) if packed else Frame(work)

        def weights_of(group: Index, strip: Index) -> Weights:
            if packed:
                start = writer.let("weights", (group * strips + strip) * work.terms * rows)
                return lambda row, channel, tap: frame.weights.load(start + (channel * flat_taps + tap) * rows + row)

            def load(row: int, channel: Index, tap: Index) -> PrimExpr:
                (member, layer), output = floor_divide(channel, band.depth.kernel), group * work.group_oc + strip * rows
                offset = work.weight_layout.offset(output + row, member, layer * flat_taps + tap)
                return widen(frame.weights.load(offset), frame.weights.dtype)

            return load

        flat_taps = work.kernel[0] * work.kernel[1]
        writer, result_stride = frame.writer, padded_stride(band.pixels + lanes)

        def allocate() -> tuple[Array, Array]:
            copy = writer.scratch("band", band.size)
            fill_with(writer, copy, 0, band.size, splat(0.0, 1), lanes)
            return copy, writer.scratch("sums", rows * result_stride)

        extents = {"image": work.n, "group": work.groups, "band": band.count, "part": parts}
        tasks, threads = work.n * work.groups * band.count * parts, useful_threads(target.threads, work.flops)
        for task, (copy, results) in each_task_with(writer, tasks, threads, allocate):
            image, group, number, part = writer.unflatten(task, **extents)
            layer, top, left = corner = band.corner(writer, number)
            planes = (image * work.groups + group) * work.group_ic * work.pixels
            band.fill(writer, frame.activations, planes, corner, copy, lanes)
            columns = band.columns if work.out_w % band.columns == 0 else smaller(band.columns, work.out_w - left)
            first, last = share(strips, parts, part)
            for strip in writer.loop("strip", last, first):
                weights = weights_of(group, strip)
                plane = (image * work.oc + group * work.group_oc + strip * rows) * band.depth.out + layer
                origin = writer.let("corner", (plane * work.out_h + top) * work.out_w + left)
                out = Matrix(frame.epilogue.out, origin, work.out_pixels)
                for channels in writer.lengths(strip, work.group_oc, rows):
                    for pixel, pixels in writer.pieces("pixel", band.pixels, knobs["vectors"] * lanes):
                        tile = RegisterTile(writer, lanes, channels, pixels)
                        # Prefetched during the multiply-adds, so that the stores do not each miss the cache.
                        prefetch_block(writer, out.at(0, pixel), channels, pixels)
                        _convolve(writer, tile, band, copy, pixel, weights)
                        for row, vector in tile.indices():
                            results.store(row * result_stride + pixel + vector * lanes, tile[row, vector])
                for row in writer.loop("row", smaller(rows, work.group_oc - strip * rows)):
                    channel = writer.let("channel", group * work.group_oc + strip * rows + row)
                    for line in writer.loop("line", smaller(band.rows, work.out_h - top)):
                        start = writer.let("start", out.offset(row, line * work.out_w))

                        def finish(column: Index, count: int) -> None:
                            value = results.load(row * result_stride + line * band.pitch + column, count)  # noqa: B023
                            frame.epilogue.store_pixels(value, start + column, channel)  # noqa: B023

                        along_row(writer, columns, min(lanes, 1 << work.out_w.bit_length() - 1), finish)
        return frame.program()

    @staticmethod
    def _parts(work: Conv2d, target: Cpu, knobs: Knobs) -> int:
        """The number of tasks that share a band's output channels: more than `oc_block` asks, if threads would idle."""
        bands = work.n * work.groups * _band(work, target, knobs).count
        wanted = max(ceil_div(work.group_oc, knobs["oc_block"]), ceil_div(target.threads, bands))
        return min(wanted, ceil_div(work.group_oc, knobs["rows"]))


def _convolve(writer: Writer, tile: RegisterTile, band: Band, copy: Array, pixel: Index, weights: Weights) -> None:
    height, width = band.work.kernel
    for channel in writer.loop("channel", band.channels):
        for tap_row in range(height) if height * width <= _MOST_UNROLLED_TAPS else writer.loop("tap_row", height):
            line = writer.let("line", channel * band.channel_stride + pixel + band.tap(tap_row, 0))
            for tap in range(width):
                number, b = tap_row * width + tap, line + band.tap(0, tap)
                tile.accumulate(
                    lambda row: weights(row, channel, number),  # noqa: B023
                    lambda vector: copy.load(b + vector * tile.lanes, tile.lanes),  # noqa: B023
                )
