"""Convolution as a GEMM of pixels by output channels for each group: by im2col, or as an implicit GEMM."""

import math
from typing import Any, Generic, TypeVar

from tvm import tirx

from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs, register
from tilescout.intrinsics.npu import unit_type
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import TYPES
from tilescout.ops import Conv2d
from tilescout.ops.conv2d import Convolution
from tilescout.schedules.npu.contraction import ContractionFamily
from tilescout.schedules.npu.family import beyond_one_block
from tilescout.schedules.npu.stages import GemmShape, GemmView, Stages, compute, replace_loads

ConvolutionT = TypeVar("ConvolutionT", bound=Convolution)


class ConvolutionFamily(ContractionFamily[ConvolutionT], Generic[ConvolutionT]):
    """The unit's rows are output pixels, and its k runs over blocks of channels, taps, and a block's channels."""

    def view(self, work: ConvolutionT, target: Npu) -> GemmView:
        lanes, kernel = _lanes(work, target), [axis.kernel for axis in work.window]

        def channel(k: Any) -> Any:
            return k // (lanes * work.taps) * lanes + k % lanes

        def indices(group: Any, pixel: Any, out_channel: Any, k: Any) -> tuple[Any, ...]:
            tap = _unflatten(k // lanes, kernel)[1:]
            return *_output_indices(work, group, pixel, out_channel), channel(k), *tap

        shape = _shape(work, ceil_div(work.group_ic, lanes) * lanes * work.taps)
        return GemmView(shape, indices, (lambda k: channel(k) < work.group_ic) if work.group_ic % lanes else None)

    def sample(self, work: ConvolutionT, target: Npu, knobs: Knobs) -> ConvolutionT:
        unit, groups = target.unit(unit_type(work)), min(work.groups, 2)
        side = math.isqrt(knobs["m_block"] * unit.m) + 1
        h, w = (
            min(size, side * stride + span + max(work.pad))
            for size, stride, span in zip((work.h, work.w), work.stride, work.span, strict=True)
        )
        ic = beyond_one_block(work.group_ic, ceil_div(knobs["k_block"], math.prod(work.kernel)) * unit.k)
        oc = beyond_one_block(work.group_oc, knobs["n_block"] * unit.n)
        return work.replace(n=min(work.n, 2), h=h, w=w, ic=groups * ic, oc=groups * oc, groups=groups)


@register
class NpuDirectConv(ConvolutionFamily[Conv2d]):
    """The reader gathers each tap from an image in NC1HWC0, where C0 is the unit's k. No column matrix exists."""

    name = algo = "direct"
    op = "conv2d"
    layout = "nc1hwc0"

    def stages(self, work: Conv2d, target: Npu) -> Stages:
        stages, lanes = Stages(work), _lanes(work, target)
        padded, convolve = stages.pop("padded", None), stages[work.op]
        activation = convolve.value.b.a
        image = (activation.a if work.zero_point else activation).value.source

        def element(n: Any, block: Any, row: Any, column: Any, lane: Any) -> Any:
            indices = work.in_layout(n, block * lanes + lane, row, column)
            value = padded.at(indices, padded.value) if padded else image[indices]
            inside = block * lanes + lane < work.ic
            return tirx.if_then_else(inside, value, tirx.const(0, work.dtype)) if work.ic % lanes else value

        def read(indices: list[Any]) -> Any:
            n, channel, row, column = indices if work.layout == "nchw" else (indices[0], indices[3], *indices[1:3])
            return blocked.buffer[n, channel // lanes, row, column, channel % lanes]

        blocked = compute("nc1hwc0", _blocked_shape(work, lanes), element)
        convolve.value = replace_loads(convolve.value, image, read)
        stages.replace(work.op, {"nc1hwc0": blocked, work.op: convolve})
        return stages

    def resident(self, work: Conv2d, target: Npu, knobs: Knobs) -> dict[str, float]:
        blocked = math.prod(_blocked_shape(work, _lanes(work, target))) * TYPES[work.dtype].bytes
        return super().resident(work, target, knobs) | ({"nc1hwc0": blocked} if knobs["input_in"] == "l1" else {})

    def priority(self, work: Conv2d, target: Npu) -> float:
        # With few channels most of each block of them is padding, and a 1x1 kernel's columns are the image itself.
        return 2 if 2 * work.group_ic > _lanes(work, target) and work.kernel != (1, 1) else 0.5


@register
class NpuIm2col(ConvolutionFamily[Conv2d]):
    """A first pass writes the column matrix, whose k has no padding whatever the number of channels."""

    name = algo = "im2col"
    op = "conv2d"

    def view(self, work: Conv2d, target: Npu) -> GemmView:
        return GemmView(_shape(work, work.terms), lambda *indices: (*_output_indices(work, *indices[:3]), indices[3]))

    def stages(self, work: Conv2d, target: Npu) -> Stages:
        stages = Stages(work.replace(algo="im2col"))
        if "padded" in stages:
            stages.inline("padded", "columns")
        if work.kernel == (1, 1):
            stages.inline("columns", work.op)
        return stages


@register
class NpuTransposedConv(ConvolutionFamily[Convolution]):
    """Each output pixel gathers the taps that reach it. A stride leaves the other taps as zeros."""

    name = "gather"
    op = "conv2d_transpose"


@register
class NpuGatheredConv(ConvolutionFamily[Conv2d]):
    """The reader gathers each tap from the image as it lies, along however many axes it has."""

    name = "gather"
    op = "conv"

    def sample(self, work: Conv2d, target: Npu, knobs: Knobs) -> Conv2d:
        """Its weights' order and its epilogue have no smaller form, so a plain convolution stands for it."""
        names = ("n", "ic", "h", "w", "oc", "kernel", "stride", "pad", "dilation", "groups", "layout", "dtype")
        return super().sample(Conv2d.create({name: getattr(work, name) for name in names}), target, knobs)


def _lanes(work: Convolution, target: Npu) -> int:
    return target.unit(unit_type(work)).k


def _shape(work: Convolution, k: int) -> GemmShape:
    return GemmShape(work.groups, work.n * work.out_pixels, work.group_oc, k)


def _blocked_shape(work: Conv2d, lanes: int) -> tuple[int, ...]:
    return work.n, ceil_div(work.ic, lanes), *work.padded, lanes


def _output_indices(work: Convolution, group: Any, pixel: Any, channel: Any) -> tuple[Any, ...]:
    image, *position = _unflatten(pixel, [axis.out for axis in work.window])
    return work.in_layout(image, group * work.group_oc + channel, *position)


def _unflatten(index: Any, extents: list[int]) -> list[Any]:
    """What is left of an index, and then its position along each of these inner axes."""
    return [*_unflatten(index // extents[-1], extents[:-1]), index % extents[-1]] if extents else [index]
