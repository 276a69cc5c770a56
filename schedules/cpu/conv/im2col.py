"""Convolution by im2col: the column matrix is made whole before the GEMM, or packed a strip at a time within it."""

from tilescout.backends.cpu.target import Cpu
from tilescout.family import Knobs, Ranges, register
from tilescout.ir.builder import Index
from tilescout.ops.conv2d import Conv2d
from tilescout.schedules.cpu.conv.as_gemm import ConvGemmFamily, CpuConvGemm, gemm_of
from tilescout.schedules.cpu.gemm.loop_nest import InPlaceOperand, MicroPanel, PackedOperand
from tilescout.schedules.cpu.matrix import Matrix, along_row, padded_stride
from tilescout.schedules.cpu.tasks import each_item

_MOST_COLUMN_BYTES = 256 << 20


@register
class CpuIm2col(ConvGemmFamily):
    name = "im2col"
    algo = "im2col"

    def knobs(self, work: Conv2d, target: Cpu) -> Ranges:
        gemm = gemm_of(work, target)
        fits = 4 * gemm.batches * gemm.m * padded_stride(gemm.k_steps) <= _MOST_COLUMN_BYTES
        return super().knobs(work, target) | {"columns": ["panel", "whole"] if fits else ["panel"]}

    def operand_a(self, conv: CpuConvGemm, knobs: Knobs) -> InPlaceOperand | PackedOperand:
        writer, gemm = conv.writer, conv.gemm
        depth, image = gemm.unit.depth, conv.image.array
        length = conv.run_steps * depth

        def copy_window(group: Index, pixel: Index, first_run: Index, runs: Index, to: Matrix) -> None:
            origin = conv.origin(group, pixel)
            for run in writer.loop("run", runs):
                start = origin + conv.run_start(first_run + run)

                def move(k_index: Index, count: int, run: Index = run, start: Index = start) -> None:
                    to.array.store(to.offset(0, run * length + k_index), image.load(start + k_index, count))

                along_row(writer, length, min(gemm.target.lanes * depth, 1 << length.bit_length() - 1), move)

        def pack_a(strip: MicroPanel, copy: Matrix) -> None:
            first_run, runs = strip.k_start // conv.run_steps, strip.k_steps // conv.run_steps
            for row in writer.loop("row", strip.rows):
                copy_window(strip.batch, strip.row + row, first_run, runs, copy.at(row, 0))

        if knobs["columns"] == "panel":
            return PackedOperand(pack_a)
        stride = padded_stride(gemm.k_steps) * depth
        size = gemm.batches * gemm.m * stride
        columns = Matrix(writer.scratch("columns", size, image.dtype), 0, stride)
        for group, pixel in each_item(writer, gemm.threads, 16 * size, group=gemm.batches, pixel=gemm.m):
            copy_window(group, pixel, 0, conv.runs, columns.at(group * gemm.m + pixel, 0))
        return InPlaceOperand(lambda strip: columns.at(strip.batch * gemm.m + strip.row, strip.k_start * depth))
