"""Convolution with many narrow groups on tensor cores.

As an implicit GEMM, each group would gather a few bytes of every pixel, once for each tap. Here a block copies a patch
of the image for several groups to shared memory once, and ldmatrix gathers the taps from there.
"""

from tilescout.backends.cuda.target import WARP, Cuda
from tilescout.errors import ScheduleError
from tilescout.family import Family, Knobs, Program, Ranges, register
from tilescout.intrinsics.ptx import mma, transfers
from tilescout.ir.builder import Index, Registers, both, ceil_div, smaller
from tilescout.ir.dtypes import HALVES
from tilescout.ir.vectors import PrimExpr
from tilescout.ops import Conv2d
from tilescout.schedules.cuda.common.epilogue import store_results
from tilescout.schedules.cuda.common.gemm_chunked import ChunkedGemm
from tilescout.schedules.cuda.common.resources import Footprint
from tilescout.schedules.cuda.common.shared_tile import SharedTile, pitch
from tilescout.schedules.cuda.common.writer import Call
from tilescout.schedules.cuda.sm80.gemm import require_mma

# The halves in a chunk, which is also the output channels of one warp.
_RUN = mma.COLUMNS
# A lane holds a register of weights for each chunk of a filter.
_MOST_CHUNKS = 32
_MOST_WARPS = 16


@register
class Grouped(Family[Conv2d, Cuda]):
    """A block has `rows` by `columns` output pixels of `groups` groups, and a warp for every 8 output channels."""

    name = "grouped"
    op = "conv2d"
    other_ops = ("conv",)
    target = "cuda"
    takes_ranges = True
    algo = "direct"

    def knobs(self, work: Conv2d, target: Cuda) -> Ranges:
        require_mma(work.dtype, work.weight_dtype, target)
        if work.groups == 1 or work.layout != "nhwc" or work.dtype not in HALVES or len(work.window) > 2:
            raise ScheduleError("it is for several groups of 16-bit floats in the layout nhwc, along one or two axes.")
        # Wider groups fill whole sectors, and mma is then faster.
        if not {work.group_ic, work.group_oc} <= {_RUN, 2 * _RUN}:
            raise ScheduleError(f"it is for groups of {_RUN} or {2 * _RUN} channels.")
        if work.terms > _MOST_CHUNKS * _RUN:
            raise ScheduleError("a group's weights do not fit a warp's registers.")
        ranges: Ranges = {
            "rows": _even_parts(work.out_h, (1, 2, 4, 8, 16)),
            "columns": _even_parts(work.out_w, (8, 16, 32, 64)),
            "groups": [each for each in range(1, _MOST_WARPS * _RUN // work.group_oc + 1) if work.groups % each == 0],
        }
        self.check(work, target, {name: values[0] for name, values in ranges.items()})
        return ranges

    def default(self, work: Conv2d, target: Cuda) -> Knobs:
        """Whole cache lines of each pixel, and the most rows that leave several blocks to each multiprocessor."""
        ranges = self.knobs(work, target)
        groups = max(each for each in ranges["groups"] if each == 1 or each * work.group_oc <= 8 * _RUN)
        columns = max(each for each in ranges["columns"] if each <= 32)
        points = [{"rows": rows, "columns": columns, "groups": groups} for rows in ranges["rows"]]
        patches = [(each, _Patch(work, each)) for each in points]
        small = [each for each, patch in patches if patch.footprint.resident(target) >= 3]
        many = [each for each, patch in patches if each in small and patch.blocks >= 2 * target.multiprocessors]
        return many[-1] if many else points[0] if small else {name: values[0] for name, values in ranges.items()}

    def check(self, work: Conv2d, target: Cuda, knobs: Knobs) -> None:
        _Patch(work, knobs).footprint.check(target)

    def features(self, work: Conv2d, target: Cuda, knobs: Knobs) -> dict[str, float]:
        patch = _Patch(work, knobs)
        halo = patch.height * patch.width / patch.pixels
        return patch.footprint.features(target, patch.blocks) | {"halo": halo}

    def priority(self, work: Conv2d, target: Cuda) -> float:
        return 3

    def schedule(self, work: Conv2d, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        _Block(call, _Patch(work, knobs), target).write()
        return call.program()


def _even_parts(length: int, sizes: tuple[int, ...]) -> list[int]:
    """For each size, the least that cuts the length into as many parts."""
    return sorted({ceil_div(length, ceil_div(length, size)) for size in sizes})


class _Patch:
    """The sizes of one block's work."""

    def __init__(self, work: Conv2d, knobs: Knobs) -> None:
        self.work, self.rows, self.columns, self.groups = work, knobs["rows"], knobs["columns"], knobs["groups"]
        self.pixels, self.warps = self.rows * self.columns, self.groups * work.group_oc // _RUN
        # Of its inputs.
        self.height = (self.rows - 1) * work.stride[0] + work.span[0]
        self.width = (self.columns - 1) * work.stride[1] + work.span[1]
        self.chunks = self.groups * work.group_ic // _RUN
        self.grid = work.n, ceil_div(work.out_h, self.rows), ceil_div(work.out_w, self.columns)
        self.blocks = self.grid[0] * self.grid[1] * self.grid[2] * work.groups // self.groups
        # A pixel's sums in shared memory. The padding spreads a warp's stores over the banks.
        self.sums_pitch = 4 * _RUN * (self.warps | 1)
        self.sums_bytes = ceil_div(self.pixels, mma.ROWS) * mma.ROWS * self.sums_pitch
        shared_bytes = self.height * self.width * pitch(self.chunks) + self.sums_bytes
        self.footprint = Footprint(self.warps * WARP, 2 * work.terms // _RUN + 32, shared_bytes)


class _Block:
    def __init__(self, call: Call, patch: _Patch, target: Cuda) -> None:
        self._patch, self._work, self._gemm = patch, patch.work, ChunkedGemm(patch.work, widened=False, im2col=False)
        self._weights, footprint = self._gemm.operands(call)[1], patch.footprint
        self._writer = writer = call.kernel("grouped", patch.blocks, footprint.threads, footprint.launch_bound(target))
        self._inputs = SharedTile(writer, 1, patch.height * patch.width, patch.chunks)
        self._sums = writer.shared(patch.sums_bytes)
        self._image, down, across, first = writer.unflatten(
            writer.block[0], *patch.grid, self._work.groups // patch.groups
        )
        self._top, self._left, self._first_group = down * patch.rows, across * patch.columns, first * patch.groups
        self._warp, self._lane = writer.unflatten(writer.thread, patch.warps, WARP)

    def write(self) -> None:
        writer = self._writer
        self._inputs.fill(0, self._input)
        writer.evaluate(transfers.commit_copies())
        group, run = writer.unflatten(self._warp, self._patch.groups, self._work.group_oc // _RUN)
        weights = self._load_weights(self._first_group + group, run * _RUN + (self._lane >> 2))
        writer.evaluate(transfers.wait_for_copies(0))
        writer.synchronise()
        for first in writer.loop("first", self._patch.pixels, 0, mma.ROWS, unroll=2):
            self._multiply(first, group, weights)
        writer.synchronise()
        self._store()

    def _input(self, pixel: Index, chunk: Index) -> tuple[PrimExpr, Index]:
        work, writer = self._work, self._writer
        down, across = writer.unflatten(pixel, self._patch.height, self._patch.width)
        row = writer.let("row", self._top * work.stride[0] + down - work.pad[0])
        column = writer.let("column", self._left * work.stride[1] + across - work.pad[1])
        offset = self._gemm.input_offset(
            self._first_group, (self._image * work.h + row) * work.w + column, chunk * _RUN
        )
        return writer.array("x").address(offset), both(row >= 0, row < work.h, column >= 0, column < work.w)

    def _load_weights(self, group: Index, channel: Index) -> Registers:
        """This lane's word of each chunk of one filter. An odd number of chunks ends in zeros."""
        writer, chunks = self._writer, self._work.terms // _RUN
        words = writer.registers("weights", chunks + chunks % 2, "uint32", fill=0)
        for chunk in writer.unrolled("chunk", chunks):
            offset, _ = self._weights.locate(writer, group, channel, chunk * _RUN + (self._lane & 3) * 2)
            address = writer.array(self._weights.memory).address(offset)
            writer.evaluate(transfers.load("global.nc", [words[chunk]], address))
        return words

    def _multiply(self, first: Index, group: Index, weights: Registers) -> None:
        """This warp's channels of 16 pixels, into shared memory."""
        work, patch, writer, lane = self._work, self._patch, self._writer, self._lane
        down, across = writer.unflatten(smaller(first + (lane & 15), patch.pixels - 1), patch.rows, patch.columns)
        corner = writer.let("corner", down * work.stride[0] * patch.width + across * work.stride[1])
        sums, per_tap, chunks = writer.registers("sums", 4, fill=0), work.group_ic // _RUN, work.terms // _RUN
        for step in range(0, chunks, 2):
            *tap, within = writer.unflatten(smaller(step + (lane >> 4), chunks - 1), *work.kernel, per_tap)
            pixel = corner + tap[0] * work.dilation[0] * patch.width + tap[1] * work.dilation[1]
            words = writer.registers("inputs", 4, "uint32")
            writer.evaluate(mma.load_matrices(words[:], self._inputs.address(0, pixel, group * per_tap + within)))
            for unused in (2, 3) if step + 1 == chunks else ():
                words[unused] = 0
            writer.evaluate(mma.multiply(sums[:], words[:], weights.run(step, 2), work.dtype, work.weight_dtype))
        for lower in (0, 1):
            place = (first + (lane >> 2) + 8 * lower) * patch.sums_pitch + 4 * (self._warp * _RUN + (lane & 3) * 2)
            writer.evaluate(transfers.store("shared", self._sums + place, sums.run(2 * lower, 2)))

    def _store(self) -> None:
        """Neighbouring threads take neighbouring channels, so that whole lines are written."""
        work, patch, writer = self._work, self._patch, self._writer
        first, run = writer.unflatten(writer.thread, WARP, patch.warps)
        channel = writer.let("channel", self._first_group * work.group_oc + run * _RUN)
        for each in writer.loop("each", patch.pixels, 0, WARP):
            pixel = writer.let("pixel", first + each)
            down, across = writer.unflatten(pixel, patch.rows, patch.columns)
            row, column = writer.let("row", self._top + down), writer.let("column", self._left + across)
            with writer.when(both(pixel < patch.pixels, row < work.out_h, column < work.out_w)):
                sums = writer.registers("sums", _RUN)
                for half in (0, 4):
                    address = self._sums + pixel * patch.sums_pitch + 4 * (run * _RUN + half)
                    writer.evaluate(transfers.load("shared", sums.run(half, 4), address))
                offset = ((self._image * work.out_h + row) * work.out_w + column) * work.oc + channel
                store_results(writer, work, sums[:], writer.let("offset", offset), channel)
