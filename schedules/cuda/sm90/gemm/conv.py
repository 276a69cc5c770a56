"""Convolution on Hopper as an implicit GEMM: TMA's im2col mode gathers each tap's pixels, padding included."""

import functools
import math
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
from tilescout.schedules.cuda.common.relayout import GemmOperand, relayout
from tilescout.schedules.cuda.common.writer import Call, KernelWriter, divide
from tilescout.schedules.cuda.sm90.gemm.config import TmaGemm, padded
from tilescout.schedules.cuda.sm90.gemm.family import TmaGemmFamily
from tilescout.schedules.cuda.sm90.pipeline import HALF_BYTES, PANEL, ROW_MULTIPLE, Matrices, TmaSource

# An im2col map holds its steps in 3 bits, and its corners in 8 for two axes and in 5 for three.
_MOST_REACH, _MOST_STRIDE = {2: 127, 3: 15}, 8


@dataclass(frozen=True)
class Im2colSource:
    """Channels-last images as a matrix: a row for each output pixel, and whole panels of channels for each tap."""

    work: Conv2d
    memory: str
    channels: int

    def tensor_map(self, rows: int) -> TensorMap:
        axes = self.work.window[::-1]
        shape = (self.channels, *(axis.size for axis in axes), self.work.n)
        return TensorMap(
            self.memory,
            self.work.dtype,
            shape=shape,
            strides=tuple(math.prod(shape[:count]) * HALF_BYTES for count in range(1, len(shape))),
            box=(PANEL, rows),
            swizzle=wgmma.ROW_BYTES,
            steps=(1, *(axis.stride for axis in axes), 1),
            # The first window's corner from the image's first pixel, and the last possible one's from its last.
            lower_corner=tuple(-axis.before for axis in axes),
            upper_corner=tuple(axis.after - axis.span + 1 for axis in axes),
        )

    def locate(self, batch: Index, row: Index, column: Index) -> tuple[Sequence[Index], Sequence[Index]]:
        (tap, channel), corner, reach = divide(column, round_up(self.work.ic, PANEL)), [], []
        for number, axis in reversed(list(enumerate(self.work.window))):
            row, position = divide(row, axis.out)
            tap, step = divide(tap, axis.kernel) if number else (0, tap)
            corner.append(position * axis.stride - axis.before)
            reach.append(step * axis.dilation)
        return (channel, *corner, row), reach


class _ConvolutionGemm(TmaGemm):
    def __init__(self, work: Conv2d, target: Cuda) -> None:
        super().__init__(work, target)
        if work.groups > 1:
            raise ScheduleError("it takes only groups=1.")
        reach = _MOST_REACH[len(work.window)]
        if any(max(axis.before, axis.after, axis.span) > reach or axis.stride > _MOST_STRIDE for axis in work.window):
            raise ScheduleError(f"TMA takes windows and padding up to {reach}, and strides up to {_MOST_STRIDE}.")
        # If a whole row of the window fits in one panel, copying such rows out beats a panel for each tap.
        self._folds = work.kernel[1] > 1 and work.kernel[1] * work.ic <= PANEL
        self._copies = self._folds or not self.row_major or work.ic % ROW_MULTIPLE != 0
        self._seen = seen = _folded(work) if self._folds else work
        self.k = padded(self.n, seen.taps * round_up(seen.ic, PANEL))
        self.pitch = padded(seen.n * seen.pixels, seen.ic) if self._copies else work.ic
        self.pitches = self.pitch, self.pitch

    def operands(self, call: Call) -> list[TmaSource]:
        return [self._images(call), self._weights(call)]

    def _images(self, call: Call) -> TmaSource:
        seen, memory, pixels = self._seen, "x", self._seen.n * self._seen.pixels
        if self._copies:
            x = GemmOperand("x", self._in_x, self.row_major)
            # Two threads fill one 32-byte sector.
            memory = relayout(call, x, (1, pixels, seen.ic), self.pitch, gathered_chunks=2).memory
        if all(axis.kernel == axis.stride == 1 and axis.padded == axis.size for axis in seen.window):
            return Matrices(memory, seen.dtype, 1, pixels, self.pitch)
        return Im2colSource(seen, memory, self.pitch)

    def _weights(self, call: Call) -> TmaSource:
        shape = 1, self.n * self._seen.taps, self._seen.ic
        copy = relayout(call, GemmOperand("weight", self._in_weight), shape, self.k // self._seen.taps)
        return Matrices(copy.memory, self.work.weight_dtype, 1, self.n, self.k)

    def _in_x(self, _: KernelWriter, group: Index, pixel: Index, channel: Index) -> tuple[Index, Any]:
        if not self._folds:
            return self.input_offset(group, pixel, channel), True
        work = self.work
        (line, window), (tap, channel) = divide(pixel, work.out_w), divide(channel, work.ic)
        across = window * work.stride[1] + tap * work.dilation[1] - work.pad[1]
        return self.input_offset(group, line * work.w + across, channel), both(across >= 0, across < work.w)

    def _in_weight(self, _: KernelWriter, group: Index, row: Index, column: Index) -> tuple[Index, Any]:
        (output, tap), (across, channel) = divide(row, self._seen.taps), divide(column, self.work.ic)
        return self.filter_offset(group, output, channel, tap * (self._seen.ic // self.work.ic) + across), True


@functools.lru_cache(maxsize=64)
def _folded(work: Conv2d) -> Conv2d:
    """The convolution that is left for TMA once each row of the window has become channels."""
    # This declines if the copy would be too large.
    padded(work.n * work.pixels // work.w * work.out_w, work.kernel[1] * work.ic)
    downwards = {name: (getattr(work, name)[0], 1) for name in ("kernel", "stride", "dilation")}
    return work.replace(w=work.out_w, ic=work.kernel[1] * work.ic, pad=(work.pad[0], 0, work.pad[2], 0), **downwards)


@register
class ConvWgmma(TmaGemmFamily):
    op = "conv2d"
    other_ops = ("conv",)
    algo = "direct"
    gemm = _ConvolutionGemm
