"""3x3 convolution by Winograd's F(2x2, 3x3) or F(4x4, 3x3): 2.25 or 4 times fewer multiplications, for more rounding.

A task transforms a block of patches (Winograd's tiles), runs a GEMM for each position in a patch, and transforms back,
all within its cache. A dilated convolution is an ordinary one on each phase of the dilation.

Bytes take F(2x2, 3x3) in 16-bit integers, which is exact. Without VNNI, x86 multiplies bytes no faster.
"""

import itertools
import math

from tilescout.backends.cpu.target import Cpu
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.cpu.multiply_add import FMA, PMADDUBSW, PMADDWD, MultiplyAdd, integer_unit
from tilescout.intrinsics.cpu.vector import widen
from tilescout.ir.builder import Index, both, ceil_div, larger, round_up, select, smaller
from tilescout.ir.operand import Operand
from tilescout.ir.sizes import highest, lowest, possible
from tilescout.ir.vectors import PrimExpr, convert, splat
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.conv.channels_last import ChannelsLastImage, ChannelsLastOutput, read_image
from tilescout.schedules.cpu.conv.winograd_transforms import SIZES, Transforms
from tilescout.schedules.cpu.gemm.blocking import sizes_up_to
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.micro_kernel import micro_kernel, prefetch_slices
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile, TileSpace
from tilescout.schedules.cpu.matrix import Matrix, padded_stride
from tilescout.schedules.cpu.tasks import each_task_with, share, useful_threads
from tilescout.schedules.cpu.writer import Array, Writer

# With fewer channels the transforms outweigh the GEMMs; with more, the check could miss a dropped term.
_CHANNELS = range(8, 4097)
# Four times a sum of so many channels' nine products of bytes fits int32.
_INTEGER_CHANNELS = range(8, 2**31 // (4 * 9 * 255 * 128) + 1)
_MOST_BLOCK_BYTES = 32 << 20
# A core gets about this many bytes from beyond L2 in the time of one vector multiply-add.
_BYTES_PER_MULTIPLY = 2


class Patches:
    """The output cut into patches of `size` by `size` pixels, and those into the tasks of one schedule."""

    def __init__(self, work: Conv2d, target: Cpu, knobs: Knobs) -> None:
        self.work, self.size, self.rows = work, knobs["size"], knobs["rows"]
        self.positions, self.width = (self.size + 2) ** 2, knobs["vectors"] * target.lanes
        self._extents = _extents(work, self.size)
        self.count = math.prod(self._extents.values())
        self.strips, self.panels = ceil_div(self.count, self.rows), ceil_div(work.oc, self.width)
        self.threads = useful_threads(target.threads, work.flops // 2)
        blocks = ceil_div(self.count, knobs["patch_block"])
        self.blocks = smaller(self.strips, round_up(blocks, self.threads) if highest(blocks) > 1 else 1)
        self.parts = min(self.panels, max(ceil_div(work.oc, knobs["oc_block"]), self.threads // lowest(self.blocks)))
        self.block_strips = ceil_div(self.strips, self.blocks)
        self.block = possible(self.block_strips)[-1] * self.rows
        self.unit = _unit(work)
        self.steps = ceil_div(work.ic, self.unit.depth)
        # In 32-bit words.
        self.input_stride = padded_stride(self.steps)
        # Odd numbers of cache lines, as a transform touches every position at once.
        self.position_stride = padded_stride(self.block * self.input_stride)
        self.product_stride = padded_stride(self.block * self.width)
        self.block_bytes = 4 * self.positions * (self.position_stride + self.product_stride)

    def transforms(self, writer: Writer) -> Transforms:
        return Transforms(writer.let, self.size, self.work.quantised)

    def in_words(self, array: Array, start: Index, stride: int) -> Matrix:
        return Matrix(array, start * self.unit.depth, stride * self.unit.depth)

    def pixels(self, writer: Writer, patch: Index, extra: int = 0) -> tuple[Index, list[Index], list[Index]]:
        """A patch's image, rows and columns in the output, with `extra` more of each."""
        image, *indices = writer.unflatten(patch, **self._extents)

        def along(phase: Index, step: Index, dilation: int) -> list[Index]:
            # Through a register, which TVM's simplifier does not look behind: it would take seconds over the divisions.
            first = writer.let("first", writer.variable("first", phase + step * self.size * dilation).value)
            return [first + each * dilation for each in range(self.size + extra)]

        rows, columns = map(along, indices[:2], indices[2:], self.work.dilation)
        return image, rows, columns


def _unit(work: Conv2d) -> MultiplyAdd:
    return PMADDWD if work.quantised else FMA


def _sizes(work: Conv2d) -> tuple[int, ...]:
    return SIZES[:1] if work.quantised else SIZES


def _extents(work: Conv2d, size: int) -> dict[str, int]:
    down, across = work.dilation
    phases = {"row_phase": min(down, work.out_h), "column_phase": min(across, work.out_w)}
    return {
        "image": work.n,
        **phases,
        "down": ceil_div(work.out_h, down * size),
        "across": ceil_div(work.out_w, across * size),
    }


def _tiles(work: Conv2d, target: Cpu, size: int) -> TileSpace:
    return TileSpace(target, math.prod(_extents(work, size).values()), work.oc, _unit(work))


def _cost(work: Conv2d, target: Cpu, size: int) -> float:
    """A rough time, as a share of the direct method's: the GEMMs, the transforms, and fetching the weights."""
    patches, fetch = _tiles(work, target, size).m, 4 * target.lanes / _BYTES_PER_MULTIPLY
    per_patch = 1 + (12 if work.quantised else 24) * (1 / work.ic + 1 / work.oc)
    return (size + 2) ** 2 * (patches * per_patch + fetch) / (9 * (work.n * work.out_h * work.out_w + fetch / 4))


def share_of_direct(work: Conv2d, target: Cpu) -> float:
    """Its estimated time over that of a direct convolution, or 1 for a workload that it declines."""
    try:
        Winograd().knobs(work, target)
    except ScheduleError:
        return 1.0
    return min(_cost(work, target, size) for size in _sizes(work))


@register
class Winograd(Family[Conv2d, Cpu]):
    name = "winograd"
    op = "conv2d"
    other_ops = ("conv",)
    target = "cpu"
    takes_ranges = True
    algo = "winograd"
    error_growth = 4.0

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        if (work.kernel, work.stride, work.groups) != ((3, 3), (1, 1), 1) or len(work.window) > 2:
            raise ScheduleError("it is for a 3x3 kernel with no stride or groups.")
        if work.quantised and integer_unit(target, work.narrow_weights) not in (PMADDWD, PMADDUBSW):
            raise ScheduleError("for integers, it is for x86 without VNNI.")
        if work.ic not in (channels := _INTEGER_CHANNELS if work.quantised else _CHANNELS):
            raise ScheduleError(f"it is for ic from {channels[0]} to {channels[-1]}.")
        tiles = _tiles(work, target, SIZES[0])
        return (
            {"size": _sizes(work)}
            | tiles.ranges()
            | {
                "patch_block": sizes_up_to(tiles.m, 6, 512),
                "oc_block": sizes_up_to(work.oc, 32, 4096),
                "unroll": [1, 2, 4],
            }
        )

    def default(self, work: Conv2d, target: Cpu) -> Knobs:
        size = min(_sizes(work), key=lambda size: _cost(work, target, size))
        # Weights that stay in L2 leave small blocks free to stay there too; others must be shared by many patches.
        resident = 4 * (size + 2) ** 2 * work.ic // _unit(work).depth * work.oc <= target.l2_bytes // 2
        blocks = {"patch_block": 16 if resident else 64, "oc_block": 4096, "unroll": 2}
        return {"size": size} | _tiles(work, target, size).default() | blocks

    def check(self, work: Conv2d, target: Cpu, knobs: Knobs) -> None:
        _tiles(work, target, knobs["size"]).check(knobs)
        if (needed := Patches(work, target, knobs).block_bytes) > _MOST_BLOCK_BYTES:
            raise ScheduleError(f"This block needs {needed:,} bytes a thread, and the limit is {_MOST_BLOCK_BYTES:,}.")

    def features(self, work: Conv2d, target: Cpu, knobs: Knobs) -> dict[str, float]:
        patches = Patches(work, target, knobs)
        return _tiles(work, target, knobs["size"]).features(knobs) | {
            "relative_work": _cost(work, target, knobs["size"]),
            "l2_share": patches.block_bytes / target.l2_bytes,
            "left_reuse": work.oc / patches.parts,
            "right_reuse": patches.block,
            "tasks_per_thread": patches.blocks * patches.parts / patches.threads,
        }

    def priority(self, work: Conv2d, target: Cpu) -> float:
        return 3 if share_of_direct(work, target) < 0.9 else 0.5

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        patches, lanes = Patches(work, target, knobs), target.lanes
        positions, width, steps, unit = patches.positions, patches.width, patches.steps, patches.unit
        shape = patches.panels, positions, steps, width * unit.depth
        layout = Operand("weight_panels", shape, unit.right_dtype, constant=True)
        frame = Frame(work, layout, lambda writer, weight, packed: _pack(writer, patches, weight, packed, lanes))
        writer, image, output = frame.writer, read_image(frame, work, target), ChannelsLastOutput(frame, work, target)

        def allocate() -> tuple[Array, Array]:
            inputs = writer.scratch("inputs", positions * patches.position_stride * unit.depth, unit.left_dtype)
            return inputs, writer.scratch("products", positions * patches.product_stride, unit.accumulator_dtype)

        tasks = patches.blocks * patches.parts
        for task, (inputs, products) in each_task_with(writer, tasks, patches.threads, allocate):
            block, part = writer.unflatten(task, block=patches.blocks, part=patches.parts)
            first, last = (writer.let("strip", each) for each in share(patches.strips, patches.blocks, block))
            count = writer.let("count", smaller(last * patches.rows, patches.count) - first * patches.rows)
            for slot in writer.loop("slot", count):
                into = patches.in_words(inputs, slot * patches.input_stride, patches.position_stride)
                _transform_input(writer, patches, image, first * patches.rows + slot, into, lanes)
            for panel in writer.loop("panel", *reversed(share(patches.panels, patches.parts, part))):
                for position in writer.loop("position", positions):
                    weights = patches.in_words(frame.weights, (panel * positions + position) * (steps * width), width)
                    a = patches.in_words(inputs, position * patches.position_stride, patches.input_stride)
                    result = Matrix(products, position * patches.product_stride, width)
                    for strip in writer.loop("strip", last - first):
                        upcoming = prefetch_slices(weights.at(steps, 0), steps, patches.block_strips, strip)
                        for rows in writer.lengths(first + strip, patches.count, patches.rows):
                            for columns in writer.lengths(panel, work.oc, width):
                                tile, top = RegisterTile(writer, lanes, rows, columns, unit), strip * patches.rows
                                a_rows = a.at(top, 0).rows(writer, rows)
                                micro_kernel(writer, tile, a_rows, weights, steps, knobs, upcoming=upcoming)
                                for row, vector in tile.indices():
                                    products.store(result.offset(top + row, vector * lanes), tile[row, vector])
                for slot in writer.loop("slot", count):
                    pixels = patches.pixels(writer, first * patches.rows + slot)
                    for vector in writer.loop("vector", ceil_div(smaller(width, work.oc - panel * width), lanes)):
                        patch = Matrix(products, slot * width + vector * lanes, patches.product_stride)
                        channel = writer.let("channel", panel * width + vector * lanes)
                        _transform_output(writer, patches, patch, output, pixels, channel, lanes)
        output.finish()
        return frame.program()


def _pack(writer: Writer, patches: Patches, weight: Array, packed: Array, lanes: int) -> None:
    work, width, depth = patches.work, patches.width, patches.unit.depth

    def value(output: Index, channel: Index, tap: int) -> PrimExpr:
        stored = weight.load(work.weight_layout.offset(output, smaller(channel, work.ic - 1), tap))
        if not work.quantised:
            return widen(stored, weight.dtype)
        return select(channel < work.ic, convert(stored, packed.dtype), packed.zeros(1))

    for panel, taps in each_task_with(
        writer, patches.panels, patches.threads, lambda: writer.scratch("taps", 9 * width * depth, packed.dtype)
    ):
        for step in writer.loop("term", patches.steps):
            for column in writer.loop("column", width):
                output = smaller(panel * width + column, work.oc - 1)
                for tap, within in itertools.product(range(9), range(depth)):
                    taps.store((tap * width + column) * depth + within, value(output, step * depth + within, tap))
            for column, _ in writer.pieces("column", width, lanes):
                loaded = [taps.load((tap * width + column) * depth, lanes * depth) for tap in range(9)]
                square = patches.transforms(writer).weights([loaded[:3], loaded[3:6], loaded[6:]])
                for position, each in enumerate(itertools.chain(*square)):
                    row = (panel * patches.positions + position) * patches.steps + step
                    packed.store((row * width + column) * depth, each)


def _transform_input(
    writer: Writer, patches: Patches, image: ChannelsLastImage, patch: Index, into: Matrix, lanes: int
) -> None:
    work, lanes = patches.work, lanes * patches.unit.depth
    number, rows, columns = patches.pixels(writer, patch, extra=2)
    rows, columns = [row - work.pad[0] for row in rows], [column - work.pad[1] for column in columns]

    def load(row: Index, column: Index, channel: Index, valid: int, whole: bool) -> PrimExpr:
        # In the padding, the nearest pixel is loaded and then dropped.
        nearest = (
            (row, column) if whole else (smaller(larger(row, 0), work.h - 1), smaller(larger(column, 0), work.w - 1))
        )
        value = image.array.load(image.offset(number, *nearest) + channel, lanes, valid)
        if work.quantised:
            value = convert(value, "int16") - splat(work.zero_point, lanes, "int16")
        else:
            value = widen(value, image.array.dtype)
        inside = whole or both(row >= 0, row < work.h, column >= 0, column < work.w)
        return writer.let("input", select(inside, writer.let("loaded", value), into.array.zeros(lanes)))

    for whole in writer.cases(both(rows[0] >= 0, rows[-1] < work.h, columns[0] >= 0, columns[-1] < work.w)):
        for channel, valid in writer.pieces("channel", work.ic, lanes):
            square = [[load(row, column, channel, valid, whole) for column in columns] for row in rows]
            for position, value in enumerate(itertools.chain(*patches.transforms(writer).inputs(square))):
                into.array.store(into.offset(position, channel), value)


def _transform_output(
    writer: Writer,
    patches: Patches,
    products: Matrix,
    output: ChannelsLastOutput,
    pixels: tuple[Index, list[Index], list[Index]],
    channel: Index,
    lanes: int,
) -> None:
    work, side, (image, rows, columns) = patches.work, patches.size + 2, pixels
    sums = [products.array.load(products.offset(position, 0), lanes) for position in range(patches.positions)]
    outputs = patches.transforms(writer).outputs([sums[row * side : (row + 1) * side] for row in range(side)])
    for valid in writer.lengths(channel // lanes, work.oc, lanes):
        for row, line in zip(rows, outputs, strict=True):
            for column, value in zip(columns, line, strict=True):
                with writer.when(both(row < work.out_h, column < work.out_w)):
                    output.store(value, (image * work.out_h + row) * work.out_w + column, channel, valid)
