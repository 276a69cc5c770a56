"""Convolution on Hopper as an implicit GEMM: TMA's im2col mode gathers each tap's pixels, padding included."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilescout.deploy.cuda_plan import TensorMap
from tilescout.errors import ScheduleError
from tilescout.intrinsics import wgmma
from tilescout.ops import Conv2d
from tilescout.schedules.cuda.hopper_blocking import Blocking, Product, ProductFamily
from tilescout.schedules.cuda.hopper_pipeline import HALF_BYTES, PANEL, ROW_MULTIPLE, Matrices, Source, require_hopper
from tilescout.schedules.cuda.hopper_product import ProductKernel
from tilescout.schedules.cuda.hopper_relayout import padded, relayout
from tilescout.schedules.cuda.hopper_store import Result
from tilescout.schedules.cuda.writer import Call, divide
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
        result, terms = _result(work), _taps(work) * _terms_per_tap(work)
        padded(work.oc, terms)
        padded(work.n * work.h * work.w, work.ic)
        return Product(target, 1, result.rows, work.oc, terms, False, result.stageable, work.bias, work.act == "gelu")

    def priority(self, work: Conv2d, target: Cuda) -> float:
        # With few channels, most of each panel is zeros.
        return 5 if 2 * work.ic >= PANEL else 1.5

    def schedule(self, work: Conv2d, target: Cuda, knobs: Knobs) -> Program:
        call, taps, terms = Call(work), _taps(work), _terms_per_tap(work)

        def weight(row: Index, channel: Index) -> Index:
            return (row // taps * work.ic + channel) * taps + row % taps

        weights = relayout(call, "weight", work.oc * taps, work.ic, terms, weight, gathers=False)
        left, right = _images(call, work), Matrices(weights, work.dtype, 1, work.oc, taps * terms)
        ProductKernel(call, work, Blocking(self.product(work, target), **knobs), left, right, _result(work)).write()
        return call.program()


def _taps(work: Conv2d) -> int:
    return work.kernel[0] * work.kernel[1]


def _terms_per_tap(work: Conv2d) -> int:
    return round_up(work.ic, PANEL)


def _in_planes(channels: int, pixels: int, pixel: Index, channel: Index) -> Index:
    image, within = divide(pixel, pixels)
    return (image * channels + channel) * pixels + within


def _result(work: Conv2d) -> Result:
    pixels = work.out_h * work.out_w
    planes = (lambda row, column: _in_planes(work.oc, pixels, row, column)) if work.layout == "nchw" else None
    return Result("out", work.out_dtype, 1, work.n * pixels, work.oc, scattered=planes)


def _images(call: Call, work: Conv2d) -> Source:
    """NCHW images are transposed first, and others are padded if their channels are not aligned."""
    memory, channels, pixels, planes = "x", work.ic, work.h * work.w, work.layout == "nchw"

    def place(pixel: Index, channel: Index) -> Index:
        return _in_planes(work.ic, pixels, pixel, channel) if planes else pixel * work.ic + channel

    if planes or work.ic % ROW_MULTIPLE:
        channels = padded(work.n * pixels, work.ic)
        memory = relayout(call, "x", work.n * pixels, work.ic, channels, place, gathers=planes)
    if work.kernel == work.stride == (1, 1) and not any(work.pad):
        return Matrices(memory, work.dtype, 1, work.n * pixels, channels)
    return Windows(work, memory, channels)
