"""Transposed convolution as a GEMM and then col2im, so that no inserted zeros are multiplied.

The GEMM gives each input pixel's contribution through every tap. Each output pixel then adds those that land on it.
"""

from collections.abc import Iterator

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, Program, register
from tilescout.ir.builder import Index, both, ceil_div, equal
from tilescout.ir.vectors import PrimExpr, splat
from tilescout.ops.conv2d_transpose import Conv2dTranspose
from tilescout.schedules.cpu.conv.channels_last import ChannelsLastOutput, read_image
from tilescout.schedules.cpu.gemm.blocking import CpuGemm, GemmFamily
from tilescout.schedules.cpu.gemm.contraction import Frame
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, write_gemm
from tilescout.schedules.cpu.gemm.packed_weights import PackedWeights, unit_for
from tilescout.schedules.cpu.gemm.register_tile import RegisterTile
from tilescout.schedules.cpu.matrix import Matrix, padded_stride
from tilescout.schedules.cpu.tasks import each_item
from tilescout.schedules.cpu.writer import Array, Writer


@register
class Col2im(GemmFamily[Conv2dTranspose]):
    name = "shares"
    op = "conv2d_transpose"

    def gemm(self, work: Conv2dTranspose, target: Cpu) -> CpuGemm:
        unit, n = unit_for(work, target), work.kernel[0] * work.kernel[1] * work.group_oc
        return CpuGemm(target, work.groups, work.n * work.h * work.w, n, ceil_div(work.group_ic, unit.depth), unit)

    def schedule(self, work: Conv2dTranspose, target: Cpu, knobs: Knobs) -> Program:
        gemm, lanes, taps = self.gemm(work, target), target.lanes, work.kernel[0] * work.kernel[1]
        panels = PackedWeights(work, target, work.groups, work.group_ic, gemm.n, knobs["vectors"] * lanes)

        def pack(writer: Writer, weight: Array, packed: Array) -> None:
            def element(group: Index, k_index: Index, column: Index) -> PrimExpr:
                kernel = (group * work.group_ic + k_index) * work.group_oc + column % work.group_oc
                return weight.load(kernel * taps + column // work.group_oc)

            panels.pack_by_element(writer, packed, element)

        frame = Frame(work, panels.operand("weight_panels"), pack)
        writer, image = frame.writer, read_image(frame, work, target, gemm.unit)
        # Room after each row for a whole last vector.
        stride = padded_stride(gemm.n + lanes)
        columns = Matrix(writer.scratch("shares", work.groups * gemm.m * stride, work.sum_dtype), 0, stride)

        def strip(micro: MicroPanel) -> Matrix:
            pixels = Matrix(image.array, micro.batch * image.group_stride, image.pixel_stride)
            return pixels.at(micro.row, micro.k_start * gemm.unit.depth)

        def store(tile: RegisterTile, group: Index, pixel: Index, column: Index) -> None:
            panels.compensate(tile, frame.weights, group, column)
            for row, vector in tile.indices():
                offset = columns.offset(group * gemm.m + pixel + row, column + vector * lanes)
                columns.array.store(offset, tile[row, vector])

        write_gemm(writer, gemm, knobs, InPlaceOperand(strip), panels.as_operand(frame.weights), store)
        output = ChannelsLastOutput(frame, work, target)
        extents = {"image": work.n, "row": work.out_h, "column": work.out_w, "group": work.groups}
        for number, row, column, group in each_item(writer, target.threads, 16 * work.output.size, **extents):
            for channel, valid in writer.pieces("channel", work.group_oc, lanes):
                accumulator = writer.variable("accumulator", splat(0, lanes, work.sum_dtype))
                for tap_row, source_row in _sources(writer, work, 0, row):
                    for tap, source_column in _sources(writer, work, 1, column):
                        pixel = group * gemm.m + (number * work.h + source_row) * work.w + source_column
                        offset = columns.offset(pixel, (tap_row * work.kernel[1] + tap) * work.group_oc + channel)
                        accumulator.set(accumulator.value + columns.array.load(offset, lanes))
                pixel = (number * work.out_h + row) * work.out_w + column
                output.store(accumulator.value, pixel, group * work.group_oc + channel, valid)
        output.finish()
        return frame.program()


def _sources(writer: Writer, work: Conv2dTranspose, axis: int, position: Index) -> Iterator[tuple[Index, Index]]:
    """Along one axis, each tap that lands on an output position, and the input position that it comes from."""
    stride = work.stride[axis]
    for tap in writer.loop("tap", work.kernel[axis]):
        reach = writer.let("reach", position + work.pad[axis] - tap * work.dilation[axis])
        with writer.when(both(reach >= 0, equal(reach % stride, 0), reach < (work.h, work.w)[axis] * stride)):
            yield tap, reach // stride
