"""A matmul or a convolution seen as a GEMM: its sizes, and where each element lies in memory.

A convolution is an implicit GEMM with a batch for each group. Its rows are output pixels, its columns are output
channels, and k runs over the filter's taps and, within each, the input channels.
"""

from typing import Any

from tilescout.ir.builder import Index
from tilescout.ops import Conv2dTranspose
from tilescout.ops.conv2d import Convolution
from tilescout.ops.epilogue import EpilogueOperand
from tilescout.schedules.cuda.common.writer import divide


class Gemm:
    """`batches` of D[m, n] = epilogue(A[m, k] @ B[k, n]). A subclass pads k and lays A and B out for its mainloop."""

    k: int

    def __init__(self, work: Any) -> None:
        self.work, self.implicit = work, isinstance(work, Convolution)
        self.batches: int = work.groups if self.implicit else work.batches
        self.m: int = work.n * work.out_pixels if self.implicit else work.m
        self.n: int = work.group_oc if self.implicit else work.n
        # Whether neighbouring columns are neighbours in the output.
        self.row_major = not self.implicit or work.layout == "nhwc"
        # That holds within runs of this length.
        self.column_run: int = self.n if self.implicit else work.output.shape[-1]
        self.products: int = work.products

    def channel(self, batch: Index, column: Index) -> Index:
        """The offset in an epilogue operand that has a value for each column."""
        if self.implicit:
            return batch * self.n + column
        return column if self.column_run == self.n else divide(column, self.column_run)[1]

    def output_offset(self, batch: Index, row: Index, column: Index) -> Index:
        if not self.implicit:
            return self.work.out_layout.offset(batch, row, column, divide)
        return self._image_offset(self.work.oc, self.work.out_pixels, row, self.channel(batch, column))

    def operand_offset(self, operand: EpilogueOperand, batch: Index, row: Index, column: Index) -> Index:
        """In one of the epilogue's operands."""
        if self.implicit:
            return operand.offset(self.output_offset(batch, row, column), divide)
        return self.work.layout_of(operand.strides).offset(batch, row, column, divide)

    def input_offset(self, group: Index, pixel: Index, channel: Index) -> Index:
        """In a convolution's x. Pixels are counted through all the images, and channels within the group."""
        return self._image_offset(self.work.ic, self.work.pixels, pixel, group * self.work.group_ic + channel)

    def filter_offset(self, group: Index, column: Index, channel: Index, tap: Index) -> Index:
        """In a convolution's weight."""
        if isinstance(self.work, Conv2dTranspose):
            return ((group * self.work.group_ic + channel) * self.n + column) * self.work.taps + tap
        return self.work.weight_layout.offset(group * self.n + column, channel, tap, divide)

    def _image_offset(self, channels: int, pixels: int, pixel: Index, channel: Index) -> Index:
        if self.row_major:
            return pixel * channels + channel
        image, within = divide(pixel, pixels)
        return (image * channels + channel) * pixels + within
