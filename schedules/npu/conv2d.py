"""Convolution as a GEMM of pixels by output channels for each group: by im2col, or as an implicit GEMM."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tvm import tirx

from tilescout.backends.npu.model.tasks import GridPass
from tilescout.backends.npu.target import Npu
from tilescout.family import Knobs, register
from tilescout.intrinsics.npu import unit_type
from tilescout.ir.builder import ceil_div
from tilescout.ir.dtypes import TYPES
from tilescout.ops import Conv2d
from tilescout.ops.conv2d import Convolution
from tilescout.schedules.npu.blocking import NpuBlocking
from tilescout.schedules.npu.contraction import ContractionFamily, grid_pass
from tilescout.schedules.npu.family import beyond_one_block
from tilescout.schedules.npu.stages import GemmShape, GemmView, Stage, Stages, compute, replace_loads

ConvolutionT = TypeVar("ConvolutionT", bound=Convolution)


class ConvolutionFamily(ContractionFamily[ConvolutionT], Generic[ConvolutionT]):
    """The unit's rows are output pixels, and its k runs over blocks of channels, taps, and a block's channels."""

    def view(self, work: ConvolutionT, target: Npu) -> GemmView:
        lanes, kernel = _lanes(work, target), [axis.kernel for axis in work.window]

        def channel(k: Any) -> Any:
            return k // (lanes * work.taps) * lanes + k % lanes

        def indices(group: Any, pixel: Any, out_channel: Any, k: Any) -> tuple[Any, ...]:
            tap = _unflatten(k // lanes, kernel)[1:]
            return *output_indices(work, group, pixel, out_channel), channel(k), *tap

        shape = gemm_shape(work, ceil_div(work.group_ic, lanes) * lanes * work.taps)
        return GemmView(shape, indices, (lambda _, k: channel(k) < work.group_ic) if work.group_ic % lanes else None)

    def sample(self, work: ConvolutionT, target: Npu, knobs: Knobs) -> ConvolutionT:
        unit, groups = target.unit(unit_type(work)), min(work.groups, 2)
        side = math.isqrt(knobs["m_block"] * unit.m) + 1
        h, w = (
            min(size, side * stride + span + max(work.pad))
            for size, stride, span in zip((work.h, work.w), work.stride, work.span, strict=True)
        )
        ic = beyond_one_block(work.group_ic, ceil_div(knobs["k_block"], math.prod(work.kernel)) * unit.k)
        ic = min(work.group_ic, ic * knobs["k_split"])
        oc = beyond_one_block(work.group_oc, knobs["n_block"] * unit.n)
        return work.replace(n=min(work.n, 2), h=h, w=w, ic=groups * ic, oc=groups * oc, groups=groups)


@register
class NpuDirectConv(ConvolutionFamily[Conv2d]):
    """The reader gathers each tap from an image in NC1HWC0, where C0 is the unit's k. No column matrix exists."""

    name = algo = "direct"
    op = "conv2d"
    layout = "nc1hwc0"

    def stages(self, work: Conv2d, plan: NpuBlocking) -> Stages:
        stages, lanes = Stages(work), plan.unit.k
        convolve, image, padded = take_image(stages, work)

        def element(n: Any, block: Any, row: Any, column: Any, lane: Any) -> Any:
            value = padded(n, block * lanes + lane, row, column)
            inside = block * lanes + lane < work.ic
            return tirx.if_then_else(inside, value, tirx.const(0, work.dtype)) if work.ic % lanes else value

        def read(indices: list[Any]) -> Any:
            n, channel, row, column = in_nchw(work, indices)
            return blocked.buffer[n, channel // lanes, row, column, channel % lanes]

        blocked = compute("nc1hwc0", _blocked_shape(work, lanes), element)
        convolve.value = replace_loads(convolve.value, image, read)
        stages.replace(work.op, {"nc1hwc0": blocked, work.op: convolve})
        return stages

    def layout_pass(self, work: Conv2d, plan: NpuBlocking, home: str) -> GridPass:
        size = math.prod(_blocked_shape(work, plan.unit.k)) * TYPES[work.dtype].bytes
        return grid_pass(plan.target.cores, {home: size}, {"dram": size})


@register
class NpuIm2col(ConvolutionFamily[Conv2d]):
    """A first pass writes the column matrix, whose k has no padding whatever the number of channels."""

    name = algo = "im2col"
    op = "conv2d"

    def view(self, work: Conv2d, target: Npu) -> GemmView:
        return GemmView(
            gemm_shape(work, work.terms), lambda *indices: (*output_indices(work, *indices[:3]), indices[3])
        )

    def stages(self, work: Conv2d, plan: NpuBlocking) -> Stages:
        stages = Stages(work.replace(algo="im2col"))
        if "padded" in stages:
            stages.inline("padded", "columns")
        if work.kernel == (1, 1):
            stages.inline("columns", work.op)
        return stages

    def layout_pass(self, work: Conv2d, plan: NpuBlocking, home: str) -> GridPass | None:
        size = work.n * work.groups * work.out_pixels * work.terms * TYPES[work.dtype].bytes
        return None if work.kernel == (1, 1) else grid_pass(plan.target.cores, {home: size}, {"dram": size})


class GatherFamily(ConvolutionFamily[ConvolutionT], Generic[ConvolutionT]):
    """No pass lays the image out. If it lives in L1, the readers gather its pixels and the cores make them tiles."""

    def plans(self, work: ConvolutionT, target: Npu, knobs: Knobs) -> list[NpuBlocking]:
        piece = min(work.group_ic, _lanes(work, target)) * (knobs["input_in"] == "l1")
        return super().plans(work, target, knobs | {"gather": piece})


@register
class NpuTransposedConv(GatherFamily[Convolution]):
    """Each output pixel gathers the taps that reach it. A stride leaves the other taps as zeros."""

    name = "gather"
    op = "conv2d_transpose"


@register
class NpuGatheredConv(GatherFamily[Conv2d]):
    """The reader gathers each tap from the image as it lies, along however many axes it has."""

    name = "gather"
    op = "conv"

    def sample(self, work: Conv2d, target: Npu, knobs: Knobs) -> Conv2d:
        """Its weights' order and its epilogue have no smaller form, so a plain convolution stands for it."""
        names = ("n", "ic", "h", "w", "oc", "kernel", "stride", "pad", "dilation", "groups", "layout", "dtype")
        return super().sample(Conv2d.create({name: getattr(work, name) for name in names}), target, knobs)


def take_image(stages: Stages, work: Conv2d) -> tuple[Stage, Any, Callable[..., Any]]:
    """Remove the stage that pads the image, for a family that lays it out anew.

    Returns the convolution, the buffer that it read, and that buffer's element at (image, channel, row, column).
    """
    padded, convolve = stages.pop("padded", None), stages[work.op]
    activation = convolve.value.b.a
    image = (activation.a if work.zero_point else activation).value.source

    def element(*nchw: Any) -> Any:
        indices = work.in_layout(*nchw)
        return padded.at(indices, padded.value) if padded else image[indices]

    return convolve, image, element


def in_nchw(work: Conv2d, indices: list[Any]) -> list[Any]:
    return indices if work.layout == "nchw" else [indices[0], indices[3], *indices[1:3]]


def _lanes(work: Convolution, target: Npu) -> int:
    return target.unit(unit_type(work)).k


def gemm_shape(work: Convolution, k: int) -> GemmShape:
    return GemmShape(work.groups, work.n * work.out_pixels, work.group_oc, k)


def _blocked_shape(work: Conv2d, lanes: int) -> tuple[int, ...]:
    return work.n, ceil_div(work.ic, lanes), *work.padded, lanes


def output_indices(work: Convolution, group: Any, pixel: Any, channel: Any) -> tuple[Any, ...]:
    image, *position = _unflatten(pixel, [axis.out for axis in work.window])
    return work.in_layout(image, group * work.group_oc + channel, *position)


def _unflatten(index: Any, extents: list[int]) -> list[Any]:
    """What is left of an index, and then its position along each of these inner axes."""
    return [*_unflatten(index // extents[-1], extents[:-1]), index % extents[-1]] if extents else [index]
