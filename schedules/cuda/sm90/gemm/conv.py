"""Convolution on Hopper as an implicit GEMM: TMA's im2col mode gathers each tap's pixels, padding included."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.backends.cuda.target import Cuda
from tilescout.deploy.cuda.launch_plan import TensorMap
from tilescout.errors import ScheduleError
from tilescout.family import register
from tilescout.intrinsics.ptx import wgmma
from tilescout.ir.builder import Index, both, round_up
from tilescout.ops import Conv2d
from tilescout.schedules.cuda.common.gemm import taps
from tilescout.schedules.cuda.common.relayout import GemmOperand, relayout
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide
from tilescout.schedules.cuda.sm90.gemm.config import TmaGemm, padded
from tilescout.schedules.cuda.sm90.gemm.family import TmaGemmFamily
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, PANEL, ROW_MULTIPLE, Matrices, TmaSource

# An im2col map holds its corners in 8 bits and its steps in 3.
_MOST_REACH, _MOST_STRIDE = 127, 8


@dataclass(frozen=True)
class Im2colSource:
    """Channels-last images as a matrix: a row for each output pixel, and whole panels of channels for each tap."""

    work: Conv2d
    memory: str
    channels: int

    def tensor_map(self, rows: int) -> TensorMap:
        work, pixel = self.work, self.channels * HALF_BYTES
        top, left, bottom, right = work.pad
        return TensorMap(
            self.memory,
            work.dtype,
            shape=(self.channels, work.w, work.h, work.n),
            strides=(pixel, pixel * work.w, pixel * work.w * work.h),
            box=(PANEL, rows),
            swizzle=wgmma.ROW_BYTES,
            steps=(1, work.stride[1], work.stride[0], 1),
            # The first window's corner from the image's first pixel, and the last possible one's from its last.
            lower_corner=(-left, -top),
            upper_corner=(right - work.span[1] + 1, bottom - work.span[0] + 1),
        )

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        work = self.work
        line, across = divide(row, work.out_w)
        image, down = divide(line, work.out_h)
        tap, channel = divide(column, round_up(work.ic, PANEL))
        tap_row, tap_column = divide(tap, work.kernel[1])
        corner = (channel, across * work.stride[1] - work.pad[1], down * work.stride[0] - work.pad[0], image)
        return corner, (tap_column * work.dilation[1], tap_row * work.dilation[0])


class _ConvolutionGemm(TmaGemm):
    def __init__(self, work: Conv2d, target: Cuda) -> None:
        super().__init__(work, target)
        if work.groups > 1:
            raise ScheduleError("it takes only groups=1.")
        if max(*work.pad, *work.span) > _MOST_REACH or max(work.stride) > _MOST_STRIDE:
            raise ScheduleError(f"TMA takes windows and padding up to {_MOST_REACH}, and strides up to {_MOST_STRIDE}.")
        # If a whole row of the window fits in one panel, copying such rows out beats a panel for each tap.
        self._folds = work.kernel[1] > 1 and work.kernel[1] * work.ic <= PANEL
        self._copies = self._folds or not self.row_major or work.ic % ROW_MULTIPLE != 0
        self._seen = seen = _folded(work) if self._folds else work
        self.k = padded(self.n, taps(seen) * round_up(seen.ic, PANEL))
        self.pitch = padded(seen.n * seen.h * seen.w, seen.ic) if self._copies else work.ic

    def operands(self, call: Call) -> list[TmaSource]:
        return [self._images(call), self._weights(call)]

    def _images(self, call: Call) -> TmaSource:
        seen, memory, pixels = self._seen, "x", self._seen.n * self._seen.h * self._seen.w
        if self._copies:
            x = GemmOperand("x", self._in_x, self.row_major)
            # Two threads fill one 32-byte sector.
            memory = relayout(call, x, (1, pixels, seen.ic), self.pitch, gathered_chunks=2).memory
        if seen.kernel == seen.stride == (1, 1) and not any(seen.pad):
            return Matrices(memory, seen.dtype, 1, pixels, self.pitch)
        return Im2colSource(seen, memory, self.pitch)

    def _weights(self, call: Call) -> TmaSource:
        shape = 1, self.n * taps(self._seen), self._seen.ic
        copy = relayout(call, GemmOperand("weight", self._in_weight), shape, self.k // taps(self._seen))
        return Matrices(copy.memory, self.work.weight_dtype, 1, self.n, self.k)

    def _in_x(self, _: KernelWriter, group: Index, pixel: Index, channel: Index) -> tuple[Index, Any]:
        if not self._folds:
            return self.input_offset(group, pixel, channel), True
        work = self.work
        (line, window), (tap, channel) = divide(pixel, work.out_w), divide(channel, work.ic)
        across = window * work.stride[1] + tap * work.dilation[1] - work.pad[1]
        return self.input_offset(group, line * work.w + across, channel), both(across >= 0, across < work.w)

    def _in_weight(self, _: KernelWriter, group: Index, row: Index, column: Index) -> tuple[Index, Any]:
        (output, tap), (across, channel) = divide(row, taps(self._seen)), divide(column, self.work.ic)
        return self.filter_offset(group, output, channel, tap * (self._seen.ic // self.work.ic)) + across, True


@functools.lru_cache(maxsize=64)
def _folded(work: Conv2d) -> Conv2d:
    """The convolution that is left for TMA once each row of the window has become channels."""
    # This declines if the copy would be too large.
    padded(work.n * work.h * work.out_w, work.kernel[1] * work.ic)
    downwards = {name: (getattr(work, name)[0], 1) for name in ("kernel", "stride", "dilation")}
    return work.replace(w=work.out_w, ic=work.kernel[1] * work.ic, pad=(work.pad[0], 0, work.pad[2], 0), **downwards)


@register
class ConvWgmma(TmaGemmFamily):
    op = "conv2d"
    algo = "direct"
    gemm = _ConvolutionGemm
