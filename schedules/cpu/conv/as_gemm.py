"""A convolution as a GEMM: a row for each output pixel's window, and a column for each output channel."""

import math
from abc import abstractmethod

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, Program, Ranges
from tilescout.ir.builder import Index, ceil_div, select, smaller
from tilescout.ir.vectors import PrimExpr
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.conv.channels_last import ChannelsLastOutput, read_image
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, GemmFamily
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.loop_nest import OperandA, write_gemm
from tilescout.schedules.cpu.gemm.packed_weights import PackedWeights, unit_for
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.writer import Array, Writer

# A run of this many k steps hides its loop's overhead. Joining longer ones would only make the cache blocks coarse.
_LONG_RUN = 128


def gemm_of(work: Conv2d, target: Cpu) -> CpuGemm:
    """A window is several contiguous runs of a channels-last image. The GEMM's `k_multiple` is one run."""
    unit = unit_for(work, target)
    tap = ceil_div(work.group_ic, unit.depth)
    joined = work.groups == 1 and work.dilation[1] == 1 and tap < _LONG_RUN
    run = tap * work.kernel[1] if joined else tap
    return CpuGemm(target, work.groups, work.n * work.out_pixels, work.group_oc, tap * work.taps, unit, run)


class CpuConvGemm:
    """Starts the program, and says where each window's runs lie."""

    def __init__(self, work: Conv2d, target: Cpu, knobs: Knobs) -> None:
        self.work, self.gemm = work, gemm_of(work, target)
        self.run_steps = self.gemm.k_multiple
        self.runs = self.gemm.k_steps // self.run_steps
        k, width = self.gemm.k_steps * self.gemm.unit.depth, knobs["vectors"] * target.lanes
        self.panels = PackedWeights(work, target, work.groups, k, work.group_oc, width)
        self.frame = Frame(work, self.panels.operand("weight_panels"), self._pack)
        self.writer = self.frame.writer
        self.image = read_image(self.frame, work, target, self.gemm.unit, padded=True)

    def origin(self, group: Index, pixel: Index) -> Index:
        """Where an output pixel's window starts in the image."""
        window = self.work.window
        image, *position = self.writer.unflatten(pixel, self.work.n, *(axis.out for axis in window))
        corner = [each * axis.stride for each, axis in zip(position, window, strict=True)]
        return self.writer.let("corner", self.image.offset(image, *corner, group=group))

    def run_start(self, run: Index) -> Index:
        """The offset of a run from its window's origin."""
        window = self.work.window
        outer = [axis.kernel for axis in window[:-1]]
        tap = self.writer.unflatten(run, *outer, self.runs // math.prod(outer))
        reach = [each * axis.dilation for each, axis in zip(tap, window, strict=True)]
        return self.writer.let("run_start", self.image.offset(0, *reach))

    def _pack(self, writer: Writer, weight: Array, packed: Array) -> None:
        work = self.work
        padded = self.panels.k // work.taps

        def element(group: Index, k_index: Index, column: Index) -> PrimExpr:
            channel = smaller(k_index % padded, work.group_ic - 1)
            value = weight.load(work.weight_layout.offset(group * work.group_oc + column, channel, k_index // padded))
            real = padded == work.group_ic or k_index % padded < work.group_ic
            return select(real, value, weight.zeros(1))

        self.panels.pack_by_element(writer, packed, element)


class ConvGemmFamily(GemmFamily[Conv2d]):
    """A family that multiplies windows by packed weights. Subclasses say how the windows reach the micro-kernel."""

    op = "conv2d"
    other_ops = ("conv",)
    gemm = staticmethod(gemm_of)

    @abstractmethod
    def operand_a(self, conv: CpuConvGemm, knobs: Knobs) -> OperandA: ...

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        return gemm_of(work, target).ranges() | {"prefetch": [0, 8, 32]}

    def schedule(self, work: Conv2d, target: Cpu, knobs: Knobs) -> Program:
        conv = CpuConvGemm(work, target, knobs)
        frame, panels = conv.frame, conv.panels
        output = ChannelsLastOutput(frame, work, target)

        def store(tile: RegisterTile, group: Index, pixel: Index, column: Index) -> None:
            panels.compensate(tile, frame.weights, group, column)
            for row, vector in tile.indices():
                channel = group * work.group_oc + column + vector * target.lanes
                output.store(tile[row, vector], pixel + row, channel, tile.widths[vector])

        write_gemm(frame.writer, conv.gemm, knobs, self.operand_a(conv, knobs), panels.as_operand(frame.weights), store)
        output.finish()
        return frame.program()
