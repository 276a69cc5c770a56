"""Convolution on Hopper as an implicit GEMM: TMA's im2col mode gathers each tap's pixels, padding included."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilescout.deploy.cuda_plan import TensorMap
from tilescout.errors import ScheduleError
from tilescout.intrinsics import wgmma
from tilescout.ops import Conv2d
from tilescout.schedules.cuda.hopper_blocking import Blocking, Product
from tilescout.schedules.cuda.hopper_estimate import ProductFamily
from tilescout.schedules.cuda.hopper_pipeline import HALF_BYTES, PANEL, ROW_MULTIPLE, Matrices, Source, require_hopper
from tilescout.schedules.cuda.hopper_product import ProductKernel
from tilescout.schedules.cuda.hopper_relayout import padded, relayout
from tilescout.schedules.cuda.hopper_store import Result
from tilescout.schedules.cuda.writer import Call, both, divide
from tilescout.schedules.writer import Index, round_up
from tilescout.space import Knobs, Program, register
from tilescout.targets.cuda import Cuda

# An im2col map holds its corners in 8 bits and its steps in 3.
_MOST_REACH, _MOST_STRIDE = 127, 8


@dataclass(frozen=True)
class Windows:
    """Channels-last images as a matrix: a row for each output pixel, and whole panels of channels for each tap."""

    work: Conv2d
    memory: str
    channels: int

    def view(self, rows: int) -> TensorMap:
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
        tap, channel = divide(column, _terms_per_tap(work))
        tap_row, tap_column = divide(tap, work.kernel[1])
        corner = (channel, across * work.stride[1] - work.pad[1], down * work.stride[0] - work.pad[0], image)
        return corner, (tap_column * work.dilation[1], tap_row * work.dilation[0])


@register
class ConvWgmma(ProductFamily[Conv2d]):
    name = "wgmma"
    op = "conv2d"
    algo = "direct"

    def product(self, work: Conv2d, target: Cuda) -> Product:
        require_hopper(work, target)
        if work.groups > 1:
            raise ScheduleError("it takes only groups=1.")
        if max(*work.pad, *work.span) > _MOST_REACH or max(work.stride) > _MOST_STRIDE:
            raise ScheduleError(f"TMA takes windows and padding up to {_MOST_REACH}, and strides up to {_MOST_STRIDE}.")
        seen, result = _as_seen(work), _result(work)
        terms = _taps(seen) * _terms_per_tap(seen)
        # These decline if a copy would be too large.
        padded(work.oc, terms)
        pitch = padded(seen.n * seen.h * seen.w, seen.ic) if _is_copied(work) else work.ic
        return Product(work, target, 1, result.rows, work.oc, terms, False, result.stageable, pitch)

    def schedule(self, work: Conv2d, target: Cuda, knobs: Knobs) -> Program:
        call = Call(work)
        left, right = _images(call, work), _weights(call, work)
        ProductKernel(call, Blocking(self.product(work, target), **knobs), left, right, _result(work)).write()
        return call.program()


def _folds(work: Conv2d) -> bool:
    """Whether a whole row of the window fits in one panel. Copying such rows out then beats a panel for each tap."""
    return work.kernel[1] > 1 and work.kernel[1] * work.ic <= PANEL


def _is_copied(work: Conv2d) -> bool:
    return work.layout == "nchw" or work.ic % ROW_MULTIPLE != 0 or _folds(work)


@functools.lru_cache(maxsize=64)
def _as_seen(work: Conv2d) -> Conv2d:
    """The convolution that is left for TMA after folding, in which a row of the window has become channels."""
    if not _folds(work):
        return work
    padded(work.n * work.h * work.out_w, work.kernel[1] * work.ic)
    downwards = {name: (getattr(work, name)[0], 1) for name in ("kernel", "stride", "dilation")}
    return work.replace(w=work.out_w, ic=work.kernel[1] * work.ic, pad=(work.pad[0], 0, work.pad[2], 0), **downwards)


def _taps(work: Conv2d) -> int:
    return work.kernel[0] * work.kernel[1]


def _terms_per_tap(work: Conv2d) -> int:
    return round_up(work.ic, PANEL)


def _in_planes(channels: int, pixels: int, pixel: Index, channel: Index) -> Index:
    image, within = divide(pixel, pixels)
    return (image * channels + channel) * pixels + within


def _result(work: Conv2d) -> Result:
    pixels = work.out_h * work.out_w
    planes = functools.partial(_in_planes, work.oc, pixels) if work.layout == "nchw" else None
    return Result("out", work.out_dtype, 1, work.n * pixels, work.oc, scattered=planes)


def _weights(call: Call, work: Conv2d) -> Matrices:
    seen = _as_seen(work)
    taps, terms = _taps(seen), _terms_per_tap(seen)

    def find(row: Index, column: Index) -> tuple[Index, Any]:
        (output, tap), (across, channel) = divide(row, taps), divide(column, work.ic)
        return (output * work.ic + channel) * _taps(work) + tap * (seen.ic // work.ic) + across, True

    return Matrices(
        relayout(call, "weight", work.oc * taps, seen.ic, terms, find), work.dtype, 1, work.oc, taps * terms
    )


def _images(call: Call, work: Conv2d) -> Source:
    """Where they lie, if they are channels-last with aligned channels, and else as a copy that is."""
    seen, planes = _as_seen(work), work.layout == "nchw"
    memory, channels, pixels = "x", work.ic, seen.n * seen.h * seen.w

    def find(pixel: Index, channel: Index) -> tuple[Index, Any]:
        inside: Any = True
        if _folds(work):
            (line, window), (tap, channel) = divide(pixel, work.out_w), divide(channel, work.ic)
            across = window * work.stride[1] + tap * work.dilation[1] - work.pad[1]
            pixel, inside = line * work.w + across, both(across >= 0, across < work.w)
        return _in_planes(work.ic, work.h * work.w, pixel, channel) if planes else pixel * work.ic + channel, inside

    if _is_copied(work):
        channels = padded(pixels, seen.ic)
        memory = relayout(call, "x", pixels, seen.ic, channels, find, gathers=planes)
    if seen.kernel == seen.stride == (1, 1) and not any(seen.pad):
        return Matrices(memory, work.dtype, 1, pixels, channels)
    return Windows(seen, memory, channels)
